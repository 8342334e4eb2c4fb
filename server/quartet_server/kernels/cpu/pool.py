"""The paged KV cache in the layout of the native attention kernel, which `KvPool` in `src/api.h` gives."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvShape
from quartet_server.kernels.batch import Batch, Slots
from quartet_server.kernels.cpu.binding import Kernels, Struct
from quartet_server.kernels.fp8 import saturated


def attention_struct(kernels: Kernels, attention: Attention, query_heads: int) -> Struct:
    """The struct points into `attention.sinks`, and so is valid only while that lives."""
    if min(attention.window or 0, attention.chunk or 0) < 0:
        raise ValueError(f"An attention window of {attention.window} or {attention.chunk} tokens is negative.")
    return kernels.struct(
        "Attention",
        heads=query_heads,
        causal=attention.causal,
        window=attention.window or 0,
        chunk=attention.chunk or 0,
        scale=attention.scale,
        softcap=attention.softcap or 0,
        sinks=kernels.null if attention.sinks is None else kernels.pointer(attention.sinks, (query_heads,)),
    )


def _check_rows_are_tokens(batch: Batch) -> None:
    """Only in cross-attention may a sequence have more rows than tokens."""
    if any(span.rows > span.length for span in batch.spans):
        raise ValueError("A sequence has more rows than tokens.")


def lazy_pages(pages: int, page_bytes: int) -> Tensor:
    """Zeros that take no memory until they are written, and go straight back to the system when they are freed."""
    if min(pages, page_bytes) < 1:
        raise ValueError(f"A pool of {pages} pages of {page_bytes} bytes is empty.")
    memory = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # so that what is in use is what the touched pages take
    return torch.frombuffer(memory, dtype=torch.uint8).view(pages, page_bytes)


def panel_page_bytes(kernels: Kernels, shape: KvShape, dtype: torch.dtype) -> int:
    """The size of a page of a `PanelPool`, whose values are padded to whole panels."""
    width = kernels.panel_width
    padded_head_size = math.ceil(shape.head_size / width) * width
    return shape.layers * shape.heads * (shape.head_size + padded_head_size) * width * dtype.itemsize


class PanelPool:
    """A `KvPool` whose pages are panels, so a page holds as many tokens as a panel has columns."""

    def __init__(self, kernels: Kernels, shape: KvShape, dtype: torch.dtype, memory: Tensor) -> None:
        if min(shape.layers, shape.heads, shape.head_size) < 1:
            raise ValueError(f"A pool of {shape} is empty.")
        if memory.shape[1] != panel_page_bytes(kernels, shape, dtype):
            raise ValueError(f"Pages of {memory.shape[1]} bytes do not suit {shape}.")
        self._kernels = kernels
        self.shape = shape
        self.pages = len(memory)
        self.dtype = dtype
        self.page_size = kernels.panel_width
        self._memory = memory.view(dtype)
        self._last_batch: tuple[Batch, Struct] | None = None
        """Every layer of a step asks for the same batch's struct."""
        self.struct = kernels.struct(
            "KvPool",
            memory=kernels.unchecked_pointer(self._memory),
            page_stride=self._memory.stride(0),
            layers=shape.layers,
            heads=shape.heads,
            head_size=shape.head_size,
            dtype=kernels.dtypes[dtype],
        )

    def batch_struct(self, batch: Batch, *, with_slots: bool) -> Struct:
        """The batch for C++, valid while `batch` lives. Only a kernel that writes to the pool needs the slots."""
        if self._last_batch and self._last_batch[0] is batch:
            return self._last_batch[1]
        self._check(batch, rows_are_tokens=with_slots)
        kernels = self._kernels
        sequences, table_width = batch.tables.shape
        struct = kernels.struct(
            "Batch",
            starts=kernels.array_pointer(batch.starts),
            lengths=kernels.array_pointer(batch.lengths),
            tables=kernels.array_pointer(batch.tables),
            slots=kernels.array_pointer(batch.slots) if with_slots else kernels.null,
            sequences=sequences,
            table_width=table_width,
        )
        if with_slots:
            self._last_batch = (batch, struct)
        return struct

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        kernels = self._kernels
        self._check_layer(layer)
        slots = self.batch_struct(batch, with_slots=True).slots
        rows = len(batch.slots)
        shape = (rows, self.shape.heads, self.shape.head_size)
        keys = keys.contiguous()
        values = values.contiguous()
        kernels.api.qt_kv_write(
            self.struct, layer, slots, rows, kernels.pointer(keys, shape), kernels.pointer(values, shape)
        )

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        kernels = self._kernels
        queries = queries.contiguous()
        heads = queries.shape[1]
        self._check_layer(layer)
        if heads % self.shape.heads:
            raise ValueError(f"{heads} query heads cannot share {self.shape.heads} KV heads.")
        if attention.causal:
            _check_rows_are_tokens(batch)
        output = torch.empty_like(queries)
        kernels.api.qt_attend(
            self.struct,
            layer,
            self.batch_struct(batch, with_slots=False),
            attention_struct(kernels, attention, heads),
            kernels.pointer(queries, (int(batch.starts[-1]), heads, self.shape.head_size)),
            kernels.unchecked_pointer(output),
        )
        return output

    def read_block(self, layers: slice, heads: slice, slots: Slots, into: Tensor) -> None:
        self._copy(layers, heads, slots, into, into_pool=False)

    def write_block(self, layers: slice, heads: slice, slots: Slots, block: Tensor) -> None:
        self._copy(layers, heads, slots, saturated(block, self.dtype).contiguous(), into_pool=True)

    def _check(self, batch: Batch, *, rows_are_tokens: bool) -> None:
        """Refuses a batch that would lead a kernel outside the pool's memory."""
        highest_page = batch.tables.view(np.uint32).max()  # a negative page is then higher than any other
        if batch.page_size != self.page_size or highest_page >= self.pages:
            raise ValueError("The batch names pages that are not this pool's.")
        if not all(0 < span.length <= len(span.pages) * self.page_size for span in batch.spans):
            raise ValueError("A sequence is empty, or longer than its pages.")
        if rows_are_tokens:
            _check_rows_are_tokens(batch)

    def _check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.shape.layers:
            raise ValueError(f"The pool has {self.shape.layers} layers, and no layer {layer}.")

    def _copy(self, layers: slice, heads: slice, slots: Slots, block: Tensor, *, into_pool: bool) -> None:
        if slots.view(np.uint64).max() >= self.pages * self.page_size:
            raise ValueError("The slots are not this pool's.")
        kernels = self._kernels
        own_layers = range(self.shape.layers)[layers]
        own_heads = range(self.shape.heads)[heads]
        part = kernels.struct(
            "KvPart",
            first_layer=own_layers.start,
            layers=len(own_layers),
            first_head=own_heads.start,
            heads=len(own_heads),
        )
        shape = (len(own_layers), 2, len(slots), len(own_heads), self.shape.head_size)
        pointer = kernels.pointer(block, shape, self.dtype)
        kernels.api.qt_kv_copy(self.struct, part, kernels.array_pointer(slots), len(slots), pointer, into_pool)
