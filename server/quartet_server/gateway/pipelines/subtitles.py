"""A transcript's timed segments: finding them in a window's tokens, and writing them as subtitles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.wire.messages import TranscriptionCard


class Cut(NamedTuple):
    start: float
    end: float
    tokens: list[int]


@dataclass(frozen=True)
class Segment:
    """As in OpenAI's `verbose_json`."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def cuts(tokens: Sequence[int], speech: TranscriptionCard, start: float, end: float) -> tuple[list[Cut], float | None]:
    """Of a window, without its header and end token. With the time from which it must be heard again, if any.

    Whisper ends a window on a single timestamp. If it ends on two, or on none, it has left a segment unfinished.
    """
    found, words, opened, unfinished = list[Cut](), list[int](), start, False
    for token in tokens:
        unfinished = True
        if token < speech.first_timestamp:
            words.append(token)
            continue
        time = min(end, start + (token - speech.first_timestamp) * speech.tick)
        if words:
            found.append(Cut(opened, time, words))
            unfinished = False
        words, opened = [], time
    if not found:
        return [Cut(opened, end, words)] if words else [], None
    return found, found[-1].end if unfinished and start < found[-1].end < end else None


def subtitles(segments: Iterable[Segment], web: bool) -> str:
    """WebVTT, or else SubRip."""
    cues = []
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_clock(time, "." if web else ",") for time in (segment.start, segment.end))
        text = " ".join(segment.text.split()).replace("-->", "->")
        escaped = text.replace("&", "&amp;").replace("<", "&lt;")
        cues.append(f"{times}\n{escaped}\n\n" if web else f"{number}\n{times}\n{text}\n\n")
    return ("WEBVTT\n\n" if web else "") + "".join(cues)


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
