"""Speech as it is generated, to the bytes of one sound file as they can be sent."""

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

RATE = 24_000


class _Format(NamedTuple):
    container: str
    codec: str
    bit_rate: int | None = None
    options: tuple[tuple[str, str], ...] = ()


_FORMATS = {
    "mp3": _Format("mp3", "libmp3lame", 96_000, (("id3v2_version", "0"),)),
    "opus": _Format("ogg", "libopus", 48_000, (("page_duration", "60000"),)),  # or a page would wait for a second
    "aac": _Format("adts", "aac", 96_000),
    "flac": _Format("flac", "flac", None, (("metadata_header_padding", "0"),)),
    "wav": _Format("wav", "pcm_s16le"),
    "pcm": _Format("s16le", "pcm_s16le"),
}


class _Pipe(io.BytesIO):
    """What was sent cannot be changed, so FFmpeg must not go back to put lengths in the header."""

    def seekable(self) -> bool:
        return False


class SoundWriter:
    """Takes float32 samples at `rate`, and writes them at 24 kHz. Used by one thread at a time.

    A file that is `whole` comes all from `finish`, and its header has its length.
    """

    def __init__(self, name: str, rate: int, speed: float = 1.0, whole: bool = False) -> None:
        form, self._rate, self._whole = _FORMATS[name], rate, whole
        self._file = io.BytesIO() if whole else _Pipe()
        options = {"flush_packets": "1", "fflags": "bitexact", **dict(form.options)}  # the same samples, the same bytes
        self._container = av.open(self._file, "w", form.container, container_options=options)
        stream = self._container.add_stream(form.codec, rate=RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if form.bit_rate:
            stream.bit_rate = form.bit_rate
        self._tempo = _tempo(rate, speed) if speed != 1 else None
        self._samples = 0

    def write(self, sound: bytes) -> bytes:
        if sound:
            self._encode(np.frombuffer(sound, "<f4"))
        return b"" if self._whole else self._take()

    def finish(self) -> bytes:
        if not self._samples:  # a file needs its header
            self._encode(np.zeros(self._rate // 10, np.float32))
        self._mux(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._take()

    def _encode(self, samples: np.ndarray) -> None:
        frame = av.AudioFrame.from_ndarray(np.nan_to_num(samples).clip(-1, 1)[None], format="flt", layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._samples
        self._samples += frame.samples
        self._mux(frame)

    def _mux(self, frame: av.AudioFrame | None) -> None:
        for paced in self._paced(frame):
            self._container.mux(self._stream.encode(paced))

    def _paced(self, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
        if self._tempo is None:
            yield from filter(None, [frame])
            return
        self._tempo.push(frame)
        try:
            while isinstance(paced := self._tempo.pull(), av.AudioFrame):
                yield paced
        except (av.BlockingIOError, av.EOFError):
            return

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data


def _tempo(rate: int, speed: float) -> av.filter.Graph:
    """Changes the pace and keeps the pitch. One filter is good for a factor of two."""
    graph, factors = av.filter.Graph(), [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    graph.link_nodes(source, *(graph.add("atempo", str(factor)) for factor in factors), graph.add("abuffersink"))
    graph.configure()
    return graph
