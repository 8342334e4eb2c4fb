"""Memory for weights, in huge pages where the system has them. Those are quicker to fault in and to stream through."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

CHUNK_BYTES = 256 << 20
ALIGNMENT = 64


class Arena:
    """A chunk takes memory only as far as it is written, and goes back to the system with its last tensor."""

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._chunk is None or self._used + size > len(self._chunk):
            self._chunk, self._used = mmap.mmap(-1, max(size, CHUNK_BYTES), flags=mmap.MAP_PRIVATE), 0
            with contextlib.suppress(OSError):
                self._chunk.madvise(mmap.MADV_HUGEPAGE)
        offset, self._used = self._used, self._used + size + -size % ALIGNMENT
        return torch.frombuffer(self._chunk, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
