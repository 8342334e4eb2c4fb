"""Products with quantised weights, which are widened in registers. Inputs keep their own width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.bit_fields import plane_bits
from quartet_server.kernels.cuda.small_floats import widen
from quartet_server.kernels.cuda.tiles import own_rows, tiling
from quartet_server.kernels.quantized import code_bits
from quartet_server.kernels.reference import QuantizedMatrix

_BLOCK_DEPTH = 32

_MANTISSA_BITS = {"fp4": 1, "fp8": 3}


@triton.jit
def _fields(plane, columns, depths, mask, INPUTS: tl.constexpr, BITS: tl.constexpr):
    """Reads [depths, columns] of a plane of codes."""
    per_byte: tl.constexpr = 8 // BITS
    row_bytes: tl.constexpr = (INPUTS + per_byte - 1) // per_byte
    packed = tl.load(plane + columns[None, :] * row_bytes + (depths // per_byte)[:, None], mask, 0).to(tl.int32)
    return (packed >> (depths % per_byte * BITS)[:, None]) & ((1 << BITS) - 1)


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    inputs, codes, high_codes, levels, groups, blocks, factors,
    scales, zeros, minimums, block_scales, block_minimums, bias, output, ends, row_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    BITS: tl.constexpr, HIGH_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, ZERO: tl.constexpr,
    MATRICES: tl.constexpr, MATRIX_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one block of the output. `MANTISSA_BITS` is 0 for integers, and `ZERO` stands in for absent `zeros`."""
    matrix, first_row, end_row = own_rows(ends, row_count, MATRICES, MATRIX_BLOCK, BLOCK_ROWS)
    if first_row >= end_row:
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    in_stack = columns + matrix.to(tl.int64) * OUTPUTS
    factor = tl.load(factors + in_stack, columns < OUTPUTS, 0)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        depths = first + tl.arange(0, BLOCK_DEPTH)
        input_mask = (rows < end_row)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], input_mask, 0)
        mask = (depths < INPUTS)[:, None] & (columns < OUTPUTS)[None, :]
        code = _fields(codes, in_stack, depths, mask, INPUTS, BITS)
        if high_codes is not None:
            code |= _fields(high_codes, in_stack, depths, mask, INPUTS, HIGH_BITS) << BITS
        group = tl.load(groups + depths, depths < INPUTS, 0)
        in_group = in_stack[None, :] * GROUPS + group[:, None]
        if MANTISSA_BITS > 0:
            values = widen(code, BITS, MANTISSA_BITS)
        elif levels is not None:
            values = tl.load(levels + code)
        elif zeros is not None:
            values = (code - tl.load(zeros + in_group, mask, 0).to(tl.int32)).to(tl.float32)
        else:
            values = (code - ZERO).to(tl.float32)
        scale = tl.load(scales + in_group, mask, 0).to(tl.float32)
        if blocks is not None:
            in_block = in_stack[None, :] * BLOCKS + tl.load(blocks + group)[:, None]
            scale *= tl.load(block_scales + in_block, mask, 0).to(tl.float32)
        weights = values * (scale * factor[None, :])
        if minimums is not None:
            minimum = tl.load(minimums + in_group, mask, 0).to(tl.float32)
            if block_minimums is not None:
                minimum *= tl.load(block_minimums + in_block, mask, 0).to(tl.float32)
            weights -= minimum
        sums += tl.dot(block, weights.to(block.dtype), input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + in_stack, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    target = output + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows < end_row)[:, None] & (columns < OUTPUTS)[None, :])


class CudaQuantizedMatrix(QuantizedMatrix):
    """A quantised matrix whose product makes no dequantised copy of the weights."""

    def forward(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        """With `ends`, its outputs are those of a `MatrixGroup`, end to end."""
        rows = math.prod(inputs.shape[:-1])
        tables = self.tables
        outputs, groups = tables["scales"].shape
        outputs //= 1 if ends is None else len(ends)
        output = inputs.new_empty(*inputs.shape[:-1], outputs)
        grid, constants = tiling(rows, outputs, ends)
        _multiply[grid](
            inputs.contiguous(), self.codes, self.high_codes, self.levels if self.encoding == "iq4" else None,
            self.groups, self.blocks, self.factors,
            *map(tables.get, ("scales", "zeros", "minimums", "block_scales", "block_minimums")),
            self.bias, output, ends, rows,
            len(self.groups), outputs, groups, 0 if self.blocks is None else tables["block_scales"].shape[1],
            *plane_bits(code_bits(self.encoding)), _MANTISSA_BITS.get(self.encoding, 0), self.shared_zero,
            *constants, _BLOCK_DEPTH,
        )  # fmt: skip
        return output
