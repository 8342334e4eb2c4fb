"""Products with activations that are rounded to 8 bits, in each build that multiplies bytes, or to bfloat16."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from quartet_server.kernels.backend import Projection
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.quantized import Encoding, QuantizedWeight, code_bits, code_values, concatenated
from tests.support.engine import torch_backend

ENCODINGS = [encoding for encoding in get_args(Encoding) if encoding != "fp8"]


@pytest.fixture(params=library.available())
def build(request):
    if not NativeBackend(request.param, narrowing=Narrowing.INT8).narrowing:
        pytest.skip("This build does not multiply bytes.")
    torch.manual_seed(0)
    return request.param


def narrow_matrix(build, weight, bias=None):
    return NativeBackend(build, narrowing=Narrowing.INT8).matrix(Projection(weight, bias))


def random_weight(encoding, outputs, inputs, group, extras=()):
    groups = -(-inputs // group)
    codes = torch.randint(1 << code_bits(encoding), (outputs, inputs), dtype=torch.uint8)
    is_plain = encoding.startswith("uint")
    zero = 1 << code_bits(encoding) - 1 if is_plain else 0
    factors = (0.5 + torch.rand(outputs)) / code_values(encoding).abs().max()
    scales = torch.randn(outputs, groups).half()
    weight = QuantizedWeight(encoding, codes, torch.arange(inputs).int() // group, scales, zero, factors)
    if "zeros" in extras and is_plain:
        weight = replace(weight, zeros=torch.randint(2 * zero, (outputs, groups), dtype=torch.uint8))
    if "blocks" in extras:
        scales, minimums = torch.randint(-64, 64, (2, outputs, groups), dtype=torch.int8)
        block_scales, block_minimums = (torch.rand(2, outputs, -(-groups // 4)) / 64).half()
        weight = replace(weight, scales=scales, minimums=minimums, zeros=0, blocks=torch.arange(groups).int() // 4)
        weight = replace(weight, block_scales=block_scales, block_minimums=block_minimums)
    return weight


def rows_that_round_exactly(rows, inputs):
    """Each 16 inputs have one 127, whose neighbour is 0, and small whole numbers, all times the row's power of two."""
    values = torch.randint(-15, 16, (rows, -(-inputs // 16), 16)).float()
    values[..., 0] = 127 * (2 * torch.randint(2, values.shape[:2]) - 1)
    values[..., 1] = 0
    return values.flatten(1)[:, :inputs] * 2.0 ** torch.randint(-8, 8, (rows, 1))


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("extras", [(), ("zeros",), ("blocks",)], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_activations_that_need_no_rounding_give_torchs_product(build, encoding, extras):
    for group, inputs in ((16, 40), (32, 1), (32, 600), (128, 300)):
        weight = random_weight(encoding, 70, inputs, group, extras)
        matrix = narrow_matrix(build, weight)
        rows = rows_that_round_exactly(31, inputs)
        assert errors(matrix(rows), rows @ weight.dequantized().T).max() < 2e-5
        torch.testing.assert_close(matrix.rows(torch.arange(70)), weight.dequantized())


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_other_activations_lose_little_and_no_row_depends_on_its_batch(build, encoding, group):
    weight = random_weight(encoding, 200, 544, group, ("zeros",))
    matrix = narrow_matrix(build, weight, torch.randn(200) / 100)
    rows = torch.randn(450, 544)
    together = matrix(rows)
    lost = errors(together, rows @ weight.dequantized().T)
    assert lost.min() > 1e-3
    assert lost.max() < 0.02
    rows[0] *= 1e6  # would ruin the other rows if they shared its scale
    assert all(torch.equal(matrix(rows[:count])[1:], together[1:count]) for count in range(2, 27))


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(build, encoding, group):
    weight = random_weight(encoding, 32, 64, group)
    values = code_values(encoding)
    weight.codes[:16] = values.argmax()
    weight.codes[16:] = values.argmin()
    weight.scales.fill_(1)
    patterns = [torch.arange(64) % period < width for period in (1, 2, 4, 8, 16, 32) for width in (1, 2, 3, 4)]
    rows = torch.cat([torch.stack(patterns).float(), -torch.stack(patterns).float()])
    torch.testing.assert_close(narrow_matrix(build, weight)(rows), rows @ weight.dequantized().T, rtol=0.04, atol=0)


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_alone(build, number):
    matrix = narrow_matrix(build, random_weight("uint4", 20, 64, 32))
    rows = torch.randn(65, 64)
    rows.diagonal().fill_(number)
    finite = matrix(rows).isfinite()
    assert not finite[:64].any()
    assert finite[64].all()


def test_weights_that_cannot_be_summed_as_integers_keep_their_activations_wide(build):
    in_no_order = replace(random_weight("uint4", 20, 64, 32), groups=torch.randint(2, (64,)).int())
    floats = random_weight("uint8", 20, 64, 32)
    floats = replace(floats, encoding="fp8", codes=floats.codes & 0xF7, zeros=0)
    rows = torch.randn(9, 64)
    for weight in (in_no_order, floats):
        assert errors(narrow_matrix(build, weight)(rows), rows @ weight.dequantized().T).max() < 1e-5


def test_weights_of_several_kinds_stand_side_by_side(build):
    kinds = [("uint4", 32), ("uint4", 64), ("uint6", 16), ("uint5", 32), ("uint8", 32)]
    weight = concatenated([*(random_weight(kind, 21, 128, group) for kind, group in kinds), torch.randn(5, 128)])
    rows = rows_that_round_exactly(20, 128)
    assert errors(narrow_matrix(build, weight)(rows), rows @ weight.dequantized().T).max() < 2e-5


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 65), (200, 1100)])
def test_int8_at_load_has_the_same_weights_whether_narrow_or_not(build, outputs, inputs):
    projection = Projection(torch.randn(outputs, inputs).bfloat16())
    ours = NativeBackend(build, rounding=Int8(), narrowing=Narrowing.INT8).matrix(projection)
    weight = torch_backend(rounding=Int8()).matrix(projection).rows(torch.arange(outputs))
    assert torch.equal(ours.rows(torch.arange(outputs)), weight)
    rows = rows_that_round_exactly(14, inputs)
    assert errors(ours(rows), rows @ weight.T).max() < 2e-5


@pytest.mark.parametrize("any_build", library.available())
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 65), (200, 1100)])
def test_a_bfloat16_product_is_that_of_the_rounded_activations(any_build, outputs, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    matrix = NativeBackend(any_build, narrowing=Narrowing.BFLOAT16).matrix(Projection(weight))
    rows = torch.randn(100, inputs)
    together = matrix(rows)
    torch.testing.assert_close(together, rows.bfloat16().float() @ weight.float().T, atol=2e-5, rtol=2e-5)
    assert torch.equal(matrix.rows(torch.arange(outputs)), weight.float())
    assert all(torch.equal(matrix(rows[:count]), together[:count]) for count in range(1, 15))
