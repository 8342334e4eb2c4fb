"""Paged attention in Triton. It reads the pages where they lie, and takes the softmax block by block.

A row here is one query head of one token. The query heads that share a KV head are rows of the same block, so that the
KV head is read once for all of them. A program takes one such block of one sequence through that sequence's tokens.

A decoding step has too few blocks to fill a GPU. Each sequence's tokens are then split among several programs, as in
Flash-Decoding, and a second kernel joins their results. The prompts of a step are launched apart from its streams, so
that each gets the blocks that suit it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quartet_server.kernels.backend import Attention
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cuda.elementwise import with_dense_rows
from quartet_server.kernels.cuda.small_floats import from_stored

BUSY_PROGRAMS = 256  # with fewer programs than this, most of a GPU would idle
LEAST_SPLIT_TOKENS = 128
MOST_SPLITS = 32
LEAST_BLOCK_SIDE = 16  # `tl.dot` takes nothing smaller
TALL_BLOCK_ROWS = 128


@triton.jit(do_not_specialize=["table_width", "first_sequence"])
def _attend(
    queries, keys, values, output, log_totals, starts, lengths, tables, sinks,
    query_stride, page_stride, table_width, first_sequence, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Attends for one block of rows over one split of its tokens. The grid is [blocks, KV heads * splits, sequences].

    `output` is [batch rows, heads, splits, head size]. If there are several splits, `log_totals` gets the logarithm of
    each one's softmax denominator.
    """
    group = HEADS // KV_HEADS
    first_row = tl.program_id(0) * BLOCK_ROWS
    sequence = first_sequence + tl.program_id(2)
    kv_head = tl.program_id(1) // SPLITS
    split = tl.program_id(1) % SPLITS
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

    # Find the tokens that any row of the block sees, and then this program's split of them.
    begin = length * 0  # a zero of the same type as `length`
    end = length
    if CAUSAL:
        end = tl.minimum(length, length - query_count + (first_row + BLOCK_ROWS - 1) // group + 1)
    if WINDOW > 0:
        begin = tl.maximum(0, length - query_count + first_row // group - WINDOW + 1)
    if CHUNK > 0:
        begin = tl.maximum(begin, (length - query_count + first_row // group) // CHUNK * CHUNK)
    split_tokens = tl.cdiv(tl.cdiv(end - begin, SPLITS), BLOCK_TOKENS) * BLOCK_TOKENS
    begin += split * split_tokens
    end = tl.minimum(end, begin + split_tokens)

    # This is the online softmax. A row's sums are relative to its top score so far, and are rescaled when that rises.
    top = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, or a row that has seen nothing would compute inf - inf
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # the first split begins as if it had seen one token, with the sink's score and no value
        top = tl.where(split == 0, tl.load(sinks + head), top)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first_token in range(begin, end, BLOCK_TOKENS):
        tokens = first_token + tl.arange(0, BLOCK_TOKENS)
        pages = tl.load(tables + sequence * table_width + tokens // PAGE_SIZE, tokens < end, 0).to(tl.int64)
        in_page = (tokens % PAGE_SIZE * KV_HEADS + kv_head) * HEAD_SIZE
        offsets = (pages * page_stride + in_page)[:, None] + columns[None, :]
        kv_mask = (tokens < end)[:, None] & (columns < HEAD_SIZE)[None, :]
        key = from_stored(tl.load(keys + offsets, kv_mask, 0)).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # SOFTCAP * tanh(scores / SOFTCAP)
        visible = (tokens < end)[None, :] & (rows >= 0)[:, None]  # the second term only gives it the scores' shape
        if CAUSAL:
            visible &= tokens[None, :] <= position[:, None]
        if WINDOW > 0:
            visible &= tokens[None, :] > position[:, None] - WINDOW
        if CHUNK > 0:
            visible &= tokens[None, :] >= (position // CHUNK * CHUNK)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        rescale = tl.exp(top - new_top)
        value = from_stored(tl.load(values + offsets, kv_mask, 0)).to(query.dtype)
        mixed = mixed * rescale[:, None] + tl.dot(weights.to(query.dtype), value, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1e-30)  # a split may have had no tokens
    output_row = (batch_row * HEADS + head) * SPLITS + split
    tl.store(output + (output_row * HEAD_SIZE)[:, None] + columns[None, :], mixed / total[:, None], query_mask)
    if SPLITS > 1:
        tl.store(log_totals + output_row, top + tl.log(total), rows < query_count * group)


@triton.jit
def _join(partials, log_totals, output, HEAD_SIZE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, SPLITS: tl.constexpr):
    """Averages the splits' results for one query head of one token, weighing each by its softmax denominator."""
    row = tl.program_id(0).to(tl.int64)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    columns = tl.arange(0, BLOCK_COLUMNS)
    logarithms = tl.load(log_totals + splits)
    weights = tl.exp(logarithms - tl.max(logarithms, 0))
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
        first: int, count: int, rows: int, block_rows: int, into: Tensor, log_totals: Tensor, splits: int
    ) -> None:
        _attend[triton.cdiv(rows, block_rows), kv_heads * splits, count](
            queries, keys, values, into, log_totals, indices.starts, indices.lengths, indices.tables, attention.sinks,
            queries.stride(0), keys.stride(0), table_width, first, attention.scale,
            heads, kv_heads, head_size, page_size,
            attention.causal, attention.window or 0, attention.chunk or 0, attention.softcap or 0,
            block_rows, block_tokens, block_columns, splits,
            num_stages=2, num_warps=8 if block_rows == TALL_BLOCK_ROWS else 4,
        )  # fmt: skip

    streams = batch.streams
    if streams:
        wanted = min(BUSY_PROGRAMS // (streams * kv_heads), table_width * page_size // LEAST_SPLIT_TOKENS)
        splits = triton.next_power_of_2(max(1, min(wanted, MOST_SPLITS)))
        if splits > 1:
            partials = queries.new_empty(streams, heads, splits, head_size, dtype=torch.float32)
            log_totals = queries.new_empty(streams, heads, splits, 1, dtype=torch.float32)
            launch(0, streams, group, LEAST_BLOCK_SIDE, partials, log_totals, splits)
            _join[(streams * heads,)](partials, log_totals, output, head_size, block_columns, splits)
        else:
            launch(0, streams, group, LEAST_BLOCK_SIDE, output, output, 1)  # with one split, no totals are written
    if streams < sequences:  # one block for prompts of any length, so that none has to wait for a compiler
        block_rows = TALL_BLOCK_ROWS if block_columns * queries.itemsize <= 256 and keys.itemsize <= 2 else block_tokens
        launch(streams, sequences - streams, batch.most_rows * group, block_rows, output, output, 1)
    return output


def _block_tokens(row_bytes: int) -> int:
    """How many tokens to take at a time, so that the blocks fit the 99 KB of shared memory that small GPUs have."""
    if row_bytes <= 256:
        return 64
    if row_bytes <= 512:
        return 32
    return LEAST_BLOCK_SIDE
