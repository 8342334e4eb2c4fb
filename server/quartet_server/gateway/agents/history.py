"""From a flat run of texts, thoughts, calls and results to the messages that chat templates take."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from quartet_server.gateway.text.conversation import ChatMessage, MediaFile, PastCall, Text

Part = Text | MediaFile
Role = Literal["system", "user", "assistant", "tool"]

_BREAK = "\n\n"


@dataclass
class _Turn:
    role: Role
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)
    answers_call: str | None = None


class History:
    """Collects a conversation in its own order, so that each turn's prompt extends the last one's.

    What one role says in a row becomes one message, since many templates take one system message, and then only turns
    that alternate.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: Role, parts: Iterable[Part]) -> None:
        self._turn_of(role).parts.extend(parts)

    def think(self, thought: str) -> None:
        if thought:
            self._turn_of("assistant").thoughts.append(thought)

    def call(self, call: PastCall) -> None:
        self._turn_of("assistant").calls.append(call)

    def give_result(self, call_id: str, parts: Iterable[Part]) -> None:
        self._turns.append(_Turn("tool", list(parts), answers_call=call_id))

    def messages(self) -> list[ChatMessage]:
        return [
            ChatMessage(
                role=turn.role,
                parts=_joined(turn.parts),
                tool_calls=turn.calls,
                tool_call_id=turn.answers_call,
                reasoning=_BREAK.join(turn.thoughts) or None,
            )
            for turn in self._turns
        ]

    def _turn_of(self, role: Role) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _joined(parts: list[Part]) -> list[Part]:
    """Makes paragraphs of neighbouring texts. Some templates would run them together, and some show only the first."""
    joined: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, Text)):
        if is_text:
            joined.append(Text(_BREAK.join(part.text for part in run if isinstance(part, Text) and part.text)))
        else:
            joined.extend(run)
    return joined or [Text("")]
