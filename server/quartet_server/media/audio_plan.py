"""Plans a recording's way from its file to a model's inputs: how many seconds it is, and so how much memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from quartet_server.contract.eviction import size_text
from quartet_server.media.audio import MoreThanPlannedError, Sound, decode_audio, invalid_audio, stated_seconds
from quartet_server.media.preparation import SMALL_FILE_BYTES, Cost, KeepGoing, Preparation
from quartet_server.wire.messages import Encode

SMALL_RECORDING_SECONDS = 60

_SLACK_SECONDS = 2  # a header may leave out an encoder's padding
_LEAST_USUAL_BYTES_PER_SECOND = 4000  # 32 kbit/s
_SAMPLE_BYTES = 4.5  # float32, in a buffer that grows by an eighth
_OVERHEAD_BYTES = 44 << 20  # the decoder, a frame that overshoots the clip, and the spectrum of one window

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class AudioNeeds:
    """What a model does with a recording."""

    rate: int
    processor_bytes_per_second: float
    """What its processor holds besides the samples."""
    fixed_bytes: int = 0
    """What it holds besides, however long the recording is."""

    @property
    def bytes_per_second(self) -> float:
        return _SAMPLE_BYTES * self.rate + self.processor_bytes_per_second


def plan_audio(
    request: Encode,
    needs: AudioNeeds,
    most_bytes: int,
    keep_going: KeepGoing,
    process: Callable[[Sound, KeepGoing], ResultT],
) -> Preparation[ResultT]:
    """Plans to decode a recording, or the request's clip of it, and to `process` that.

    A header may be wrong either way. So it never causes a refusal, and a recording that outgrows its plan begins
    again, with a plan for the longest that it may be.
    """
    is_first_clip = not (request.clip and request.clip[0])  # which has judged the length for the later ones
    stated = stated_seconds(request.data, request.seconds_limit, keep_going, probe=is_first_clip)
    likely = len(request.data) / _LEAST_USUAL_BYTES_PER_SECOND if stated is None else stated
    return _preparation(request, needs, most_bytes, process, min(likely, request.seconds_limit) + _SLACK_SECONDS)


def _preparation(
    request: Encode,
    needs: AudioNeeds,
    most_bytes: int,
    process: Callable[[Sound, KeepGoing], ResultT],
    whole_seconds: float,
) -> Preparation[ResultT]:
    """The plan for a file of this length. All of it may be read, though only the clip is held."""
    limit = request.seconds_limit
    start, end = request.clip or (0.0, math.inf)
    fixed_bytes = _OVERHEAD_BYTES + needs.fixed_bytes
    most_seconds = (most_bytes - fixed_bytes) / needs.bytes_per_second
    clip_seconds = max(0.0, min(whole_seconds, end) - start)
    small = whole_seconds <= SMALL_RECORDING_SECONDS and len(request.data) <= SMALL_FILE_BYTES
    if clip_seconds > most_seconds:
        planned_seconds = start + most_seconds
    elif small or whole_seconds < end:
        planned_seconds = whole_seconds
    else:  # however long the file is, no more of it is held
        planned_seconds = math.inf

    def run(keep_going: KeepGoing) -> ResultT | Preparation[ResultT]:
        try:
            sound = decode_audio(request.data, needs.rate, limit, (start, end), planned_seconds, keep_going)
        except MoreThanPlannedError:
            if clip_seconds <= most_seconds:
                return _preparation(request, needs, most_bytes, process, limit + _SLACK_SECONDS)
            raise invalid_audio(
                f"Decoding this audio takes more than {size_text(most_bytes)}, the limit in this pod, which holds "
                f"{int(most_seconds)} seconds. Send it in parts, or give the pod more memory."
            ) from None
        return process(sound, keep_going)

    peak_bytes = fixed_bytes + int(min(clip_seconds, most_seconds) * needs.bytes_per_second)
    return Preparation(Cost(peak_bytes, small), run)
