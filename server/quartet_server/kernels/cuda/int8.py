"""Products with int8 weights, which are widened in registers. Inputs keep their own width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.int8 import GROUP
from quartet_server.kernels.reference import Int8Matrix

# A program's block of the output, as (rows, columns). A step of few rows takes narrow ones, to have enough programs.
_SMALL_BLOCK = (16, 32)
_LARGE_BLOCK = (64, 64)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs, levels, scales, bias, output, row_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Computes one block of the output, a group of inputs at a time, so that a group's scale applies to its sum."""
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for group in range(groups):
        depths = group * GROUP + tl.arange(0, GROUP)
        input_mask = (rows < row_count)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], input_mask, 0)
        weights = tl.load(
            levels + columns[None, :] * (groups * GROUP) + depths[:, None], (columns < OUTPUTS)[None, :], 0
        )
        scale = tl.load(scales + columns * groups + group, columns < OUTPUTS, 0).to(tl.float32)
        sums += tl.dot(block, weights.to(block.dtype), input_precision="ieee") * scale[None, :]
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    target = output + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows < row_count)[:, None] & (columns < OUTPUTS)[None, :])


class CudaInt8Matrix(Int8Matrix):
    """An int8 matrix whose product makes no dequantised copy of the weights."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = math.prod(inputs.shape[:-1])
        outputs = len(self.levels)
        output = inputs.new_empty(*inputs.shape[:-1], outputs)
        block_rows, block_columns = _SMALL_BLOCK if rows <= _SMALL_BLOCK[0] else _LARGE_BLOCK
        _multiply[triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_columns)](
            inputs.contiguous(), self.levels, self.scales, self.bias, output, rows,
            self.inputs, outputs, GROUP,
            block_rows, block_columns,
        )  # fmt: skip
        return output
