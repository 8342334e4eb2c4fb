"""The size of the frames in a HEIF or an AVIF file, which may be far larger than the image that the file shows."""

import re

from quartet_server.media.containers import open_container
from quartet_server.media.preparation import KeepGoing

_PADDING = 64  # frames are coded in whole blocks, and libheif lets each side pass its stated length by this much
_SIZE_BOX = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{4})(.{4})", re.DOTALL)


def stated_frame_pixels(data: bytes, shown: tuple[int, int]) -> int:
    """Returns the pixels of the largest frame that the file's boxes state, before any crop."""
    stated = ((int.from_bytes(box[1]), int.from_bytes(box[2])) for box in _SIZE_BOX.finditer(data))
    return max(_padded_pixels(*shown), max((_padded_pixels(*size) for size in stated), default=0))


def av1_frame_pixels(data: bytes, keep_going: KeepGoing) -> int:
    """Returns the pixels of an AVIF's largest frame, by the headers of its streams. Nothing is decoded.

    libheif refuses a frame that is larger than stated, but libavif decodes it, and scales it to the stated size.
    """
    import av  # imported late, so that a machine without it can still read the other formats

    pixels = 0
    with open_container(data, "mov") as container:
        unread = {stream.index for stream in container.streams.video}
        for packet in container.demux():
            keep_going()
            if packet.size and packet.stream_index in unread:
                unread.remove(packet.stream_index)
                decoder = av.CodecContext.create("libdav1d", "r")
                assert isinstance(decoder, av.VideoCodecContext)
                decoder.thread_count = 1
                decoder.extradata = bytes(packet)  # in which it looks for the sequence header as it opens
                decoder.open()
                pixels = max(pixels, _padded_pixels(decoder.width, decoder.height))
            if not unread:
                break
    return pixels


def _padded_pixels(width: int, height: int) -> int:
    return (width + _PADDING) * (height + _PADDING)
