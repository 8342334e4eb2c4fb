"""Products with quantised weights, which are widened in registers. Inputs keep their own width.

`packing` says how the weights lie. They are the left side of each `tl.dot`, since only that side can stay in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Matrix
from quartet_server.kernels.bit_fields import plane_bits
from quartet_server.kernels.cuda import packing
from quartet_server.kernels.cuda.small_floats import widen
from quartet_server.kernels.cuda.tiles import own_rows, row_blocks
from quartet_server.kernels.quantized import QuantizedWeight, code_bits, code_values
from quartet_server.kernels.transfer import upload_weight

_TILE = tl.constexpr(packing.TILE)
_WORD_BITS = tl.constexpr(packing.WORD_BITS)
_MANTISSA_BITS = {"fp4": 1, "fp8": 3}
_TABLES = ("scales", "zeros", "minimums", "block_scales", "block_minimums")

MOST_FUSED_ROWS = 512
"""Each block of rows widens all the weights again, so with more rows than this they are widened once, in memory."""
MOST_WIDENED_BYTES = 256 << 20
MOST_SPLITS = 16
_ADDING_BLOCK = 256
_WIDENING_COLUMNS = 64


class Tuning(NamedTuple):
    """How a product is cut into programs. The blocks must fit the 99 KB of shared memory that small GPUs have."""

    block_rows: int
    block_columns: int
    warps: int
    stages: int
    programs: int
    """The sums are split until there are about this many."""


def tuning_for(rows: int) -> Tuning:
    if rows <= 16:
        return Tuning(16, 64, 4, 3, 1024)
    if rows <= 64:
        return Tuning(64, 64, 4, 3, 512)
    return Tuning(128, 128, 8, 2, 128)


@triton.jit
def _field(words, shift, BITS: tl.constexpr, AT: tl.constexpr):
    """Moves the bits that begin at `shift` to begin at `AT`, and clears the rest."""
    moved = words << (AT - shift) if shift < AT else words >> (shift - AT)
    return moved & (((1 << BITS) - 1) << AT)


@triton.jit
def _words(codes, high_codes, step, columns, COLUMNS: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr):
    """Reads the words of a step. Those of the high plane are shifted so that the step's bits come first."""
    offsets = columns[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
    low = tl.load(codes + tl.cast(step, tl.int64) * (COLUMNS * _TILE) + offsets)
    high = low
    if HIGH_BITS > 0:
        steps: tl.constexpr = BITS // HIGH_BITS
        high = tl.load(high_codes + tl.cast(step // steps, tl.int64) * (COLUMNS * _TILE) + offsets)
        high >>= step % steps * (_WORD_BITS // steps)
    return low, high


@triton.jit
def _weights(
    low, high, step, columns, factor, levels, scales, zeros, minimums, block_scales, block_minimums,
    TILE: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr, ZERO: tl.constexpr, GROUP_RUN: tl.constexpr, BLOCK_RUN: tl.constexpr,
):  # fmt: skip
    """Returns one tile of a step, as [columns, inputs] in float32. `MANTISSA_BITS` is 0 for integers."""
    step_places: tl.constexpr = _TILE * _WORD_BITS // BITS
    in_group = (step * step_places // GROUP_RUN + TILE * _TILE // GROUP_RUN) * COLUMNS + columns
    in_block = (step * step_places // BLOCK_RUN + TILE * _TILE // BLOCK_RUN) * COLUMNS + columns
    scale = tl.load(scales + in_group).to(tl.float32) * factor
    if block_scales is not None:
        scale *= tl.load(block_scales + in_block).to(tl.float32)
    if MANTISSA_BITS > 0:
        weights = widen(low << (_WORD_BITS - BITS - TILE * BITS), BITS, MANTISSA_BITS) * scale[:, None]
    elif levels is not None:
        weights = tl.load(levels + _field(low, TILE * BITS, BITS, 0)) * scale[:, None]
    else:
        # A GPU converts integers slowly. So a code is put at the top of a float's mantissa, which adds 2^bits to it.
        bits: tl.constexpr = BITS + HIGH_BITS
        raised = _field(low, TILE * BITS, BITS, 23 - bits) | ((127 + bits) << 23)
        if HIGH_BITS > 0:
            raised |= _field(high, TILE * HIGH_BITS, HIGH_BITS, 23 - HIGH_BITS)
        zero = ZERO if zeros is None else tl.load(zeros + in_group).to(tl.float32)
        weights = raised.to(tl.float32, bitcast=True) * scale[:, None] - ((zero + (1 << bits)) * scale)[:, None]
    if minimums is not None:
        minimum = tl.load(minimums + in_group).to(tl.float32)
        if block_minimums is not None:
            minimum *= tl.load(block_minimums + in_block).to(tl.float32)
        weights -= minimum[:, None]
    return weights


@triton.jit(do_not_specialize=["row_count", "split_steps"])
def _multiply(
    inputs, output, bias, ends, row_count, split_steps,
    codes, high_codes, factors, levels, scales, zeros, minimums, block_scales, block_minimums,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr, ZERO: tl.constexpr, GROUP_RUN: tl.constexpr, BLOCK_RUN: tl.constexpr,
    MATRICES: tl.constexpr, MATRIX_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Computes one split of the sum for one block of the output, which is [splits, rows, outputs]."""
    matrix, first_row, end_row = own_rows(ends, row_count, MATRICES, MATRIX_BLOCK, BLOCK_ROWS)
    if first_row >= end_row:
        return
    outputs: tl.constexpr = COLUMNS // MATRICES
    tiles: tl.constexpr = _WORD_BITS // BITS
    steps: tl.constexpr = (WIDTH + tiles * _TILE - 1) // (tiles * _TILE)
    split = tl.program_id(2)
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    own_columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    columns = matrix * outputs + (own_columns if outputs % BLOCK_COLUMNS == 0 else own_columns % outputs)
    factor = tl.load(factors + columns)
    sums = tl.zeros([BLOCK_COLUMNS, BLOCK_ROWS], tl.float32)
    for step in range(split * split_steps, tl.minimum(steps, (split + 1) * split_steps)):
        low, high = _words(codes, high_codes, step, columns, COLUMNS, BITS, HIGH_BITS)
        for tile in tl.static_range(tiles):
            places = (step * tiles + tile) * _TILE + tl.arange(0, _TILE)
            mask = (rows < end_row)[None, :]
            if steps * tiles * _TILE > WIDTH:
                mask &= (places < WIDTH)[:, None]
            block = tl.load(inputs + rows[None, :] * WIDTH + places[:, None], mask, 0)
            weights = _weights(
                low, high, step, columns, factor, levels, scales, zeros, minimums, block_scales, block_minimums,
                tile, COLUMNS, BITS, HIGH_BITS, MANTISSA_BITS, ZERO, GROUP_RUN, BLOCK_RUN,
            )  # fmt: skip
            sums = tl.dot(weights.to(block.dtype), block, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + columns).to(tl.float32), 0)[:, None]
    target = output + (split * row_count + rows)[None, :] * outputs + own_columns[:, None]
    tl.store(target, sums, (rows < end_row)[None, :] & (own_columns < outputs)[:, None])


@triton.jit(do_not_specialize=["splits", "size"])
def _add_splits(partials, output, splits, size, SPLIT_BLOCK: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLIT_BLOCK)[:, None]
    parts = tl.load(partials + split * size + offsets[None, :], (split < splits) & (offsets < size)[None, :], 0)
    tl.store(output + offsets, tl.sum(parts, 0), offsets < size)


@triton.jit(do_not_specialize=["count"])
def _widen(
    ids, output, count,
    codes, high_codes, factors, levels, scales, zeros, minimums, block_scales, block_minimums,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr, ZERO: tl.constexpr, GROUP_RUN: tl.constexpr, BLOCK_RUN: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes one step of the weights of some outputs. `output` is [count, places]."""
    tiles: tl.constexpr = _WORD_BITS // BITS
    step = tl.program_id(1)
    rows = (tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
    columns = tl.load(ids + rows, rows < count, 0).to(tl.int32)
    factor = tl.load(factors + columns)
    low, high = _words(codes, high_codes, step, columns, COLUMNS, BITS, HIGH_BITS)
    for tile in tl.static_range(tiles):
        places = (step * tiles + tile) * _TILE + tl.arange(0, _TILE)
        weights = _weights(
            low, high, step, columns, factor, levels, scales, zeros, minimums, block_scales, block_minimums,
            tile, COLUMNS, BITS, HIGH_BITS, MANTISSA_BITS, ZERO, GROUP_RUN, BLOCK_RUN,
        )  # fmt: skip
        mask = (rows < count)[:, None] & (places < WIDTH)[None, :]
        tl.store(output + rows[:, None] * WIDTH + places[None, :], weights, mask)


class CudaQuantizedMatrix(Matrix):
    """A quantised matrix. Each of its tensors but `places` and `levels` has the outputs along its second axis."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        order = packing.packing_of(weight)
        self._dtype = dtype
        self.width = order.width
        self.form = (
            *plane_bits(code_bits(weight.encoding)),
            _MANTISSA_BITS.get(weight.encoding, 0),
            weight.shared_zero,
            order.group_run,
            order.block_run,
        )
        """The kernels' constants from `BITS` to `BLOCK_RUN`."""
        codes, *high_codes = packing.packed_words(weight, order, device)
        tensors: dict[str, Tensor | None] = {
            "codes": codes,
            "high_codes": high_codes[0] if high_codes else None,
            "factors": weight.factors[None].to(device, copy=True),
            "levels": code_values("iq4").to(device) if weight.encoding == "iq4" else None,
            **dict.fromkeys(_TABLES),
        }
        for name, table in weight.tables.items():
            runs = order.blocks if name.startswith("block") else order.groups
            tensors[name] = upload_weight(table, device, table.dtype).T[runs.to(device)].contiguous()
        self._names = list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.places = None if order.places is None else torch.nn.Buffer(order.places.to(device))
        self.bias = None if bias is None else torch.nn.Buffer(bias[None])

    @property
    def columns(self) -> int:
        """The number of outputs, over all the matrices of a group."""
        return self.get_buffer("factors").shape[1]

    @property
    def _steps(self) -> int:
        return len(self.get_buffer("codes"))

    def _arguments(self) -> list[object]:
        """The kernels' arguments from `codes` to `BLOCK_RUN`."""
        return [*map(self._buffers.get, self._names), self.width, self.columns, *self.form]

    def forward(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        """With `ends`, its outputs are those of a `MatrixGroup`, end to end."""
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if self.places is not None:
            rows = rows.new_zeros(len(rows), self.width).index_copy_(1, self.places, rows)
        is_widened = ends is None and len(rows) > MOST_FUSED_ROWS
        output = self._multiply_widened(rows) if is_widened else self._multiply(rows, ends)
        return output.view(*inputs.shape[:-1], output.shape[1])

    def _multiply(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        """A few rows give too few blocks to fill a GPU, so each block's sum is then split among several programs."""
        count = len(rows)
        matrices = 1 if ends is None else len(ends)
        outputs = self.columns // matrices
        output = rows.new_empty(count, outputs)
        if not count:
            return output
        tuning = tuning_for(-(-count // matrices))
        blocks = (row_blocks(count, matrices, tuning.block_rows), triton.cdiv(outputs, tuning.block_columns))
        split_steps = triton.cdiv(self._steps, min(MOST_SPLITS, max(1, tuning.programs // (blocks[0] * blocks[1]))))
        splits = triton.cdiv(self._steps, split_steps)
        partials = output if splits == 1 else rows.new_empty(splits, count, outputs, dtype=torch.float32)
        _multiply[*blocks, splits](
            rows, partials, self.bias, ends, count, split_steps, *self._arguments(),
            matrices, triton.next_power_of_2(matrices), tuning.block_rows, tuning.block_columns,
            num_warps=tuning.warps, num_stages=tuning.stages,
        )  # fmt: skip
        if splits > 1:
            size = output.numel()
            _add_splits[(triton.cdiv(size, _ADDING_BLOCK),)](partials, output, splits, size, MOST_SPLITS, _ADDING_BLOCK)
        return output

    def _multiply_widened(self, rows: Tensor) -> Tensor:
        """For many rows it pays to write the weights out, a slice at a time, and to leave the product to cuBLAS."""
        at_once = max(1, MOST_WIDENED_BYTES // (self.width * rows.itemsize))
        ids = torch.arange(self.columns, device=rows.device)
        outputs = [
            functional.linear(rows, self._widened(part), None if self.bias is None else self.bias[0, part])
            for part in ids.split(at_once)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _widened(self, ids: Tensor) -> Tensor:
        output = ids.new_empty(len(ids), self.width, dtype=self._dtype)
        blocks = triton.cdiv(len(ids), _WIDENING_COLUMNS)
        _widen[blocks, self._steps](ids, output, len(ids), *self._arguments(), _WIDENING_COLUMNS)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        weights = self._widened(ids.to(self.get_buffer("codes").device).reshape(-1).contiguous())
        return torch.unflatten(weights if self.places is None else weights[:, self.places], 0, ids.shape)
