"""Products in FP8, by torch's scaled product, which runs on the CPU too."""

import pytest
import torch

from quartet_server.kernels.backend import Projection
from quartet_server.kernels.fp8_matrix import Fp8Matrix
from tests.support.engine import torch_backend
from tests.support.fp8 import in_fp8_rows


def matrix_of(weight, bias=None):
    return torch_backend(dtype=torch.bfloat16, multiplies_fp8=True).matrix(Projection(weight, bias))


def test_a_product_is_near_the_exact_one_and_each_row_is_rounded_alone():
    torch.manual_seed(0)
    weight = in_fp8_rows(torch.randn(48, 64) * torch.logspace(-2, 1, 48)[:, None])
    bias = 0.01 * torch.randn(48)
    rows = (torch.randn(5, 64) * torch.tensor([[1], [1e-2], [1e4], [0], [1]])).bfloat16()
    matrix = matrix_of(weight, bias)
    assert isinstance(matrix, Fp8Matrix)
    exact = rows.float() @ weight.dequantized().T + bias
    output = matrix(rows[None])[0]
    assert ((output - exact).norm(dim=1) < 0.06 * exact.norm(dim=1)).all()
    assert torch.equal(matrix(rows[:1]), output[:1])
    assert matrix(rows[:0]).shape == (0, 48)
    assert torch.equal(matrix.rows(torch.tensor([3, 1])), weight.dequantized(torch.bfloat16)[[3, 1]])


@pytest.mark.parametrize("shape", [(40, 64), (48, 40)])
def test_a_weight_that_torch_cannot_take_is_widened_as_any_other(shape):
    assert not isinstance(matrix_of(in_fp8_rows(torch.randn(shape))), Fp8Matrix)
