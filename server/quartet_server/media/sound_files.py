"""Encodes speech into one sound file while it is being generated, so that the file's bytes can be streamed.

PyAV is imported by the functions that use it, so that a machine without it can still serve text and images.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import av

RATE = 24_000
"""The sample rate of what is written, as in OpenAI's API, but for the two telephone codings."""
TELEPHONE_RATE = 8_000


class _Format(NamedTuple):
    container: str
    codec: str
    bit_rate: int | None = None
    container_options: tuple[tuple[str, str], ...] = ()
    rate: int = RATE


_FORMATS = {
    "mp3": _Format("mp3", "libmp3lame", 96_000, (("id3v2_version", "0"),)),
    "opus": _Format("ogg", "libopus", 48_000, (("page_duration", "60000"),)),  # or a page would wait for a second
    "aac": _Format("adts", "aac", 96_000),
    "flac": _Format("flac", "flac", None, (("metadata_header_padding", "0"),)),
    "wav": _Format("wav", "pcm_s16le"),
    "pcm": _Format("s16le", "pcm_s16le"),
    "pcmu": _Format("mulaw", "pcm_mulaw", rate=TELEPHONE_RATE),
    "pcma": _Format("alaw", "pcm_alaw", rate=TELEPHONE_RATE),
}
# Each packet is written at once, and the same samples always give the same bytes.
_CONTAINER_OPTIONS = {"flush_packets": "1", "fflags": "bitexact"}


class _UnseekableBuffer(io.BytesIO):
    """Keeps FFmpeg from going back to put lengths in the header, since what was sent cannot be changed."""

    def seekable(self) -> bool:
        return False


class SoundWriter:
    """Takes float32 samples at `rate`, and writes them in the format `name`. One thread uses it at a time.

    If `whole` is set, nothing is streamed: `finish` returns the entire file, whose header then has its length.
    """

    def __init__(self, name: str, rate: int, speed: float = 1.0, whole: bool = False) -> None:
        import av

        file_format = _FORMATS[name]
        self._rate = rate
        self._whole = whole
        self._buffer = io.BytesIO() if whole else _UnseekableBuffer()
        options = _CONTAINER_OPTIONS | dict(file_format.container_options)
        self._container = av.open(self._buffer, "w", file_format.container, container_options=options)
        stream = self._container.add_stream(file_format.codec, rate=file_format.rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if file_format.bit_rate:
            stream.bit_rate = file_format.bit_rate
        self._tempo_filter = _tempo_filter(rate, speed) if speed != 1 else None
        self._samples_written = 0

    def write(self, sound: bytes) -> bytes:
        """Adds samples, and returns the bytes of the file that are now ready to send."""
        if sound:
            self._encode(np.frombuffer(sound, "<f4"))
        return b"" if self._whole else self._drain()

    def finish(self) -> bytes:
        """Ends the file, and returns all the bytes that were not yet returned."""
        if not self._samples_written:  # FFmpeg writes the header with the first samples, so add a little silence
            self._encode(np.zeros(self._rate // 10, np.float32))
        self._mux(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._drain()

    def _encode(self, samples: np.ndarray) -> None:
        import av

        frame = av.AudioFrame.from_ndarray(np.nan_to_num(samples).clip(-1, 1)[None], format="flt", layout="mono")
        frame.sample_rate = self._rate
        frame.time_base = Fraction(1, self._rate)
        frame.pts = self._samples_written
        self._samples_written += frame.samples
        self._mux(frame)

    def _mux(self, frame: av.AudioFrame | None) -> None:
        """Writes a frame to the container. None flushes the tempo filter."""
        for adjusted in self._change_tempo(frame):
            self._container.mux(self._stream.encode(adjusted))

    def _change_tempo(self, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
        if self._tempo_filter is None:
            if frame is not None:
                yield frame
            return
        import av

        self._tempo_filter.push(frame)
        try:
            while isinstance(adjusted := self._tempo_filter.pull(), av.AudioFrame):
                yield adjusted
        except (av.BlockingIOError, av.EOFError):  # the filter needs more input, or has been flushed
            return

    def _drain(self) -> bytes:
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return data


def _tempo_filter(rate: int, speed: float) -> av.filter.Graph:
    """Builds a filter graph that changes the pace and keeps the pitch."""
    import av

    factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # one atempo filter is good for a factor of two
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    filters = [graph.add("atempo", str(factor)) for factor in factors]
    graph.link_nodes(source, *filters, graph.add("abuffersink"))
    graph.configure()
    return graph
