"""Memory for weights, in huge pages where the system has them. Those are quicker to fault in and to stream through."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

CHUNK_BYTES = 256 << 20
CACHE_LINE_BYTES = 64


class Arena:
    """Cuts tensors from large mapped chunks, each at the start of a cache line.

    A chunk takes memory only as far as it is written, and goes back to the system with its last tensor.
    """

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._used_bytes = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        nbytes = count * dtype.itemsize
        if self._chunk is None or self._used_bytes + nbytes > len(self._chunk):
            self._chunk = mmap.mmap(-1, max(nbytes, CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            self._used_bytes = 0
            with contextlib.suppress(OSError):
                self._chunk.madvise(mmap.MADV_HUGEPAGE)
        offset = self._used_bytes
        padding = -nbytes % CACHE_LINE_BYTES
        self._used_bytes += nbytes + padding
        return torch.frombuffer(self._chunk, dtype=dtype, count=count, offset=offset).view(shape)
