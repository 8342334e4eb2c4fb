"""Paged attention in Triton. It reads the pages where they lie, and takes the softmax block by block.

A row here is one query head of one token. The query heads that share a KV head are rows of the same block, so that the
KV head is read once for all of them. A program takes one such block of one sequence through that sequence's tokens.

A decoding step has too few blocks to fill a GPU. Each sequence's tokens are then split among several programs, as in
Flash-Decoding, and a second kernel joins their results. The prompts of a step are launched apart from its streams, so
that each gets the blocks that suit it.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Attention
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cuda.elementwise import with_dense_rows
from quartet_server.kernels.cuda.small_floats import from_stored

LEAST_BLOCK_SIDE = 16  # `tl.dot` takes nothing smaller
MOST_SPLITS = 64
_LOG2_E = tl.constexpr(math.log2(math.e))


BUSY_PROGRAMS = 256  # with fewer programs than this, most of a GPU would idle
LEAST_SPLIT_TOKENS = 128


class Tuning(NamedTuple):
    """How a launch is cut into programs. A block's tokens must lie in one page."""

    block_rows: int
    block_tokens: int
    warps: int
    stages: int


# These are for heads of up to 256 bytes. Wider ones get smaller blocks.
STREAM = Tuning(LEAST_BLOCK_SIDE, 64, 4, 2)
PROMPT = Tuning(128, 64, 8, 2)


