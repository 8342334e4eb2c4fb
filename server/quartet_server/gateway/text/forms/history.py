"""Gives a chat template an assistant's earlier thought and calls, in the way that it takes them."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from quartet_server.gateway.text.forms.description import (
    ARGUMENTS_AS_TEXT,
    NEEDS_SHORT_IDS,
    NEEDS_THOUGHT,
    THOUGHT_AS_PART,
    THOUGHT_OR_TEXT,
)

THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them


def assistant_fields(
    quirks: Collection[str], content: Any, thought: str | None, calls: Sequence[tuple[str, str, Any]]
) -> dict[str, Any]:
    """Returns the fields of a message with this content, thought and calls. A call is an id, a name and arguments."""
    fields: dict[str, Any] = {}
    if calls:
        fields["tool_calls"] = [_call(quirks, *call) for call in calls]
    has_text = any(part.get("text") for part in content) if isinstance(content, list) else bool(content)
    if calls and has_text and THOUGHT_OR_TEXT in quirks:
        return fields
    if thought and THOUGHT_AS_PART in quirks:
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        fields["content"] = [{"type": "thinking", "thinking": thought}, *parts]
    elif thought or NEEDS_THOUGHT in quirks:
        fields |= dict.fromkeys(THOUGHT_FIELDS, thought or "")
    return fields


def _call(quirks: Collection[str], call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    if ARGUMENTS_AS_TEXT in quirks and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"id": shown_id(quirks, call_id), "type": "function", "function": {"name": name, "arguments": arguments}}


def shown_id(quirks: Collection[str], call_id: str) -> str:
    if NEEDS_SHORT_IDS not in quirks or re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
