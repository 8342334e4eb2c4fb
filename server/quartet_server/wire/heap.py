"""Making glibc give freed memory back. Other C libraries have no such calls, and are left as they are."""

import ctypes

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def keep_small() -> None:
    """By default each thread grows a heap of its own, and one large upload teaches glibc to keep the next ones."""
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def trim() -> None:
    if _is_glibc:
        _libc.malloc_trim(0)
