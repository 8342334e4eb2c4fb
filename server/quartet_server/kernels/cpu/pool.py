"""The paged KV cache in the layout of the native attention kernel, which `KvPool` in `src/api.h` gives."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvShape
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cpu.binding import Kernels, Pointer, Struct


def attention_struct(kernels: Kernels, attention: Attention, query_heads: int) -> Struct:
    if (attention.window or 0) < 0:
        raise ValueError(f"An attention window of {attention.window} tokens is negative.")
    return kernels.struct(
        "Attention",
        heads=query_heads,
        causal=attention.causal,
        window=attention.window or 0,
        scale=attention.scale,
        softcap=attention.softcap or 0,
    )


def _check_rows_are_tokens(batch: Batch) -> None:
    """Only in cross-attention may a sequence have more rows than tokens."""
    if any(span.rows > span.length for span in batch.spans):
        raise ValueError("A sequence has more rows than tokens.")


def _lazy_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written, and go straight back to the system when they are freed."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # or the first token would take 2 MB in every layer
    return torch.frombuffer(memory, dtype=dtype)


class PanelPool:
    """A `KvPool` whose pages are panels, so a page holds as many tokens as a panel has columns."""

    def __init__(self, kernels: Kernels, shape: KvShape, pages: int, dtype: torch.dtype) -> None:
        if min(shape.layers, shape.heads, shape.head_size, pages) < 1:
            raise ValueError(f"A pool of {pages} pages of {shape} is empty.")
        self._kernels = kernels
        self.shape = shape
        self.pages = pages
        self.dtype = dtype
        self.page_size = kernels.panel_width
        vectors = shape.layers * pages * shape.heads * self.page_size
        padded_head_size = math.ceil(shape.head_size / kernels.panel_width) * kernels.panel_width
        self._keys = _lazy_zeros(vectors * shape.head_size, dtype)
        self._values = _lazy_zeros(vectors * padded_head_size, dtype)
        self.struct = kernels.struct(
            "KvPool",
            keys=kernels.unchecked_pointer(self._keys),
            values=kernels.unchecked_pointer(self._values),
            layers=shape.layers,
            pages=pages,
            heads=shape.heads,
            head_size=shape.head_size,
            dtype=kernels.dtypes[dtype],
        )

    def batch_struct(self, batch: Batch, *, with_slots: bool) -> Struct:
        """The batch for C++, valid while `batch` lives. Only a kernel that writes to the pool needs the slots."""
        self._check(batch, rows_are_tokens=with_slots)
        kernels = self._kernels
        sequences, table_width = batch.tables.shape
        return kernels.struct(
            "Batch",
            starts=kernels.array_pointer(batch.starts),
            lengths=kernels.array_pointer(batch.lengths),
            tables=kernels.array_pointer(batch.tables),
            slots=kernels.array_pointer(batch.slots) if with_slots else kernels.null,
            sequences=sequences,
            table_width=table_width,
        )

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        kernels = self._kernels
        self._check_layer(layer)
        slots = self._slots(batch)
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

    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        keys = torch.empty(self._exported_shape(batch), dtype=self.dtype)
        values = torch.empty_like(keys)
        self._copy(batch, keys, values, into_pool=False)
        return keys, values

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        self._copy(batch, keys.to(self.dtype).contiguous(), values.to(self.dtype).contiguous(), into_pool=True)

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

    def _slots(self, batch: Batch) -> Pointer:
        self._check(batch, rows_are_tokens=True)
        return self._kernels.array_pointer(batch.slots)

    def _exported_shape(self, batch: Batch) -> tuple[int, ...]:
        return self.shape.layers, len(batch.slots), self.shape.heads, self.shape.head_size

    def _copy(self, batch: Batch, keys: Tensor, values: Tensor, *, into_pool: bool) -> None:
        kernels = self._kernels
        shape = self._exported_shape(batch)
        kernels.api.qt_kv_copy(
            self.struct,
            self._slots(batch),
            len(batch.slots),
            kernels.pointer(keys, shape, self.dtype),
            kernels.pointer(values, shape, self.dtype),
            into_pool,
        )
