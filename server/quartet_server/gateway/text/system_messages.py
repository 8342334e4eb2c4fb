"""System messages after the first, which agents send, and which many chat templates refuse or silently leave out."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from quartet_server.wire.errors import ServingError

Message = dict[str, Any]
"""A message as a chat template takes it."""

_MARK = secrets.token_hex(12)
_ANY_MARK = re.compile(rf"{_MARK}\.\d+\.")
_BREAK = "\n\n"


def fit_system_messages(messages: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """Returns the messages as they are if `render` shows every system message, or else folds the later ones in."""
    marks = {number: f"{_MARK}.{number}." for number, message in enumerate(messages) if message["role"] == "system"}
    if not marks.keys() - {0}:
        return messages
    try:
        text = render([_marked(message, marks.get(number)) for number, message in enumerate(messages)])
    except ServingError:
        text = ""
    return messages if set(marks.values()) <= set(_ANY_MARK.findall(text)) else _folded(messages)


def _marked(message: Message, mark: str | None) -> Message:
    if mark is None:
        return message
    return message | {"content": mark if isinstance(message["content"], str) else [{"type": "text", "text": mark}]}


def _folded(messages: list[Message]) -> list[Message]:
    """Joins each later system message to the message before it. After the assistant's, it begins the user's turn.

    Moved to the top, it would change the prompt's beginning and so defeat the prefix cache. As a turn of its own, it
    would break the alternation that some templates demand, and make others drop the thoughts of a loop of calls.
    """
    folded = messages[:1]
    begins_turn = False
    for message in messages[1:]:
        is_system = message["role"] == "system"
        last = folded[-1]
        if is_system and last["role"] == "assistant":
            folded.append(message | {"role": "user"})
            begins_turn = True
        elif is_system or (begins_turn and message["role"] == "user"):
            folded[-1] = last | {"content": _joined(last["content"], message["content"])}
            begins_turn = begins_turn and is_system
        else:
            folded.append(message)
            begins_turn = False
    return folded


def _joined(first: Any, second: Any) -> Any:
    """Takes two texts, or two lists of parts. Texts that meet become one, since some templates show only one."""
    if isinstance(first, str):
        return first + _BREAK + second
    if first[-1]["type"] == second[0]["type"] == "text":
        return [*first[:-1], {"type": "text", "text": first[-1]["text"] + _BREAK + second[0]["text"]}, *second[1:]]
    return first + second
