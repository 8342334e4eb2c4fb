"""The work between a layer's matrix products, with each stretch of it fused into one kernel.

The kernels round where transformers does. In each, `SIZE` is the length of a row, and `BLOCK` is the power of two that
a program takes of it, with the excess masked.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Norm
from quartet_server.kernels.cuda.small_floats import to_fp8
from quartet_server.kernels.fp8 import FP8, LARGEST, LEAST_SCALE

_GATE_BLOCK = 1024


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
    _gate[rows, triton.cdiv(size, _GATE_BLOCK)](gates, values, output, gates_and_values.stride(0), size, _GATE_BLOCK)
    return output


@triton.jit
def _rotate(
    qkv, cos, sin, query_norm, key_norm, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Norms and rotates one query or key head of one row. `HALF` is half of the head's size."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    first_half = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + columns
    mask = columns < HALF
    low = tl.load(first_half, mask, 0)
    high = tl.load(first_half + HALF, mask, 0)
    if query_norm is not None:
        wide_low = low.to(tl.float32)
        wide_high = high.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide_low * wide_low + wide_high * wide_high, 0) / (2 * HALF) + epsilon)
        # One of these masks is all false, so each sum below is the weight of the norm that this head takes.
        if_query = mask & (head < HEADS)
        if_key = mask & (head >= HEADS)
        low = (wide_low * factor).to(low.dtype) * (
            tl.load(query_norm + columns, if_query, 0) + tl.load(key_norm + columns, if_key, 0)
        )
        high = (wide_high * factor).to(high.dtype) * (
            tl.load(query_norm + HALF + columns, if_query, 0) + tl.load(key_norm + HALF + columns, if_key, 0)
        )
    angles = row * 2 * HALF + columns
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
    _rotate[rows, heads + kv_heads](
        qkv, *rotary, *norms, epsilon, heads, kv_heads, half, triton.next_power_of_2(half), num_warps=1
    )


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
    scale = tl.maximum(tl.max(tl.abs(row), 0) / LARGEST, LEAST_SCALE) + tl.sum(row * 0, 0)  # NaN stays, in the scale
    tl.store(codes + offsets, to_fp8(row / scale), columns < SIZE)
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
