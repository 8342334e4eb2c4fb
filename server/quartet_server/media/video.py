"""Finds a video's frames without decoding any, and then decodes just those that were sampled.

PyAV is imported by the functions that use it, so that a machine without it can still serve text and images.
"""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quartet_server.media.containers import open_container
from quartet_server.media.preparation import KeepGoing
from quartet_server.wire.errors import ServingError

if TYPE_CHECKING:
    import av

MOST_FRAMES = 1_000_000
"""In one file, which is over nine hours at 30 a second."""

_CONTAINERS = "mov,matroska,avi,gif"
_CODECS = ("av1", "ffv1", "gif", "h264", "hevc", "mjpeg", "mpeg2video", "mpeg4", "prores", "vp8", "vp9")
_PADDING = 128  # frames are coded in whole blocks
_LEAST_HEIGHT = 256  # MPEG's decoders have a scratch area that is as high as this
_PICTURE = 0x0400  # FFmpeg's disposition of a sound file's cover
_REMEDY = "Scale it down, or give the pod more memory."
_INT32_MAX = 2**31 - 1
_LAST_FRAME_SECONDS = 0.04  # if a file of one frame does not say how long that is shown


def invalid_video(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_video")


@dataclass(frozen=True)
class VideoIndex:
    """What a video's container says of it. Frames are numbered as if they came at an even `rate`.

    So a frame's time is its number over the rate, as transformers takes it. Where the real rate varies, as in a
    recording of a screen, a number stands for the frame that is on show at that time.
    """

    width: int
    height: int
    pixel_bytes: float
    """What the decoder holds for each pixel of a frame."""
    rate: float
    stamps: NDArray[np.int64]
    """The timestamp of each packet, in the order of decoding."""
    keyframes: NDArray[np.int64]
    """The packets at which decoding can begin."""
    packets: NDArray[np.int64]
    """The packet of each frame."""

    def __len__(self) -> int:
        return len(self.packets)

    @property
    def coded_pixels(self) -> int:
        return (self.width + _PADDING) * (max(self.height, _LEAST_HEIGHT) + _PADDING)

    def packets_to_decode(self, frames: Iterable[int]) -> NDArray[np.bool_]:
        """Marks the packets from each frame's keyframe up to its own."""
        marks = np.zeros(len(self.stamps), bool)
        for packet in self.packets[list(frames)]:
            earlier = self.keyframes[self.keyframes <= packet]
            # A frame that follows a keyframe, but is shown before it, may also refer to the frames before that one.
            usable = earlier[self.stamps[earlier] <= self.stamps[packet]]
            marks[usable[-1] if len(usable) else 0 : packet + 1] = True
        return marks


@contextlib.contextmanager
def _video_stream(data: bytes, max_pixels: int) -> Iterator[tuple[av.VideoStream, Iterator[av.Packet[av.VideoStream]]]]:
    """Yields a file's video stream and its packets. What FFmpeg refuses inside the block becomes a 400."""
    import av

    try:
        with open_container(data, _CONTAINERS, max_pixels) as container:
            streams = [stream for stream in container.streams.video if not stream.disposition.value & _PICTURE]
            if not streams:
                raise invalid_video("The file has no video in it.")
            yield streams[0], (packet for packet in container.demux(streams[0]) if packet.size)
    except av.FFmpegError as error:
        message = f"The video cannot be read ({error.strerror}). Send a whole MP4, MOV, WebM, MKV, AVI or GIF file."
        raise invalid_video(message) from error


def read_index(data: bytes, pixel_limit: int, keep_going: KeepGoing) -> VideoIndex:
    """Reads the headers of all packets. A video whose frames have more than `pixel_limit` pixels is refused."""
    with _video_stream(data, max_pixels=1) as (stream, _):
        _check_codec(stream)
        stream_count = len(stream.container.streams.video)
    # To learn the streams' sizes, FFmpeg decodes a keyframe of each. It counts their padding too.
    with _video_stream(data, min(2 * pixel_limit // stream_count, _INT32_MAX)) as (stream, packets):
        width, height = stream.width, stream.height
        if not (width and height and stream.format):
            raise invalid_video(f"The video is damaged, or is over the limit of {pixel_limit} pixels. {_REMEDY}")
        pixel_bytes = stream.format.padded_bits_per_pixel / 8
        if width * height > pixel_limit:
            raise invalid_video(f"A frame is {width} x {height} pixels, and the limit is {pixel_limit}. {_REMEDY}")
        stamps, keyframes, shown = array("q"), array("q"), array("q")
        end = 0
        for number, packet in enumerate(packets):
            keep_going()
            if number == MOST_FRAMES:
                raise invalid_video(f"The video has more than the limit of {MOST_FRAMES} frames.")
            stamps.append(_stamp(packet, number))
            end = max(end, stamps[-1] + (packet.duration or 0))
            if packet.is_keyframe:
                keyframes.append(number)
            if not packet.is_discard:  # a clip that was trimmed keeps the frames that its first one refers to
                shown.append(number)
        if not shown or not stream.time_base:
            raise invalid_video("The video has no frames.")
        in_order = np.array(shown)[np.argsort(np.array(stamps)[shown], kind="stable")]
        start = stamps[in_order[0]]
        times = (np.array(stamps)[in_order] - start) * float(stream.time_base)
        rate = _even_rate(times, float((end - start) * stream.time_base), float(stream.average_rate or 0))
    on_show = in_order[np.searchsorted(times, (np.arange(len(times)) + 0.5) / rate) - 1]
    return VideoIndex(width, height, pixel_bytes, rate, np.array(stamps), np.array(keyframes, np.int64), on_show)


def _stamp(packet: av.Packet[av.VideoStream], number: int) -> int:
    """AVI has no time of showing."""
    return next(stamp for stamp in (packet.pts, packet.dts, number) if stamp is not None)


def _even_rate(times: NDArray[np.float64], seconds: float, stated_rate: float) -> float:
    """Returns the stated rate if that gives the video's length, since timestamps are rounded."""
    if stated_rate > 0 and abs(seconds * stated_rate - len(times)) <= 1:
        return stated_rate
    return len(times) / (seconds or _LAST_FRAME_SECONDS)


def _check_codec(stream: av.VideoStream) -> None:
    codec = stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"
    if codec not in _CODECS:
        raise invalid_video(f"The video's codec is {codec}. These are read: {', '.join(_CODECS)}.")


def upright_size(data: bytes, index: VideoIndex, keep_going: KeepGoing) -> tuple[int, int]:
    """Returns the width and height at which the video is shown. Only a decoded frame tells how it is to be turned."""
    ((_, pixels),) = decode_frames(data, index, [0], keep_going)
    return pixels.shape[1], pixels.shape[0]


def decode_frames(
    data: bytes, index: VideoIndex, frames: Sequence[int], keep_going: KeepGoing
) -> Iterator[tuple[list[int], NDArray[np.uint8]]]:
    """Yields each of the frames once, after its places in `frames`. It is upright, and [height, width, RGB]."""
    places: dict[int | None, list[int]] = {}
    for place, frame in enumerate(frames):
        places.setdefault(int(index.stamps[index.packets[frame]]), []).append(place)
    with _video_stream(data, index.coded_pixels) as (stream, packets):
        decoder = stream.codec_context
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(index.coded_pixels)}  # whatever size the stream comes to claim
        for decoded in _decode_marked(decoder, packets, index, index.packets_to_decode(frames), keep_going):
            if decoded.pts in places:
                pixels = decoded.to_ndarray(format="rgb24", width=index.width, height=index.height, threads=1)
                upright = np.rot90(pixels, round(decoded.rotation / 90))  # phones store a video as their sensor lies
                yield places.pop(decoded.pts), np.ascontiguousarray(upright, np.uint8)
    if places:
        raise invalid_video("The video is damaged: some of its frames cannot be decoded.")


def _decode_marked(
    decoder: av.VideoCodecContext,
    packets: Iterator[av.Packet[av.VideoStream]],
    index: VideoIndex,
    marks: NDArray[np.bool_],
    keep_going: KeepGoing,
) -> Iterator[av.VideoFrame]:
    last_of_run = marks & ~np.append(marks[1:], False)
    for number, packet in zip(range(np.flatnonzero(marks)[-1] + 1), packets, strict=False):
        keep_going()
        if marks[number]:
            packet.pts = int(index.stamps[number])
            yield from decoder.decode(packet)
        if last_of_run[number]:
            yield from decoder.decode(None)
            decoder.flush_buffers()
