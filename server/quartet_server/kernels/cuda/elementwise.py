"""The work between a layer's matrix products, each run of it in one kernel. They round where transformers does."""

import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Norm


@triton.jit
def _add_and_norm(hidden, addition, weight, output, epsilon, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places, real = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row = tl.load(hidden + places, real, 0)
    if addition is not None:
        row += tl.load(addition + places, real, 0)
        tl.store(hidden + places, row, real)
    wide = row.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
    tl.store(output + places, normed.to(row.dtype) * tl.load(weight + columns, real, 0), real)


def add_and_norm(hidden: Tensor, addition: Tensor | None, norm: Norm) -> Tensor:
    """Adds in place, and returns the sum's RMS norm. Both must be contiguous."""
    (rows, size), output = hidden.shape, hidden.new_empty(hidden.shape)
    width = triton.next_power_of_2(size)
    _add_and_norm[(rows,)](
        hidden, addition, norm.weight, output, norm.epsilon, size, width, num_warps=4 if width < 2048 else 8
    )
    return output


@triton.jit
def _gate(gates, values, output, stride, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    value = tl.load(values + row * stride + columns, columns < SIZE, 0)
    wide = tl.load(gates + row * stride + columns, columns < SIZE, 0).to(tl.float32)
    tl.store(output + row * SIZE + columns, (wide * tl.sigmoid(wide)).to(value.dtype) * value, columns < SIZE)


def gate(both: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second."""
    gates, values = both.chunk(2, dim=1)
    output = both.new_empty(gates.shape)
    _gate[len(both), triton.cdiv(gates.shape[1], 1024)](gates, values, output, both.stride(0), gates.shape[1], 1024)
    return output


@triton.jit
def _rotate(qkv, cos, sin, query_norm, key_norm, epsilon,
            HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    own, real = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + columns, columns < HALF
    low, high = tl.load(own, real, 0), tl.load(own + HALF, real, 0)
    if query_norm is not None:
        a, b = low.to(tl.float32), high.to(tl.float32)
        factor = tl.rsqrt(tl.sum(a * a + b * b, 0) / (2 * HALF) + epsilon)
        queried, keyed = real & (head < HEADS), real & (head >= HEADS)
        low = (a * factor).to(low.dtype) * (
            tl.load(query_norm + columns, queried, 0) + tl.load(key_norm + columns, keyed, 0)
        )
        high = (b * factor).to(high.dtype) * (
            tl.load(query_norm + HALF + columns, queried, 0) + tl.load(key_norm + HALF + columns, keyed, 0)
        )
    angles = row * 2 * HALF + columns
    tl.store(own, low * tl.load(cos + angles, real, 0) - high * tl.load(sin + angles, real, 0), real)
    angles += HALF
    tl.store(own + HALF, high * tl.load(cos + angles, real, 0) + low * tl.load(sin + angles, real, 0), real)


def rotate(qkv: Tensor, heads: int, rotary: tuple[Tensor, Tensor], norms: list[Tensor | None], epsilon: float) -> None:
    """Norms, if it has those, and turns the queries and keys of [rows, all heads, head size] in place."""
    rows, kv_heads, half = len(qkv), (qkv.shape[1] - heads) // 2, qkv.shape[2] // 2
    _rotate[rows, heads + kv_heads](
        qkv, *rotary, *norms, epsilon, heads, kv_heads, half, triton.next_power_of_2(half), num_warps=1
    )


@triton.jit
def _store(keys, values, stored_keys, stored_values, slots, key_stride, value_stride,
           SIZE: tl.constexpr, WIDTH: tl.constexpr):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    slot = tl.load(slots + row)
    real = (columns < SIZE) & (slot >= 0)
    key, value = tl.load(keys + row * key_stride + columns, real), tl.load(values + row * value_stride + columns, real)
    tl.store(stored_keys + slot * SIZE + columns, key, real)
    tl.store(stored_values + slot * SIZE + columns, value, real)


def store(keys: Tensor, values: Tensor, stored_keys: Tensor, stored_values: Tensor, slots: Tensor) -> None:
    """A row whose slot is negative is padding."""
    keys, values = (it if it.stride()[1:] == (it.shape[2], 1) else it.contiguous() for it in (keys, values))
    size, strides = keys.shape[1] * keys.shape[2], (keys.stride(0), values.stride(0))
    _store[(len(keys),)](keys, values, stored_keys, stored_values, slots, *strides, size, triton.next_power_of_2(size))
