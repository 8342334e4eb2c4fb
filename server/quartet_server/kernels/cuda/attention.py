"""Attention that reads the pages where they lie, with the softmax taken block by block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Attention
from quartet_server.kernels.batch import Indices

BUSY_PROGRAMS = 256  # with fewer, each sequence's tokens are shared out, or most of a GPU would idle
LEAST_SHARE, MOST_SHARES = 128, 32


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries, keys, values, output, weights, starts, lengths, tables, query_stride, table_width, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr,
):  # fmt: skip
    """The query heads that share a KV head are rows of one block, so that it is read once."""
    group = HEADS // KV_HEADS
    first, sequence = tl.program_id(0) * ROWS, tl.program_id(2)
    kv_head, share = tl.program_id(1) // SHARES, tl.program_id(1) % SHARES
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    count = tl.load(starts + sequence + 1) - start
    if first >= count * group:
        return

    rows, columns = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    token, head = (start + rows // group).to(tl.int64), kv_head * group + rows % group
    real = (rows < count * group)[:, None] & (columns < SIZE)[None, :]
    query = tl.load(queries + (token * query_stride + head * SIZE)[:, None] + columns[None, :], real, 0)
    place = length - count + rows // group

    begin, end = length * 0, length
    if CAUSAL:
        end = tl.minimum(length, length - count + (first + ROWS - 1) // group + 1)
    if WINDOW > 0:
        begin = tl.maximum(0, length - count + first // group - WINDOW + 1)
    each = tl.cdiv(tl.cdiv(end - begin, SHARES), TOKENS) * TOKENS
    begin += share * each
    end = tl.minimum(end, begin + each)

    most, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for at in range(begin, end, TOKENS):
        tokens = at + tl.arange(0, TOKENS)
        pages = tl.load(tables + sequence * table_width + tokens // PAGE, tokens < end, 0).to(tl.int64)
        offsets = (((pages * PAGE + tokens % PAGE) * KV_HEADS + kv_head) * SIZE)[:, None] + columns[None, :]
        stored = (tokens < end)[:, None] & (columns < SIZE)[None, :]
        key = tl.load(keys + offsets, stored, 0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        seen = (tokens < end)[None, :] & (rows >= 0)[:, None]
        if CAUSAL:
            seen &= tokens[None, :] <= place[:, None]
        if WINDOW > 0:
            seen &= tokens[None, :] > place[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        highest = tl.maximum(most, tl.max(scores, 1))
        chances, fading = tl.exp(scores - highest[:, None]), tl.exp(most - highest)
        value = tl.load(values + offsets, stored, 0).to(query.dtype)
        mixed = mixed * fading[:, None] + tl.dot(chances.to(query.dtype), value, input_precision="ieee")
        most, total = highest, total * fading + tl.sum(chances, 1)

    total, result = tl.maximum(total, 1e-30), (token * HEADS + head) * SHARES + share
    tl.store(output + (result * SIZE)[:, None] + columns[None, :], mixed / total[:, None], real)
    if SHARES > 1:
        tl.store(weights + result, most + tl.log(total), rows < count * group)


@triton.jit
def _join(parts, weights, output, SIZE: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    shares, columns = head * SHARES + tl.arange(0, SHARES), tl.arange(0, WIDTH)
    logarithms = tl.load(weights + shares)
    chances = tl.exp(logarithms - tl.max(logarithms, 0))
    part = tl.load(parts + (shares * SIZE)[:, None] + columns[None, :], (columns < SIZE)[None, :], 0)
    tl.store(output + head * SIZE + columns, tl.sum(part * chances[:, None], 0) / tl.sum(chances, 0), columns < SIZE)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, indices: Indices, most_rows: int, attention: Attention
) -> Tensor:
    """`keys` and `values` are one layer's [pages, page size, heads, head size]. No sequence has over `most_rows`."""
    if queries.stride()[1:] != (queries.shape[2], 1):
        queries = queries.contiguous()
    (_, heads, size), (_, page, kv_heads, _), (sequences, table_width) = queries.shape, keys.shape, indices.tables.shape
    width, tall = max(16, triton.next_power_of_2(size)), most_rows * heads // kv_heads
    row_bytes = width * max(queries.itemsize, keys.itemsize)  # the blocks must fit the 99 KB that small GPUs share
    tokens = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    rows = 16 if tall <= 16 else tokens
    shares = 1
    if tall <= 16:
        wanted = min(BUSY_PROGRAMS // (sequences * kv_heads), table_width * page // LEAST_SHARE, MOST_SHARES)
        shares = triton.next_power_of_2(max(1, wanted))

    output = parts = weights = queries.new_empty(queries.shape)
    if shares > 1:
        parts, weights = (queries.new_empty(len(queries), heads, shares, n, dtype=torch.float32) for n in (size, 1))
    _attend[triton.cdiv(tall, rows), kv_heads * shares, sequences](
        *(queries, keys, values, parts, weights, indices.starts, indices.lengths, indices.tables),
        *(queries.stride(0), table_width, attention.scale, heads, kv_heads, size, page),
        *(attention.causal, attention.window or 0, attention.softcap or 0, rows, tokens, width, shares),
        num_stages=2,
    )
    if shares > 1:
        _join[(len(queries) * heads,)](parts, weights, output, size, width, shares)
    return output
