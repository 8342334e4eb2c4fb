"""A transcript's timed segments: finding them in a window's tokens, and writing them as subtitles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.wire.messages import TranscriptionCard


class TimedTokens(NamedTuple):
    """The text tokens between two timestamps."""

    start: float
    end: float
    tokens: list[int]


@dataclass(frozen=True)
class Word:
    """A timed word, with its punctuation."""

    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A timed part of a transcript, with the fields that Whisper's own `transcribe` gives one."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def split_at_timestamps(
    tokens: Sequence[int], card: TranscriptionCard, start: float, end: float
) -> tuple[list[TimedTokens], float | None]:
    """Splits the tokens of the window from `start` to `end`, which come without their header and end token.

    Whisper ends a window on a single timestamp. If it ends on two, or on none, it has left a segment unfinished, and
    the time from which the window must be transcribed again is returned too.
    """
    finished: list[TimedTokens] = []
    text_tokens: list[int] = []
    opened_at = start
    unfinished = False
    for token in tokens:
        unfinished = True
        if token < card.first_timestamp:
            text_tokens.append(token)
            continue
        time = min(end, start + (token - card.first_timestamp) * card.tick)
        if text_tokens:
            finished.append(TimedTokens(opened_at, time, text_tokens))
            unfinished = False
        text_tokens = []
        opened_at = time
    if not finished:
        whole_window = [TimedTokens(opened_at, end, text_tokens)] if text_tokens else []
        return whole_window, None
    last_end = finished[-1].end
    resume_at = last_end if unfinished and start < last_end < end else None
    return finished, resume_at


def subtitles(segments: Iterable[Segment], web: bool) -> str:
    """Writes WebVTT if `web` is set, and otherwise SubRip."""
    cues = ["WEBVTT\n\n"] if web else []
    for number, segment in enumerate(segments, 1):
        point = "." if web else ","
        times = f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"
        text = " ".join(segment.text.split()).replace("-->", "->")
        if web:
            escaped = text.replace("&", "&amp;").replace("<", "&lt;")
            cues.append(f"{times}\n{escaped}\n\n")
        else:
            cues.append(f"{number}\n{times}\n{text}\n\n")
    return "".join(cues)


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