@triton.jit
def _take_in(
    top, total, mixed, query, position, keys, values, table, page_stride, scale, begin, end, first_seen, length,
    KV_STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Takes the blocks from `begin` to `end` into the online softmax. Unless `MASKED`, each row sees all their tokens.

    A row's sums are relative to its top score so far, and are rescaled when that rises. Scores count in powers of two.
    """
    columns = tl.arange(0, query.shape[1])
    for first_token in range(begin, end, BLOCK_TOKENS):
        tokens = first_token + tl.arange(0, BLOCK_TOKENS)
        page = tl.load(table + first_token // PAGE_SIZE)
        first_offset = page.to(tl.int64) * page_stride + first_token % PAGE_SIZE * KV_STRIDE
        offsets = first_offset + ((tl.arange(0, BLOCK_TOKENS) * KV_STRIDE)[:, None] + columns[None, :])
        kv_mask = (columns < HEAD_SIZE)[None, :]
        if MASKED:  # the other slots may hold anything, NaN too
            kv_mask &= ((tokens >= first_seen) & (tokens < length))[:, None]
        key = from_stored(tl.load(keys + offsets, kv_mask, 0)).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        factor = scale * _LOG2_E
        if SOFTCAP > 0:
            scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1  # tanh
            factor = SOFTCAP * _LOG2_E
        if MASKED:
            visible = tokens[None, :] <= (tl.minimum(position, length - 1)[:, None] if CAUSAL else length - 1)
            if WINDOW > 0:
                visible &= tokens[None, :] > position[:, None] - WINDOW
            if CHUNK > 0:
                visible &= tokens[None, :] >= (position // CHUNK * CHUNK)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_top[:, None])
        rescale = tl.exp2(top - new_top)
        value = from_stored(tl.load(values + offsets, kv_mask, 0)).to(query.dtype)
        mixed = tl.dot(weights.to(query.dtype), value, mixed * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        top = new_top
    return top, total, mixed


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(first, position - WINDOW + 1)
    if CHUNK > 0:
        first = tl.maximum(first, position // CHUNK * CHUNK)
    return first


@triton.jit(do_not_specialize=["table_width", "first_sequence"])
def _attend(
    queries, keys, values, output, log_totals, starts, lengths, tables, sinks,
    query_stride, page_stride, table_width, first_sequence, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
    STREAMS: tl.constexpr,
):  # fmt: skip
    """Attends for one block of rows over one split of its tokens. The grid is [KV heads * splits, blocks, sequences].

    `output` is [batch rows, heads, splits, head size]. If there are several splits, `log_totals` gets the logarithm of
    each one's softmax denominator.
    """
    group = HEADS // KV_HEADS
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_ROWS  # the last rows have the most to do
    sequence = first_sequence + tl.program_id(2)
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(0) // KV_HEADS
    start = tl.load(starts + sequence)
    length = tl.load(lengths + sequence)
    query_count = tl.load(starts + sequence + 1) - start
    if first_row >= query_count * group:  # the grid is sized for the sequence with the most rows
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_COLUMNS)
    batch_row = (start + rows // group).to(tl.int64)
    head = kv_head * group + rows % group
    query_mask = (rows < query_count * group)[:, None] & (columns < HEAD_SIZE)[None, :]
    query = tl.load(queries + (batch_row * query_stride + head * HEAD_SIZE)[:, None] + columns[None, :], query_mask, 0)
    position = length - query_count + rows // group

    # Find the tokens that any row of the block sees, and then this program's split of them, in whole blocks.
    first_position = length - query_count + first_row // group
    last_position = length - query_count + (first_row + BLOCK_ROWS - 1) // group
    first_seen = _first_seen(first_position, WINDOW, CHUNK)
    begin = first_seen // BLOCK_TOKENS * BLOCK_TOKENS
    seen_end = tl.minimum(length, last_position + 1) if CAUSAL else length
    split_tokens = tl.cdiv(tl.cdiv(seen_end - begin, SPLITS), BLOCK_TOKENS) * BLOCK_TOKENS
    begin += split * split_tokens
    end = tl.minimum(seen_end, begin + split_tokens)

    top = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, or a row that has seen nothing would compute inf - inf
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # the first split begins as if it had seen one token, with the sink's score and no value
        top = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, top)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    # A prompt's rows need no mask between the last one's first token and the first one's last.
    plain_begin = tl.minimum(end, tl.cdiv(_first_seen(last_position, WINDOW, CHUNK), BLOCK_TOKENS) * BLOCK_TOKENS)
    plain_end = tl.maximum(plain_begin, (first_position + 1 if CAUSAL else end) // BLOCK_TOKENS * BLOCK_TOKENS)
    for stretch in tl.static_range(2 if STREAMS else 0 if WINDOW + CHUNK > 0 else 1, 3):
        stretch_begin = begin if STREAMS or stretch == 0 else plain_begin if stretch == 1 else plain_end
        stretch_end = plain_begin if stretch == 0 else plain_end if stretch == 1 else end
        top, total, mixed = _take_in(
            top, total, mixed, query, position, keys + kv_head * HEAD_SIZE, values + kv_head * HEAD_SIZE,
            tables + sequence * table_width, page_stride, scale, stretch_begin, stretch_end, first_seen, seen_end,
            KV_HEADS * HEAD_SIZE, HEAD_SIZE, PAGE_SIZE, BLOCK_TOKENS, CAUSAL, WINDOW, CHUNK, SOFTCAP,
            stretch != 1,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may have had no tokens
    output_row = (batch_row * HEADS + head) * SPLITS + split
    tl.store(output + (output_row * HEAD_SIZE)[:, None] + columns[None, :], mixed / total[:, None], query_mask)
    if SPLITS > 1:
        tl.store(log_totals + output_row, top + tl.log2(total), rows < query_count * group)


@triton.jit
def _join(partials, log_totals, output, HEAD_SIZE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, SPLITS: tl.constexpr):
    """Averages the splits' results for one query head of one token, weighing each by its softmax denominator."""
    row = tl.program_id(0).to(tl.int64)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    columns = tl.arange(0, BLOCK_COLUMNS)
    logarithms = tl.load(log_totals + splits)
    weights = tl.exp2(logarithms - tl.max(logarithms, 0))
    partial = tl.load(partials + (splits * HEAD_SIZE)[:, None] + columns[None, :], (columns < HEAD_SIZE)[None, :], 0)
    target = output + row * HEAD_SIZE + columns
    tl.store(target, tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0), columns < HEAD_SIZE)


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, attention: Attention) -> Tensor:
    """Has each of the queries, which are [batch rows, heads, head size], attend over its own sequence.

    `keys` and `values` are one layer's [pages, page size, KV heads, head size].
    """
    queries = with_dense_rows(queries)
    indices = batch.on(queries.device)
    _, heads, head_size = queries.shape
    _, page_size, kv_heads, _ = keys.shape
    sequences, table_width = indices.tables.shape
    group = heads // kv_heads
    block_columns = max(LEAST_BLOCK_SIDE, triton.next_power_of_2(head_size))
    block_tokens = _block_tokens(block_columns * max(queries.itemsize, keys.itemsize))
    output = queries.new_empty(queries.shape)

    def launch(
        first: int, count: int, rows: int, tuning: Tuning, into: Tensor, log_totals: Tensor, splits: int
    ) -> None:
        _attend[kv_heads * splits, triton.cdiv(rows, tuning.block_rows), count](
            queries, keys, values, into, log_totals, indices.starts, indices.lengths, indices.tables, attention.sinks,
            queries.stride(0), keys.stride(0), table_width, first, attention.scale,
            heads, kv_heads, head_size, page_size,
            attention.causal, attention.window or 0, attention.chunk or 0, attention.softcap or 0,
            tuning.block_rows, tuning.block_tokens, block_columns, splits, first < streams,
            num_stages=tuning.stages, num_warps=tuning.warps,
        )  # fmt: skip

    streams = batch.streams
    if streams:
        tuning = STREAM._replace(block_tokens=min(block_tokens, STREAM.block_tokens))
        wanted = min(BUSY_PROGRAMS // (streams * kv_heads), table_width * page_size // LEAST_SPLIT_TOKENS)
        splits = triton.next_power_of_2(max(1, min(wanted, MOST_SPLITS)))
        if splits > 1:
            partials = queries.new_empty(streams, heads, splits, head_size, dtype=torch.float32)
            log_totals = queries.new_empty(streams, heads, splits, 1, dtype=torch.float32)
            launch(0, streams, group, tuning, partials, log_totals, splits)
            _join[(streams * heads,)](partials, log_totals, output, head_size, block_columns, splits)
        else:
            launch(0, streams, group, tuning, output, output, 1)  # with one split, no totals are written
    if streams < sequences:  # one block for prompts of any length, so that none has to wait for a compiler
        is_tall = block_columns * queries.itemsize <= 256 and keys.itemsize <= 2
        tuning = PROMPT if is_tall else Tuning(block_tokens, block_tokens, 4, 2)
        launch(streams, sequences - streams, batch.most_rows * group, tuning, output, output, 1)
    return output


def _block_tokens(row_bytes: int) -> int:
    """How many tokens to take at a time, so that the blocks fit the 99 KB of shared memory that small GPUs have."""
    if row_bytes <= 256:
        return 64
    if row_bytes <= 512:
        return 32
    return LEAST_BLOCK_SIDE
