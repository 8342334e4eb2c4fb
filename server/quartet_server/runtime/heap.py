"""Making glibc give freed memory back. Other C libraries have no such calls, and are left as they are."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

RANK_MMAP_BYTES = 2 << 20
"""In a rank, a block of this size or more is mapped by itself, and so goes back to the system when it is freed."""
RANK_TRIM_BYTES = 16 << 20
"""In a rank, the free end of the heap goes back to the system once it is this large."""

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def keep_small() -> None:
    """Keeps the heap of a gateway, or of a worker's HTTP process, from growing.

    By default each thread grows a heap of its own, and one large upload teaches glibc to keep the next ones.
    Enough is kept for a hand-off's chunks, each of which would otherwise be faulted in anew.
    """
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, 1)
    _set_thresholds(mmap_bytes=4 << 20, trim_bytes=12 << 20)


@contextmanager
def reusing() -> Iterator[None]:
    """Lets a rank keep larger blocks for a while, for work that frees and takes the same few over and over."""
    _set_thresholds(mmap_bytes=16 << 20, trim_bytes=64 << 20)
    try:
        yield
    finally:
        _set_thresholds(RANK_MMAP_BYTES, RANK_TRIM_BYTES)


def _set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
        _libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)


def trim() -> None:
    """Gives the heap's free pages back to the system now."""
    if _is_glibc:
        _libc.malloc_trim(0)
