"""The work between a layer's matrix products, with each stretch of it fused into one kernel.

The kernels round where transformers does. In each, `SIZE` is the length of a row, and `BLOCK` is the power of two that
a program takes of it, with the excess masked.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cuda.small_floats import to_fp8
from quartet_server.kernels.fp8 import FP8, LARGEST, LEAST_SCALE

_BLOCK = 1024


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Makes each row of [rows, heads, head size] contiguous. Rows may stay apart, so a slice of QKV is not copied."""
    return tensor if tensor.stride()[1:] == (tensor.shape[2], 1) else tensor.contiguous()


@triton.jit
def _add_and_norm(hidden, addition, weight, output, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    mask = columns < SIZE
    row = tl.load(hidden + offsets, mask, 0)
    if addition is not None:
        row += tl.load(addition + offsets, mask, 0)
        tl.store(hidden + offsets, row, mask)
    wide = row.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
    tl.store(output + offsets, normed.to(row.dtype) * tl.load(weight + columns, mask, 0), mask)


def add_and_norm(hidden: Tensor, addition: Tensor | None, norm: Norm) -> Tensor:
    """Adds `addition` to `hidden` in place, and returns the sum's RMS norm. Both must be contiguous."""
    rows, size = hidden.shape
    output = hidden.new_empty(hidden.shape)
    block = triton.next_power_of_2(size)
    warps = 4 if block < 2048 else 8
    _add_and_norm[(rows,)](hidden, addition, norm.weight, output, norm.epsilon, size, block, num_warps=warps)
    return output


class NormForm(NamedTuple):
    """The ways in which models' RMS norms differ."""

    epsilon: float
    offset: int
    """What is added to the weight."""
    rounds_first: bool
    """Whether the normed row is rounded to its type before it meets the weight."""


@triton.jit(do_not_specialize=["count"])
def _norm(
    rows, weight, output, count, epsilon,
    OFFSET: tl.constexpr, ROUNDS_FIRST: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (indices < count) & (columns < SIZE)
    wide = tl.load(rows + indices * SIZE + columns, mask, 0).to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + epsilon)[:, None]
    if ROUNDS_FIRST:
        normed = normed.to(rows.dtype.element_ty).to(tl.float32)
    factors = tl.load(weight + columns, columns < SIZE, 0).to(tl.float32) + OFFSET
    tl.store(output + indices * SIZE + columns, normed * factors, mask)


def norm(rows: Tensor, weight: Tensor, form: NormForm) -> Tensor:
    """Returns the RMS norm along the last axis. The other axes may lie in any order, and the result's lie alike."""
    output = torch.empty_like(rows)
    if output.stride() != rows.stride() or rows.stride(-1) != 1:
        rows = rows.contiguous()
        output = torch.empty_like(rows)
    size = len(weight)
    count = rows.numel() // size
    block = triton.next_power_of_2(size)
    at_once = max(1, _BLOCK // block)
    _norm[(triton.cdiv(count, at_once),)](
        rows, weight, output, count, form.epsilon, form.offset, form.rounds_first, size, block, at_once,
        num_warps=4 if block < 2048 else 8,
    )  # fmt: skip
    return output


@triton.jit
def _gate(gates, values, output, stride, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + row * stride + columns, columns < SIZE, 0)
    wide_gate = tl.load(gates + row * stride + columns, columns < SIZE, 0).to(tl.float32)
    target = output + row * SIZE + columns
    tl.store(target, (wide_gate * tl.sigmoid(wide_gate)).to(value.dtype) * value, columns < SIZE)


def gate(gates_and_values: Tensor) -> Tensor:
    """Multiplies the SiLU of each row's first half by its second half."""
    gates, values = gates_and_values.chunk(2, dim=1)
    rows, size = gates.shape
    output = gates_and_values.new_empty(gates.shape)
    _gate[rows, triton.cdiv(size, _BLOCK)](gates, values, output, gates_and_values.stride(0), size, _BLOCK)
    return output


@triton.jit
def _rotate(
    qkv, cos, sin, query_norm, key_norm, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Norms and rotates some query or key heads of one row. `HALF` is half of the head's size."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    first_half = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + columns
    mask = (head < HEADS + KV_HEADS) & (columns < HALF)
    low = tl.load(first_half, mask, 0)
    high = tl.load(first_half + HALF, mask, 0)
    if query_norm is not None:
        wide_low = low.to(tl.float32)
        wide_high = high.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide_low * wide_low + wide_high * wide_high, 1) / (2 * HALF) + epsilon)[:, None]
        columns += head * 0
        # One of these masks is all false, so each sum below is the weight of the norm that this head takes.
        if_query = mask & (head < HEADS)
        if_key = mask & (head >= HEADS)
        low = (wide_low * factor).to(low.dtype) * (
            tl.load(query_norm + columns, if_query, 0) + tl.load(key_norm + columns, if_key, 0)
        )
        high = (wide_high * factor).to(high.dtype) * (
            tl.load(query_norm + HALF + columns, if_query, 0) + tl.load(key_norm + HALF + columns, if_key, 0)
        )
    angles = row * 2 * HALF + columns + head * 0
    tl.store(first_half, low * tl.load(cos + angles, mask, 0) - high * tl.load(sin + angles, mask, 0), mask)
    angles += HALF
    tl.store(first_half + HALF, high * tl.load(cos + angles, mask, 0) + low * tl.load(sin + angles, mask, 0), mask)


def rotate(
    qkv: Tensor, heads: int, rotary: tuple[Tensor, Tensor], norms: Sequence[Tensor | None], epsilon: float
) -> None:
    """Applies the rotary embedding, in place, to the queries and keys of [rows, all heads, head size].

    `norms` holds the weights of the RMS norms that the queries and the keys go through first, or two Nones.
    """
    rows, all_heads, head_size = qkv.shape
    kv_heads = (all_heads - heads) // 2
    half = head_size // 2
    block = triton.next_power_of_2(half)
    block_heads = max(1, _BLOCK // (2 * block))
    _rotate[rows, triton.cdiv(heads + kv_heads, block_heads)](
        qkv, *rotary, *norms, epsilon, heads, kv_heads, half, block_heads, block, num_warps=2
    )


@triton.jit
def _turn(
    source, target, cos, sin, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_low = columns < ROTATED // 2
    is_high = (columns >= ROTATED // 2) & (columns < ROTATED)
    places = source + heads.to(tl.int64) * head_stride + columns
    own = tl.load(places, (heads < HEADS) & (columns < SIZE), 0).to(tl.float32)
    other = tl.load(places - ROTATED // 2, (heads < HEADS) & is_high, 0).to(tl.float32)
    other -= tl.load(places + ROTATED // 2, (heads < HEADS) & is_low, 0).to(tl.float32)
    own *= tl.load(cos + columns % WIDTH, columns < ROTATED, 1).to(tl.float32)
    other *= tl.load(sin + columns % WIDTH, columns < ROTATED, 0).to(tl.float32)
    tl.store(target + heads * SIZE + columns, own + other, (heads < HEADS) & (columns < SIZE))


@triton.jit
def _turn_both(
    queries, keys, output, cos, sin, query_head_stride, query_stride, key_head_stride, key_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    output += row * (HEADS + KV_HEADS) * SIZE
    cos += row * WIDTH
    sin += row * WIDTH
    queries += row * query_stride
    keys += row * key_stride
    _turn(queries, output, cos, sin, query_head_stride, HEADS, SIZE, ROTATED, WIDTH, BLOCK_HEADS, BLOCK)
    _turn(keys, output + HEADS * SIZE, cos, sin, key_head_stride, KV_HEADS, SIZE, ROTATED, WIDTH, BLOCK_HEADS, BLOCK)


def rotated(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding to the first `width` numbers of each head, in transformers' shapes.

    Those are [1, heads, rows, size], and [1, rows, width or half of it] for the tables.
    """
    queries, keys = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (queries, keys))
    _, heads, rows, size = queries.shape
    kv_heads = keys.shape[1]
    output = queries.new_empty(1, rows, heads + kv_heads, size)
    block = triton.next_power_of_2(size)
    block_heads = max(1, _BLOCK // block)
    _turn_both[rows, triton.cdiv(max(heads, kv_heads), block_heads)](
        queries, keys, output, cos.contiguous(), sin.contiguous(), *queries.stride()[1:3], *keys.stride()[1:3],
        heads, kv_heads, size, width, cos.shape[2], block_heads, block,
    )  # fmt: skip
    by_head = output.transpose(1, 2)
    return by_head[:, :heads], by_head[:, heads:]


@triton.jit
def _store(
    keys, values, stored_keys, stored_values, slots, key_stride, value_stride, page_stride,
    PAGE_SIZE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    mask = columns < SIZE
    key = tl.load(keys + row * key_stride + columns, mask)
    value = tl.load(values + row * value_stride + columns, mask)
    if stored_keys.dtype.element_ty == tl.uint8:
        key = to_fp8(key)
        value = to_fp8(value)
    offsets = slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * SIZE + columns
    tl.store(stored_keys + offsets, key, mask)
    tl.store(stored_values + offsets, value, mask)


def store(keys: Tensor, values: Tensor, stored_keys: Tensor, stored_values: Tensor, slots: Tensor) -> None:
    """Writes each row's keys and values to its slot of the pool. A pool of bytes holds FP8."""
    keys = with_dense_rows(keys)
    values = with_dense_rows(values)
    rows, heads, head_size = keys.shape
    size = heads * head_size
    block = triton.next_power_of_2(size)
    strides = (keys.stride(0), values.stride(0), stored_keys.stride(0))
    _store[(rows,)](keys, values, stored_keys, stored_values, slots, *strides, stored_keys.shape[1], size, block)


@triton.jit
def _round_rows(
    rows, codes, scales, LARGEST: tl.constexpr, LEAST_SCALE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(rows + offsets, columns < SIZE, 0).to(tl.float32)
    # On a GPU, `/` may be off in the last bit. That matters, since many rows of 16 bits lie halfway between two codes.
    scale = tl.div_rn(tl.max(tl.abs(row), 0), LARGEST)
    scale = tl.maximum(scale, LEAST_SCALE) + tl.sum(row * 0, 0)  # NaN stays, in the scale
    tl.store(codes + offsets, to_fp8(tl.div_rn(row, scale)), columns < SIZE)
    tl.store(scales + tl.program_id(0), scale)


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each row to FP8 under a scale of its own. The scales are [rows, 1], in float32."""
    count, size = rows.shape
    codes = rows.new_empty(rows.shape, dtype=torch.uint8)
    scales = rows.new_empty(count, 1, dtype=torch.float32)
    block = triton.next_power_of_2(size)
    warps = 4 if block < 2048 else 16
    _round_rows[(count,)](rows.contiguous(), codes, scales, LARGEST, LEAST_SCALE, size, block, num_warps=warps)
    return codes.view(FP8), scales
