"""A recording's bytes to mono samples, and those to the windows that a speech model listens to."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.wire.errors import ServingError

Samples = NDArray[np.float32]

MAX_SAMPLE_RATE = 768_000  # the resampler's filter grows with the rate, which a header can set to anything

# Only containers that hold their own sound. Playlists (HLS, DASH, concat) name other files and URLs to open.
_OPEN_OPTIONS = {
    "format_whitelist": "wav,w64,mp3,flac,ogg,matroska,mov,aac,aiff,caf,au,amr,asf,mpeg,mpegts,avi",
    "protocol_whitelist": "none",
}
_SEND_INSTEAD = "Send WAV, MP3, FLAC, Ogg, WebM, M4A or MP4."

_FRAME_SECONDS = 0.02
_PAUSE_FRAMES = 15  # longer than the gap inside a word that a stop consonant makes
_SILENCE = 1e-3  # RMS, -60 dBFS


class Sound(NamedTuple):
    samples: Samples
    seconds: float
    """Of all that was read of the file."""


def decode_audio(
    data: bytes, rate: int, limit: int = DEFAULT_LIMITS.audio_seconds, clip: tuple[float, float] = (0, math.inf)
) -> Sound:
    """The first sound track, with all its channels mixed, at `rate` samples a second and within [-1, 1].

    Only the clip is kept, give or take a frame. One that begins at zero has the rest read too, to measure the whole.
    """
    reader = _Clipper(limit, *clip)
    try:
        with av.open(io.BytesIO(data), "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise _refusal("The file has no sound track.")
            # Files that were joined end to end change their form on the way, and a resampler takes only one.
            runs = itertools.groupby(reader.clipped(_frames(container)), key=_form)
            pieces = [piece for _, run in runs for piece in _resampled(_mixed(run), rate)]
    except (av.FFmpegError, ValueError, OSError, EOFError) as error:
        raise _refusal(f"The audio is damaged, or not in a supported format. {_SEND_INSTEAD}") from error
    if not pieces and not clip[0]:
        raise _refusal("The audio holds no samples that can be decoded.")
    samples = np.concatenate([np.empty(0, np.float32), *pieces])[round(reader.early * rate) :]
    return Sound(samples.clip(-1.0, 1.0, out=samples), round(reader.seconds, 6))


def is_silent(samples: Samples, rate: int) -> bool:
    return bool(_power(samples, _frame(rate)).max(initial=0.0) <= _SILENCE**2)


def windows(samples: Samples, rate: int, seconds: float) -> list[Samples]:
    """Consecutive pieces of at most `seconds`, cut at pauses so that no word is split."""
    limit, frame = int(rate * seconds), _frame(rate)
    pieces = []
    while len(samples) > limit:
        # In the window's last third, and early enough that what remains is more than a scrap of a word.
        earliest = limit - limit // 3
        latest = min(limit, len(samples) - min(rate, limit // 6))
        cut = earliest + _quietest(samples[earliest:latest], frame)
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]


def _frame(rate: int) -> int:
    return max(1, round(rate * _FRAME_SECONDS))


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame) and frame.samples)
        except av.InvalidDataError:
            continue  # as players do: an interrupted recording ends in half a packet


@dataclass
class _Clipper:
    """Counts what is decoded, since a header's length may be missing, a placeholder or a lie."""

    limit: int
    start: float
    end: float
    seconds: float = 0.0
    early: float = 0.0
    """How long before `start` the first frame that was passed on begins."""

    def clipped(self, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        for frame in frames:
            if not 0 < (rate := frame.sample_rate) <= MAX_SAMPLE_RATE:
                raise _refusal(f"The audio's sample rate is {rate} Hz, and the limit is {MAX_SAMPLE_RATE}.")
            began, self.seconds = self.seconds, self.seconds + frame.samples / rate
            if round(self.seconds, 3) > self.limit:
                raise _refusal(f"The audio is longer than the limit of {self.limit} seconds. Send it in parts.")
            if began < self.end and self.seconds > self.start:
                self.early = max(self.early, self.start - began)
                yield frame
            elif began >= self.end and self.start:
                return


def _form(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mixed(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """The mean of the channels. FFmpeg's own downmix leaves some out, and refuses layouts that it does not know."""
    for frame in _converted(frames, av.AudioResampler(format="flt", threads=1)):
        channels = np.nan_to_num(frame.to_ndarray().reshape(frame.samples, -1), posinf=1.0, neginf=-1.0)
        mean = channels.clip(-1.0, 1.0).mean(axis=1, dtype=np.float32)
        mono = av.AudioFrame.from_ndarray(mean[None], format="flt", layout="mono")
        mono.sample_rate = frame.sample_rate
        yield mono


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    for frame in _converted(frames, av.AudioResampler(format="flt", layout="mono", rate=rate, threads=1)):
        yield np.array(frame.to_ndarray()[0], dtype=np.float32)


def _converted(frames: Iterable[av.AudioFrame], resampler: av.AudioResampler) -> Iterator[av.AudioFrame]:
    for frame in itertools.chain(frames, [None]):  # None flushes
        yield from (converted for converted in resampler.resample(frame) if converted is not None)


def _power(samples: Samples, frame: int) -> Samples:
    """Of each whole frame, without the constant offset that some microphones add."""
    whole = len(samples) // frame
    power: Samples = samples[: whole * frame].reshape(whole, frame).var(axis=1)
    return power


def _quietest(samples: Samples, frame: int) -> int:
    """The middle of the quietest stretch; of equally quiet ones, the last."""
    power = _power(samples, frame)
    if not (width := min(_PAUSE_FRAMES, len(power))):
        return len(samples)
    stretches = np.convolve(power, np.ones(width), mode="valid")
    start = len(stretches) - 1 - int(stretches[::-1].argmin())
    return start * frame + width * frame // 2


def _refusal(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_audio")
