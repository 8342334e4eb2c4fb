"""A group's product with weights that are floats, for the GPUs and types that torch's `grouped_mm` lacks."""

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.cuda.tiles import own_rows, row_blocks

_FEW_ROWS = 16


@triton.jit(do_not_specialize=["row_count"])
def _multiply_floats(
    inputs, weights, bias, output, ends, row_count, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    MATRICES: tl.constexpr, MATRIX_BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    matrix, first_row, end_row = own_rows(ends, row_count, MATRICES, MATRIX_BLOCK, BLOCK_ROWS)
    if first_row >= end_row:
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    in_stack = columns + matrix.to(tl.int64) * OUTPUTS
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        depths = first + tl.arange(0, BLOCK_DEPTH)
        input_mask = (rows < end_row)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], input_mask, 0)
        mask = (depths < INPUTS)[:, None] & (columns < OUTPUTS)[None, :]
        weight = tl.load(weights + in_stack[None, :] * INPUTS + depths[:, None], mask, 0)
        sums = tl.dot(block, weight, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + in_stack, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    target = output + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows < end_row)[:, None] & (columns < OUTPUTS)[None, :])


def multiply(inputs: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """`weights` has the outputs of a `MatrixGroup`, end to end."""
    rows, size = inputs.shape
    matrices = len(ends)
    outputs = len(weights) // matrices
    output = inputs.new_empty(rows, outputs)
    block_rows, block_columns, depth_bytes = (_FEW_ROWS, 32, 256) if rows <= matrices * _FEW_ROWS else (64, 128, 128)
    _multiply_floats[row_blocks(rows, matrices, block_rows), triton.cdiv(outputs, block_columns)](
        inputs.contiguous(), weights, bias, output, ends, rows, size, outputs,
        matrices, triton.next_power_of_2(matrices), block_rows, block_columns, depth_bytes // inputs.itemsize,
    )  # fmt: skip
    return output
