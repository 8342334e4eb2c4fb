"""Decodes a recording to mono samples, and cuts those into the windows that a speech model takes.

PyAV is imported by the functions that use it, so that a machine without it can still serve text and images.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.media.containers import open_container
from quartet_server.media.downmix import Downmix
from quartet_server.media.preparation import KeepGoing, never_stop
from quartet_server.wire.errors import ServingError

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

Samples = NDArray[np.float32]

MAX_SAMPLE_RATE = 768_000  # the resampler's filter grows with the rate, which a header can set to anything
MAX_FRAME_SECONDS = 60  # a frame is resampled whole, and at a rate of a few hertz it could last hours
MAX_CHANNELS = 64
MAX_SAMPLES = 2**31
"""The most samples that a file may decode to, over all its channels, if the limit on its length allows no more.

Silence takes next to no bytes, so neither the file's size nor its length bounds the work.
"""
_USUAL_SAMPLES_PER_SECOND = 2 * 48_000

# Only containers that hold their own sound. Playlists (HLS, DASH, concat) name other files and URLs to open.
_CONTAINERS = "wav,w64,mp3,flac,ogg,matroska,mov,aac,aiff,caf,au,amr,asf,mpeg,mpegts,avi"
# The timestamps of these jump, as where two recordings were joined, and so say nothing of the length.
_UNTIMED_CONTAINERS = ("mpeg", "mpegts")
_TIMESTAMP_SLACK_SECONDS = 1  # an encoder's delay and padding count in timestamps, and are not decoded
_SEND_INSTEAD = "Send WAV, MP3, FLAC, Ogg, WebM, M4A or MP4."

_BLOCK_SECONDS = 0.02  # loudness is measured over blocks of this length
_PAUSE_BLOCKS = 15  # longer than the gap inside a word that a stop consonant makes
_SILENCE_RMS = 1e-3  # -60 dBFS


class Sound(NamedTuple):
    """A decoded recording, or a clip of one."""

    samples: Samples
    seconds: float
    """The duration of all that was read of the file, which may be more than the clip."""


class MoreThanPlannedError(Exception):
    """A recording has gone on past the seconds that were planned for."""


def stated_seconds(data: bytes, limit: int, keep_going: KeepGoing = never_stop, *, probe: bool = True) -> float | None:
    """Returns the length that a file's header states, which may be a placeholder or a lie. Nothing is decoded.

    With `probe`, a recording is refused if it does have sound beyond `limit` seconds, whatever its header says.
    """
    with _open_recording(data) as container:
        stream = container.streams.audio[0]
        if stream.codec_context is not None:
            _check_format(stream.codec_context.sample_rate, stream.codec_context.channels)
        if probe and _has_sound_after(container, limit + _TIMESTAMP_SLACK_SECONDS, keep_going):
            raise _too_long(limit)
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return container.duration / 1e6 if container.duration else None


def decode_audio(
    data: bytes,
    rate: int,
    limit: int = DEFAULT_LIMITS.audio_seconds,
    clip: tuple[float, float] = (0, math.inf),
    planned_seconds: float = math.inf,
    keep_going: KeepGoing = never_stop,
) -> Sound:
    """Decodes the first sound track, with all its channels mixed, to `rate` samples a second within [-1, 1].

    Only `clip`, a start and an end in seconds, is kept, give or take a frame. If the clip begins at zero, the rest of
    the file is read too, to measure the whole. A recording longer than `limit` seconds is refused, and reading
    beyond `planned_seconds` raises `MoreThanPlannedError`.
    """
    clipper = _Clipper(limit, *clip, planned_seconds)
    buffer = bytearray()  # it grows in place, where joining chunks would hold the recording twice
    with _open_recording(data) as container:
        # Files that were joined end to end change their format on the way, and a resampler takes only one.
        for _, run in itertools.groupby(clipper.clip(_decode_frames(container, keep_going)), key=_sample_format):
            for chunk in _resample(_mix_to_mono(run), rate):
                buffer += chunk.data
    if not buffer and not clipper.start:
        raise invalid_audio("The audio holds no samples that can be decoded.")
    samples = np.frombuffer(buffer, np.float32)[round(clipper.lead_in * rate) :]
    return Sound(samples.clip(-1.0, 1.0, out=samples), round(clipper.seconds_read, 6))


def is_silent(samples: Samples, rate: int) -> bool:
    """Tells whether no part of the recording is louder than -60 dBFS."""
    return bool(_block_power(samples, _block_size(rate)).max(initial=0.0) <= _SILENCE_RMS**2)


def windows(samples: Samples, rate: int, seconds: float) -> list[Samples]:
    """Cuts a recording into consecutive windows of at most `seconds`, at pauses so that no word is split."""
    max_samples = int(rate * seconds)
    block_size = _block_size(rate)
    full_windows = []
    while len(samples) > max_samples:
        # Cut in the window's last third, and early enough that what remains is more than a scrap of a word.
        earliest = max_samples - max_samples // 3
        latest = min(max_samples, len(samples) - min(rate, max_samples // 6))
        cut = earliest + _quietest_point(samples[earliest:latest], block_size)
        full_windows.append(samples[:cut])
        samples = samples[cut:]
    return [*full_windows, samples]


@contextlib.contextmanager
def _open_recording(data: bytes) -> Iterator[InputContainer]:
    """Opens a file that has a sound track. Whatever fails in the block because of the file becomes a 400."""
    import av

    try:
        with open_container(data, _CONTAINERS) as container:
            if not container.streams.audio:
                raise invalid_audio("The file has no sound track.")
            yield container
    except (av.FFmpegError, ValueError, OSError, EOFError) as error:
        raise invalid_audio(f"The audio is damaged, or not in a supported format. {_SEND_INSTEAD}") from error


def _has_sound_after(container: InputContainer, seconds: float, keep_going: KeepGoing) -> bool:
    """Seeks to a time, and looks for a packet beyond it. False may also mean that the container cannot tell."""
    import av

    stream = container.streams.audio[0]
    if container.format.name in _UNTIMED_CONTAINERS or not stream.time_base:
        return False
    timestamp = (stream.start_time or 0) + math.ceil(seconds / stream.time_base)
    with contextlib.suppress(av.FFmpegError, OverflowError):
        container.seek(timestamp, stream=stream)
        for packet in container.demux(stream):
            keep_going()
            if packet.size and packet.pts is not None and packet.pts >= timestamp:
                return True
    return False


def _check_format(rate: int, channels: int) -> None:
    if rate > MAX_SAMPLE_RATE:
        raise invalid_audio(f"The audio's sample rate is {rate} Hz, and the limit is {MAX_SAMPLE_RATE}.")
    if channels > MAX_CHANNELS:
        raise invalid_audio(f"The audio has {channels} channels, and the limit is {MAX_CHANNELS}.")


def _decode_frames(container: InputContainer, keep_going: KeepGoing) -> Iterator[av.AudioFrame]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        keep_going()
        try:
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame) and frame.samples)
        except av.InvalidDataError:
            continue  # as players do: an interrupted recording ends in half a packet


@dataclass
class _Clipper:
    """Passes on the frames between `start` and `end`, and enforces the limit on length. All times are in seconds.

    It counts what is decoded, since a header's length may be missing, a placeholder or a lie.
    """

    limit: int
    start: float
    end: float
    planned_seconds: float
    seconds_read: float = 0.0
    samples_read: int = 0
    lead_in: float = 0.0
    """How long before `start` the first frame that was passed on begins."""

    def clip(self, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        for frame in frames:
            frame_start = self.seconds_read
            self._count(frame.samples, frame.sample_rate, frame.layout.nb_channels)
            if self.seconds_read > self.planned_seconds:
                raise MoreThanPlannedError
            if frame_start < self.end and self.seconds_read > self.start:
                self.lead_in = max(self.lead_in, self.start - frame_start)
                yield frame
            elif frame_start >= self.end and self.start:
                return

    def _count(self, samples: int, rate: int, channels: int) -> None:
        _check_format(rate, channels)
        self.seconds_read += samples / max(rate, 1)
        if round(self.seconds_read, 3) > self.limit:
            raise _too_long(self.limit)
        if samples > MAX_FRAME_SECONDS * rate:
            raise invalid_audio(
                f"At the audio's sample rate of {rate} Hz, a frame is over the limit of {MAX_FRAME_SECONDS} seconds."
            )
        self.samples_read += samples * channels
        most_samples = max(MAX_SAMPLES, self.limit * _USUAL_SAMPLES_PER_SECOND)
        if self.samples_read > most_samples:
            raise invalid_audio(
                f"The audio's channels have more than the limit of {most_samples:,} samples in all. "
                "Send it with fewer channels, or at a lower sample rate."
            )


def _sample_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mix_to_mono(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Mixes the channels. FFmpeg's own downmix leaves some out, and refuses layouts that it does not know."""
    import av

    downmix = Downmix()
    for frame in _run_resampler(frames, av.AudioResampler(format="flt", threads=1)):
        channels = np.nan_to_num(frame.to_ndarray().reshape(frame.samples, -1), posinf=1.0, neginf=-1.0)
        mean = downmix.mix(channels.clip(-1.0, 1.0), frame.sample_rate)
        mono = av.AudioFrame.from_ndarray(mean[None], format="flt", layout="mono")
        mono.sample_rate = frame.sample_rate
        yield mono


