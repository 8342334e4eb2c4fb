"""Opens a client's file with FFmpeg. PyAV is imported late, so that a machine without it can serve text and photos."""

from __future__ import annotations

import ctypes
import functools
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_BLOCK_BYTES = 48 << 20
"""The most that FFmpeg may allocate at once. It indexes as many frames as an MP4 claims, at 24 bytes each."""

# On opening a file, FFmpeg decodes a little of every stream, such as a cover picture of any size.
_STREAM_OPTIONS = {"max_pixels": "1"}


def open_container(data: bytes, formats: str) -> InputContainer:
    """Opens a file that is in one of `formats`, which are FFmpeg's names with commas between them."""
    import av

    _limit_blocks()
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(data), "r", options=_STREAM_OPTIONS, container_options=options, metadata_errors="ignore")


@functools.cache
def _limit_blocks() -> None:
    """PyAV has no name for this function, but its own module leads to the library that does."""
    import av._core

    ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(MAX_BLOCK_BYTES))
