"""Products with quantised weights, which are widened in registers. Inputs keep their own width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.bit_fields import plane_bits
from quartet_server.kernels.quantized import code_bits
from quartet_server.kernels.reference import QuantizedMatrix

# A program's block of the output, as (rows, columns). A step of few rows takes narrow ones, to have enough programs.
_SMALL_BLOCK = (16, 32)
_LARGE_BLOCK = (64, 64)
_BLOCK_DEPTH = 32

_MANTISSA_BITS = {"fp4": 1, "fp8": 3}


@triton.jit
def _small_float(codes, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Widens floats that have no infinity, by moving their bits. So it needs no support for them in the GPU."""
    bias: tl.constexpr = (1 << (BITS - MANTISSA_BITS - 2)) - 1
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    normal = ((magnitude << (23 - MANTISSA_BITS)) + ((127 - bias) << 23)).to(tl.float32, bitcast=True)
    subnormal = magnitude.to(tl.float32) / (1 << (bias + MANTISSA_BITS - 1))
    value = tl.where(magnitude < (1 << MANTISSA_BITS), subnormal, normal)
    return tl.where(codes == magnitude, value, -value)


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
    scales, zeros, minimums, block_scales, block_minimums, bias, output, row_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr,
    BITS: tl.constexpr, HIGH_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, ZERO: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one block of the output. `MANTISSA_BITS` is 0 for integers, and `ZERO` stands in for absent `zeros`."""
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    factor = tl.load(factors + columns, columns < OUTPUTS, 0)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INPUTS, BLOCK_DEPTH):
        depths = first + tl.arange(0, BLOCK_DEPTH)
        input_mask = (rows < row_count)[:, None] & (depths < INPUTS)[None, :]
        block = tl.load(inputs + rows[:, None] * INPUTS + depths[None, :], input_mask, 0)
        mask = (depths < INPUTS)[:, None] & (columns < OUTPUTS)[None, :]
        code = _fields(codes, columns, depths, mask, INPUTS, BITS)
        if high_codes is not None:
            code |= _fields(high_codes, columns, depths, mask, INPUTS, HIGH_BITS) << BITS
        group = tl.load(groups + depths, depths < INPUTS, 0)
        in_group = columns[None, :] * GROUPS + group[:, None]
        if MANTISSA_BITS > 0:
            values = _small_float(code, BITS, MANTISSA_BITS)
        elif levels is not None:
            values = tl.load(levels + code)
        elif zeros is not None:
            values = (code - tl.load(zeros + in_group, mask, 0).to(tl.int32)).to(tl.float32)
        else:
            values = (code - ZERO).to(tl.float32)
        scale = tl.load(scales + in_group, mask, 0).to(tl.float32)
        if blocks is not None:
            in_block = columns[None, :] * BLOCKS + tl.load(blocks + group)[:, None]
            scale *= tl.load(block_scales + in_block, mask, 0).to(tl.float32)
        weights = values * (scale * factor[None, :])
        if minimums is not None:
            minimum = tl.load(minimums + in_group, mask, 0).to(tl.float32)
            if block_minimums is not None:
                minimum *= tl.load(block_minimums + in_block, mask, 0).to(tl.float32)
            weights -= minimum
        sums += tl.dot(block, weights.to(block.dtype), input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0).to(tl.float32)[None, :]
    target = output + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(target, sums, (rows < row_count)[:, None] & (columns < OUTPUTS)[None, :])


class CudaQuantizedMatrix(QuantizedMatrix):
    """A quantised matrix whose product makes no dequantised copy of the weights."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = math.prod(inputs.shape[:-1])
        tables = self.tables
        outputs, groups = tables["scales"].shape
        output = inputs.new_empty(*inputs.shape[:-1], outputs)
        block_rows, block_columns = _SMALL_BLOCK if rows <= _SMALL_BLOCK[0] else _LARGE_BLOCK
        _multiply[triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_columns)](
            inputs.contiguous(), self.codes, self.high_codes, self.levels if self.encoding == "iq4" else None,
            self.groups, self.blocks, self.factors,
            *map(tables.get, ("scales", "zeros", "minimums", "block_scales", "block_minimums")),
            self.bias, output, rows,
            len(self.groups), outputs, groups, 0 if self.blocks is None else tables["block_scales"].shape[1],
            *plane_bits(code_bits(self.encoding)), _MANTISSA_BITS.get(self.encoding, 0), self.shared_zero,
            block_rows, block_columns, _BLOCK_DEPTH,
        )  # fmt: skip
        return output
