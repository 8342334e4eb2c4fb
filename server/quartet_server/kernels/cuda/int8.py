"""Products with int8 weights, which are widened in registers, and grouped ones with floats. Inputs keep their width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.cuda.tiles import own_rows, tiling
from quartet_server.kernels.int8 import GROUP
from quartet_server.kernels.reference import Int8Matrix


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs, levels, scales, bias, output, ends, row_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    MATRICES: tl.constexpr, MATRIX_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Computes one block of the output, a group of inputs at a time, so that a group's scale applies to its sum."""
    matrix, first_row, end_row = own_rows(ends, row_count, MATRICES, MATRIX_BLOCK, BLOCK_ROWS)
    if first_row >= end_row:
        return
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    in_stack = columns + matrix.to(tl.int64) * OUTPUTS
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for group in range(groups):
        depths = group * GROUP + tl.arange(0, GROUP)
        input_mask = (rows < end_row)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], input_mask, 0)
        mask = (depths < STRIDE)[:, None] & (columns < OUTPUTS)[None, :]
        weights = tl.load(levels + in_stack[None, :] * STRIDE + depths[:, None], mask, 0)
        product = tl.dot(block, weights.to(block.dtype), input_precision="ieee")
        if scales is not None:
            product *= tl.load(scales + in_stack * groups + group, columns < OUTPUTS, 0).to(tl.float32)[None, :]
        sums += product
    if bias is not None:
        sums += tl.load(bias + in_stack, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    target = output + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows < end_row)[:, None] & (columns < OUTPUTS)[None, :])


def multiply(inputs: Tensor, levels: Tensor, scales: Tensor | None, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """Without scales, the levels are the weights. With `ends`, the outputs are those of a `MatrixGroup`, end to end."""
    rows = math.prod(inputs.shape[:-1])
    outputs = len(levels) // (1 if ends is None else len(ends))
    output = inputs.new_empty(*inputs.shape[:-1], outputs)
    grid, constants = tiling(rows, outputs, ends)
    _multiply[grid](
        inputs.contiguous(), levels, scales, bias, output, ends, rows,
        inputs.shape[-1], outputs, levels.stride(0), GROUP, *constants,
    )  # fmt: skip
    return output


class CudaInt8Matrix(Int8Matrix):
    """An int8 matrix whose product makes no dequantised copy of the weights."""

    def forward(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        return multiply(inputs, self.levels, self.scales, self.bias, ends)
