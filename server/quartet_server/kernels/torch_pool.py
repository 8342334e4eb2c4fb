"""The paged KV cache and its attention, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Attention, KvShape
from quartet_server.kernels.batch import Batch, FixedBatch, Indices, Slots
from quartet_server.kernels.fp8 import saturated
from quartet_server.kernels.transfer import upload

MOST_GATHERED_BYTES = 64 << 20
"""In a graph, attention copies out the keys of as many sequences at a time as fit in this."""


class TorchPool:
    """A `KvPool` in `memory`, which is [pages, bytes]. A page holds each layer's keys, and then its values.

    A latent pool holds only keys. It takes and gives values that are zero numbers wide.
    """

    def __init__(self, shape: KvShape, page_size: int, dtype: torch.dtype, memory: Tensor) -> None:
        self.shape = shape
        self.pages = len(memory)
        self.page_size = page_size
        self.dtype = dtype
        self._device = memory.device
        by_page = memory.view(dtype).unflatten(1, (shape.layers, -1, page_size, shape.heads, shape.head_size))
        self._by_slot = by_page.permute(1, 2, 0, 3, 4, 5)
        """[layers, keys and values, pages, page size, heads, head size]"""
        self._keys = by_page[:, :, 0].transpose(0, 1)
        """[layers, pages, page size, heads, head size]"""
        self._values = self._keys[..., :0] if shape.latent else by_page[:, :, 1].transpose(0, 1)

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        pages, offsets = self._places(batch.on(self._device).slots)
        self._keys[layer, pages, offsets] = saturated(keys, self.dtype)
        self._values[layer, pages, offsets] = saturated(values, self.dtype)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        if isinstance(batch, FixedBatch):
            return self._attend_in_graph(layer, batch.indices, queries, attention)
        tables = batch.on(self._device).tables
        output = torch.empty_like(queries)
        for span, start, table in zip(batch.spans, batch.starts.tolist(), tables, strict=False):
            # What lies before the first visible token may be another request's leftovers, and is not read.
            first = attention.first_visible(max(0, span.length - span.rows))
            first_page, offset = divmod(first, self.page_size)
            pages = table[first_page : len(span.pages)]
            visible = slice(offset, offset + span.length - first)
            keys = self._keys[layer, pages].flatten(0, 1)[visible].to(queries.dtype)
            values = keys if self.shape.latent else self._values[layer, pages].flatten(0, 1)[visible].to(queries.dtype)
            rows = slice(start, start + span.rows)
            by_head = (tensor.transpose(0, 1)[None] for tensor in (queries[rows], keys, values))
            mask = _mask(attention, first, span.length, span.rows, self._device)
            if attention.selected is not None:
                mask = _selection_mask(attention.selected[rows], span.length)
            output[rows] = _attend(*by_head, mask=mask, attention=attention)[0].transpose(0, 1)
        return output

    def _attend_in_graph(self, layer: int, indices: Indices, queries: Tensor, attention: Attention) -> Tensor:
        """Has one row of each sequence attend over its whole page table, so that the host need know no length."""
        if attention.selected is not None:
            raise NotImplementedError("Only the host knows which tokens a sparse layer selects.")
        tokens = torch.arange(indices.tables.shape[1] * self.page_size, device=self._device)
        sequence_bytes = len(tokens) * self.shape.heads * self.shape.head_size * queries.itemsize
        at_once = max(1, MOST_GATHERED_BYTES // sequence_bytes)
        outputs = []
        for rows, tables, lengths in zip(
            *(t.split(at_once) for t in (queries, indices.tables, indices.lengths)), strict=True
        ):
            visible = _visible(attention, tokens, lengths[:, None] - 1) & (tokens < lengths[:, None])
            gathered = self._by_slot[layer][:, tables].flatten(2, 3).to(queries.dtype)
            by_head = gathered.where(visible[..., None, None], 0).transpose(2, 3)  # the rest may hold NaN
            mask = visible[:, None, None]
            outputs.append(_attend(rows[:, :, None], by_head[0], by_head[-1], mask=mask, attention=attention)[:, :, 0])
        return torch.cat(outputs)

    def read_keys(self, layer: int, table: Sequence[int], start: int, end: int) -> Tensor:
        """Returns the keys of some of one sequence's tokens, as [tokens, heads, head size]."""
        first_page, offset = divmod(start, self.page_size)
        pages = list(table[first_page : (end - 1) // self.page_size + 1])
        keys: Tensor = self._keys[layer, pages].flatten(0, 1)
        return keys[offset : offset + end - start]

    def read_block(self, layers: slice, heads: slice, slots: Slots, into: Tensor) -> None:
        pages, offsets = self._places(upload(torch.from_numpy(slots), self._device))
        into.copy_(self._by_slot[layers, :, pages, offsets, heads])

    def write_block(self, layers: slice, heads: slice, slots: Slots, block: Tensor) -> None:
        pages, offsets = self._places(upload(torch.from_numpy(slots), self._device))
        self._by_slot[layers, :, pages, offsets, heads] = saturated(upload(block, self._device), self.dtype)

    def _places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each slot's page, and its place in that page."""
        return slots // self.page_size, slots % self.page_size


def _mask(attention: Attention, first: int, length: int, rows: int, device: torch.device) -> Tensor | None:
    """Says which of the tokens from `first` up to `length` each of the last `rows` sees. None means all of them."""
    if rows == 1 or not (attention.causal or attention.window or attention.chunk):
        return None
    tokens = torch.arange(first, length, device=device)
    return _visible(attention, tokens, tokens[-rows:, None])


def _visible(attention: Attention, tokens: Tensor, positions: Tensor) -> Tensor:
    visible = (tokens <= positions) | (not attention.causal)
    if attention.window:
        visible &= tokens > positions - attention.window
    if attention.chunk:
        visible &= tokens >= positions - positions % attention.chunk
    return visible


def _selection_mask(selected: Tensor, length: int) -> Tensor:
    """Turns the tokens that each row sees into a mask. The entries that stand for none go to a spare column."""
    mask = selected.new_zeros(len(selected), length + 1, dtype=torch.bool)
    return mask.scatter_(1, selected.long().where(selected >= 0, length), True)[:, :length]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, *, mask: Tensor | None, attention: Attention) -> Tensor:
    """Attends within each sequence of [sequences, heads, tokens, head size]."""
    if attention.softcap is None and attention.sinks is None:
        if mask is None or queries.shape[2] == 1:  # the heads that share a KV head become rows, so that it is read once
            stacked = queries.reshape(*keys.shape[:2], -1, queries.shape[3])
            output = functional.scaled_dot_product_attention(stacked, keys, values, mask, scale=attention.scale)
            return output.reshape(queries.shape)
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=attention.scale, enable_gqa=True
        )
    # torch's fused attention has neither a softcap nor sinks.
    group = queries.shape[1] // keys.shape[1]  # the query heads that share a KV head
    scores = queries @ keys.repeat_interleave(group, 1).mT * attention.scale
    if attention.softcap:
        scores = torch.tanh(scores / attention.softcap) * attention.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]]
    return weights.to(values.dtype) @ values.repeat_interleave(group, 1)
