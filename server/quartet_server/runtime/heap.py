"""Making glibc give freed memory back. Other C libraries have no such calls, and are left as they are."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

RANK_MMAP_BYTES, RANK_TRIM_BYTES = 2 << 20, 16 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def keep_small() -> None:
    """By default each thread grows a heap of its own, and one large upload teaches glibc to keep the next ones.

    Enough is kept for a hand-off's chunks, each of which would otherwise be faulted in anew.
    """
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, 1)
    _set_thresholds(4 << 20, 12 << 20)


@contextmanager
def reusing() -> Iterator[None]:
    """In a rank, for work that frees and takes the same few blocks over and over. They are then not mapped anew."""
    _set_thresholds(16 << 20, 64 << 20)
    try:
        yield
    finally:
        _set_thresholds(RANK_MMAP_BYTES, RANK_TRIM_BYTES)


def _set_thresholds(mapped: int, trimmed: int) -> None:
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, mapped)
        _libc.mallopt(_M_TRIM_THRESHOLD, trimmed)


def trim() -> None:
    if _is_glibc:
        _libc.malloc_trim(0)
