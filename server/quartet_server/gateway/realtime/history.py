"""The items of a conversation, and the messages that a model is shown for them."""

import math
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from quartet_server.gateway.agents.history import History
from quartet_server.gateway.text.conversation import ChatMessage, Image, PastCall, Recording, Text
from quartet_server.wire.errors import ServingError

MAX_ITEMS = 4096
ROOT = "root"

_ITEM_BYTES = 1 << 10

Status = Literal["in_progress", "completed", "incomplete"]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(eq=False)
class Utterance:
    """What a user has said. Its sound is let go once the model can be given its transcript in its place."""

    recording: bytes | None
    """A WAV file."""
    transcript: str | None = None


class Clause(NamedTuple):
    start_ms: float
    text: str


@dataclass(eq=False)
class Speech:
    """What the assistant has said aloud, and how much of that was heard."""

    clauses: list[Clause] = field(default_factory=list)
    length_ms: float = 0
    heard_ms: float = math.inf

    @property
    def text(self) -> str:
        """The text as far as it was heard. Within a clause, its characters are taken to be evenly spaced in time."""
        ends = [*(clause.start_ms for clause in self.clauses[1:]), self.length_ms]
        heard = []
        for (start_ms, text), end_ms in zip(self.clauses, ends, strict=False):
            if self.heard_ms >= end_ms:
                heard.append(text)
                continue
            count = int(len(text) * max(0, self.heard_ms - start_ms) / (end_ms - start_ms or 1))
            has_spaces = " " in text.strip() or text.isascii()
            heard.append(text[: count + 1].rpartition(" ")[0] if has_spaces else text[:count])
            return "".join(heard).rstrip()
        return "".join(heard)


Part = Text | Image | Utterance | Speech


@dataclass(eq=False)
class Item:
    """A message, a function's call, or its output. Which of the later fields it uses depends on its type."""

    type: Literal["message", "function_call", "function_call_output"]
    id: str = field(default_factory=lambda: new_id("item"))
    status: Status = "completed"
    role: Literal["system", "user", "assistant"] = "user"
    parts: list[Part] = field(default_factory=list)
    thought: str = ""
    call_id: str = ""
    name: str = ""
    text: str = ""
    """A call's arguments, or the output."""
    is_forgotten: bool = False
    """The model is no longer shown it, for lack of context."""
    was_read: bool = False
    """The model has begun an answer to a prompt that held it, so its images are sound."""

    @property
    def utterances(self) -> list[Utterance]:
        return [part for part in self.parts if isinstance(part, Utterance)]

    @property
    def files(self) -> list[bytes]:
        recordings = (utterance.recording for utterance in self.utterances)
        return [*(part.data for part in self.parts if isinstance(part, Image)), *filter(None, recordings)]

    @property
    def size(self) -> int:
        texts = [self.text, self.thought, *(part.text for part in self.parts if isinstance(part, Text | Speech))]
        return _ITEM_BYTES * (1 + len(self.parts)) + sum(map(sys.getsizeof, texts)) + sum(map(len, self.files))

    @property
    def has_no_words(self) -> bool:
        return all(utterance.transcript == "" and not utterance.recording for utterance in self.utterances)

    def forget(self) -> None:
        self.is_forgotten = True
        self.drop_images()
        for utterance in self.utterances:
            utterance.recording = None

    def drop_images(self) -> None:
        self.parts = [part for part in self.parts if not isinstance(part, Image)]

    def to_wire(self) -> dict[str, Any]:
        """Sound and images are not sent back."""
        item = {"id": self.id, "object": "realtime.item", "type": self.type, "status": self.status}
        if self.type == "function_call":
            return item | {"call_id": self.call_id, "name": self.name, "arguments": self.text}
        if self.type == "function_call_output":
            return item | {"call_id": self.call_id, "output": self.text}
        return item | {"role": self.role, "content": [self._part_to_wire(part) for part in self.parts]}

    def _part_to_wire(self, part: Part) -> dict[str, Any]:
        match part:
            case Text():
                return {"type": "output_text" if self.role == "assistant" else "input_text", "text": part.text}
            case Image():
                return {"type": "input_image", "detail": part.detail or "auto"}
            case Utterance():
                return {"type": "input_audio", "transcript": part.transcript}
            case Speech():
                return {"type": "output_audio", "transcript": part.text}


class Items:
    """A conversation's items, in order."""

    def __init__(self) -> None:
        self._items: list[Item] = []

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    @property
    def awaits_an_answer_to_a_call(self) -> bool:
        return bool(self._items) and self._items[-1].type != "message"

    def find(self, item_id: str, param: str = "item_id", code: str = "item_not_found") -> Item:
        item = next((item for item in self._items if item.id == item_id), None)
        if item is None:
            raise ServingError(400, f'The conversation has no item "{item_id}".', code=code, param=param)
        return item

    def previous_id(self, item: Item) -> str | None:
        index = self._items.index(item) if item in self._items else 0
        return self._items[index - 1].id if index else None

    def insert(self, item: Item, after: str | None = None) -> None:
        """Puts the item after the one with this id, or first for `ROOT`, or else last."""
        if len(self._items) >= MAX_ITEMS:
            message = f"The conversation has the limit of {MAX_ITEMS} items. Delete some, or begin another session."
            raise ServingError(400, message, code="conversation_too_long")
        if any(other.id == item.id for other in self._items):
            message = f'The conversation already has an item "{item.id}".'
            raise ServingError(400, message, code="item_create_duplicate_item_id", param="item.id")
        if after is None:
            self._items.append(item)
        else:
            self._items.insert(
                0 if after == ROOT else self._items.index(self.find(after, "previous_item_id")) + 1, item
            )

    def remove(self, item: Item) -> None:
        self._items.remove(item)


def oldest_turns(items: Sequence[Item], kept_share: float) -> list[Item]:
    """Returns the items to hide from the model when it has no room for them all. The last turn is never among them.

    Many go at once, since the prefix cache then has nothing of the prompt.
    """
    shown = [item for item in items if not item.is_forgotten and item.role != "system"]
    starts = [index for index, item in enumerate(shown) if index and item.type == "message" and item.role == "user"]
    least = (1 - kept_share) * len(shown)
    return shown[: next((start for start in starts if start >= least), starts[-1])] if starts else []


def to_messages(instructions: str, items: Iterable[Item]) -> list[ChatMessage]:
    history = History()
    if instructions:
        history.say("system", [Text(instructions)])
    for item in items:
        if item.is_forgotten:
            continue
        if item.type == "function_call_output":
            history.give_result(item.call_id, [Text(item.text)])
            continue
        history.think(item.thought)
        if item.type == "function_call":
            history.call(PastCall(item.call_id, item.name, item.text))
        elif parts := [part for part in map(_shown, item.parts) if part != Text("")]:
            history.say(item.role, parts)
    if not any(message.role == "user" for message in history.messages()):  # as for a greeting. Templates want one.
        history.say("user", [])
    return history.messages()


def _shown(part: Part) -> Text | Image | Recording:
    if isinstance(part, Utterance):
        return Recording(part.recording) if part.recording else Text(part.transcript or "")
    return Text(part.text) if isinstance(part, Speech) else part
