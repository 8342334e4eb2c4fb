"""Keys and values in the layout of the native attention kernel."""

import contextlib
import ctypes
import math
import mmap

import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvShape
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.library import address


def attention_struct(attention: Attention, heads: int) -> library.Attention:
    return library.Attention(heads, attention.causal, attention.window or 0, attention.scale, attention.softcap or 0)


def _untouched(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written, and go straight back to the system."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # or the first token would take 2 MB in every layer
    return torch.frombuffer(memory, dtype=dtype)


class PanelPool:
    def __init__(self, kernels: ctypes.CDLL, shape: KvShape, pages: int, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self.shape, self.pages, self.dtype = shape, pages, dtype
        self.page_size: int = kernels.qt_panel_width()
        vectors = shape.layers * pages * shape.heads * self.page_size
        self._keys = _untouched(vectors * shape.head_size, dtype)
        self._values = _untouched(vectors * math.ceil(shape.head_size / self.page_size) * self.page_size, dtype)
        self.struct = library.Pool(
            self._keys.data_ptr(),
            self._values.data_ptr(),
            shape.layers,
            pages,
            shape.heads,
            shape.head_size,
            library.DTYPES[dtype],
        )

    def describe(self, batch: Batch, *, slots: bool) -> library.Batch:
        """The batch for C++, valid while `batch` lives."""
        tables = batch.tables
        if batch.page_size != self.page_size or tables.max() >= self.pages:
            raise ValueError("The batch names pages that are not this pool's.")
        if any(span.length > len(span.pages) * self.page_size for span in batch.spans):
            raise ValueError("A sequence is longer than its pages.")
        arrays = (batch.starts, batch.lengths, tables)
        return library.Batch(
            *(a.ctypes.data for a in arrays), batch.slots.ctypes.data if slots else None, *tables.shape
        )

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        size = (len(batch.slots), self.shape.heads, self.shape.head_size)
        keys, values, slots = keys.contiguous(), values.contiguous(), self.describe(batch, slots=True).slots
        self._kernels.qt_kv_write(self.struct, layer, slots, size[0], address(keys, *size), address(values, *size))

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        queries = queries.contiguous()
        heads = queries.shape[1]
        output = torch.empty_like(queries)
        self._kernels.qt_attend(
            self.struct,
            layer,
            self.describe(batch, slots=False),
            attention_struct(attention, heads),
            address(queries, int(batch.starts[-1]), heads, self.shape.head_size),
            output.data_ptr(),
        )
        return output

    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        keys, values = (torch.empty(self._size(batch), dtype=self.dtype) for _ in range(2))
        self._copy(batch, keys, values, into_pool=False)
        return keys, values

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        self._copy(batch, keys.to(self.dtype).contiguous(), values.to(self.dtype).contiguous(), into_pool=True)

    def _size(self, batch: Batch) -> tuple[int, ...]:
        return self.shape.layers, len(batch.slots), self.shape.heads, self.shape.head_size

    def _copy(self, batch: Batch, keys: Tensor, values: Tensor, *, into_pool: bool) -> None:
        addresses = (address(tensor, *self._size(batch), dtype=self.dtype) for tensor in (keys, values))
        slots = self.describe(batch, slots=True).slots
        self._kernels.qt_kv_copy(self.struct, slots, len(batch.slots), *addresses, into_pool)
