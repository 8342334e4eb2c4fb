"""What comes out of the chat and completion pipelines. A dialect gives these events its own shape.

An answer is a stream of `ChoiceEvents`, with the choices interleaved, and then one `Usage`.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

from quartet_server.gateway.text.logprobs import TokenLogprob


@dataclass(slots=True)
class TextDelta:
    """The tokens of one decode step, and the text that can be given out now.

    Text that may yet become a stop string, a tool call or another character is held back, so the text may be empty,
    or may come from earlier tokens.
    """

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]


@dataclass(slots=True)
class ReasoningDelta:
    """More of the model's thought, which is no part of its answer."""

    text: str


@dataclass(slots=True)
class CallStart:
    """A tool call has begun. It comes only with `ToolOptions.stream_arguments`.

    `ArgumentsDelta`s follow, and then the `ToolCallDelta` with the same id. If a `Finish` comes in place of that, the
    call was broken or cut short, and is not to be run.
    """

    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the open call's arguments. Joined, these are the `arguments` of its `ToolCallDelta`."""

    text: str


@dataclass(slots=True)
class ToolCallDelta:
    """A whole tool call."""

    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(slots=True)
class AudioDelta:
    """The next bytes of a spoken answer's sound file, which may be none."""

    data: bytes


@dataclass(slots=True)
class SpokenText:
    """The text whose sound comes next. Joined, these are the answer's text. They come only with live speech."""

    text: str


@dataclass(slots=True)
class Finish:
    """A choice's last event."""

    reason: Literal["stop", "length", "tool_calls"]
    speech_capped: bool = False
    """Some of its speech was cut off at the length that the text allows."""
    stop_string: str | None = None
    """The request's stop string that ended it."""


ChoiceEvent = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta | ToolCallDelta | AudioDelta | SpokenText | Finish

ChoiceStream = AsyncGenerator[list[ChoiceEvent], None]
"""One choice's events, in the batches that `ChoiceEvents` describes. Closing it ends its work in every pod."""


@dataclass(slots=True)
class ChoiceEvents:
    """The events of one choice that came about together, so that a dialect can send them in one write."""

    index: int
    events: list[ChoiceEvent]
    """They are in the order in which they were written, with any `Finish` last. A `TextDelta` may have no text."""


@dataclass(frozen=True)
class Usage:
    """The tokens of all the prompts and all their choices."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    """Those of the completion's tokens that are thought."""