def _resample(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    import av

    for frame in _run_resampler(frames, av.AudioResampler(format="flt", layout="mono", rate=rate, threads=1)):
        yield np.asarray(frame.to_ndarray()[0], dtype=np.float32)


def _run_resampler(frames: Iterable[av.AudioFrame], resampler: av.AudioResampler) -> Iterator[av.AudioFrame]:
    for frame in itertools.chain(frames, [None]):  # None flushes
        yield from (converted for converted in resampler.resample(frame) if converted is not None)


def _block_size(rate: int) -> int:
    return max(1, round(rate * _BLOCK_SECONDS))


def _block_power(samples: Samples, block_size: int) -> Samples:
    """Returns the power of each whole block, without the constant offset that some microphones add."""
    blocks = len(samples) // block_size
    power: Samples = samples[: blocks * block_size].reshape(blocks, block_size).var(axis=1)
    return power


def _quietest_point(samples: Samples, block_size: int) -> int:
    """Returns the index of the middle of the quietest stretch. Among equally quiet ones, the last wins."""
    power = _block_power(samples, block_size)
    stretch_blocks = min(_PAUSE_BLOCKS, len(power))
    if not stretch_blocks:
        return len(samples)
    stretch_power = np.convolve(power, np.ones(stretch_blocks), mode="valid")
    first_block = len(stretch_power) - 1 - int(stretch_power[::-1].argmin())
    return first_block * block_size + stretch_blocks * block_size // 2


def _too_long(limit: int) -> ServingError:
    return invalid_audio(f"The audio is longer than the limit of {limit} seconds. Send it in parts.")


def invalid_audio(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_audio")
