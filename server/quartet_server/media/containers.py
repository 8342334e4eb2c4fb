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


def open_container(data: bytes, formats: str, max_pixels: int = 1) -> InputContainer:
    """Opens a file that is in one of `formats`, which are FFmpeg's names with commas between them.

    Of a picture or a video with more than `max_pixels` in a frame, not even the size may be known.
    """
    import av

    _limit_blocks()
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    # On opening a file, FFmpeg would decode a little of every stream, such as a cover picture of any size.
    stream_options = {"max_pixels": str(max_pixels), **({"skip_frame": "nokey"} if max_pixels > 1 else {})}
    return av.open(io.BytesIO(data), "r", options=stream_options, container_options=options, metadata_errors="ignore")


@functools.cache
def _limit_blocks() -> None:
    """PyAV has no name for this function, but its own module leads to the library that does."""
    import av._core

    ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(MAX_BLOCK_BYTES))
