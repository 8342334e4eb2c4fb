"""How model families write tool calls, and reading those out of an answer as it arrives."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

_decoder = json.JSONDecoder(strict=False)  # models put real line breaks in strings
_NAME_BEFORE_ARGUMENTS = re.compile(r"\s*([-\w.:]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


@dataclass(frozen=True)
class CallFormat:
    """How a family writes a call. Unless it is `named`, a call is a JSON object with a name and arguments."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False
    """An answer that begins with a call needs no opener."""
    listed: bool = False
    """One opener is followed by a list of calls."""
    named: bool = False
    """A call is its name, `[ARGS]`, and its arguments."""

    @property
    def markers(self) -> list[str]:
        """The texts around and inside a call, which a tokenizer may have as special tokens."""
        markers = [self.opener]
        if self.closer:
            markers.append(self.closer)
        if self.named:
            markers += ["[CALL_ID]", "[ARGS]"]
        return markers


HERMES = CallFormat("<tool_call>", "</tool_call>")  # also Qwen, SmolLM and Granite 4
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True)
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", named=True)
LLAMA = CallFormat("<|python_tag|>", arguments_key="parameters", bare=True)
FORMATS = (HERMES, MISTRAL, MISTRAL_NAMED, LLAMA)
PLAIN = CallFormat("<|tool_call|>", bare=True)
"""A model of any other family is made to write this format, where a call is forced."""


class ParsedCall(NamedTuple):
    """A whole call that was read out of an answer."""

    id: str
    name: str
    arguments: str
    """A JSON object."""


def short_id(call_id: str) -> str:
    """Returns an id of nine letters or digits, which is all that Mistral's templates take."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class ToolCallParser:
    """Splits an answer into text and calls. What only looks like a call, or is cut short, comes out as text."""

    def __init__(self, call_format: CallFormat, tool_names: Collection[str]) -> None:
        self._format = call_format
        self._tool_names = tool_names
        self._separators = re.compile(rf"^(?:[\s;]|{re.escape(call_format.closer or ';')})+")
        self._held = ""
        """The text that may yet turn out to be part of a call."""
        self._at_boundary = True
        """No text has been given out since the answer began, or since its last call."""
        self.call_count = 0

    def push(self, text: str) -> tuple[str, list[ParsedCall]]:
        """Takes the answer's next text, and returns the text and the calls that are now certain."""
        self._held += text
        plain = ""
        calls: list[ParsedCall] = []
        while True:
            if self._follows_call():
                self._held = self._separators.sub("", self._held)
                if self._format.closer.startswith(self._held):
                    return plain, calls
            before_call, body_start = self._find_call()
            plain += before_call
            self._held = self._held[len(before_call) :]
            if before_call:
                self._at_boundary = False
            if body_start is None:
                return plain, calls
            parsed = self._parse_body(self._held[body_start:])
            if parsed is None:
                return plain, calls
            new_calls, body_length = parsed
            end = body_start + body_length
            if not new_calls:
                plain += self._held[:end]
            self._held = self._held[end:]
            self._at_boundary = bool(new_calls)
            calls += new_calls
            self.call_count += len(new_calls)

    def rest(self) -> str:
        """Returns what was held back, once the answer has ended. Part of a last call's closer is dropped."""
        if self._follows_call() and self._format.closer.startswith(self._held):
            return ""
        return self._held

    def _follows_call(self) -> bool:
        return self.call_count > 0 and self._at_boundary

    def _find_call(self) -> tuple[str, int | None]:
        """Returns the held text that is surely no part of a call, and where in the remainder a call's body begins."""
        held = self._held
        opener = self._format.opener
        if self._format.bare and self._at_boundary and held.lstrip().startswith("{"):
            return "", 0
        opener_start = held.find(opener)
        if opener_start >= 0:
            before_call = held[:opener_start].rstrip()
            return before_call, opener_start + len(opener) - len(before_call)
        partial_opener = next((size for size in range(len(opener) - 1, 0, -1) if held.endswith(opener[:size])), 0)
        return held[: len(held) - partial_opener].rstrip(), None

    def _parse_body(self, body: str) -> tuple[list[ParsedCall], int] | None:
        """Returns the calls at the start of `body` and their length, or None while they may be incomplete.

        JSON that is complete but is no call gives an empty list.
        """
        name = _NAME_BEFORE_ARGUMENTS.match(body) if self._format.named else None
        json_start = name.end() if name else len(body) - len(body.lstrip())
        try:
            value, end = _decoder.raw_decode(body, json_start)
        except (ValueError, RecursionError):
            return None
        if name:
            value = {"name": name[1], "arguments": value}
        items = value if isinstance(value, list) else [value]
        try:
            return [self._as_call(item) for item in items], end
        except (ValueError, TypeError, KeyError, RecursionError):
            return [], end

    def _as_call(self, value: Any) -> ParsedCall:
        """Raises one of the errors that `_parse_body` catches if the JSON value is no call."""
        name = value["name"]
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
            raise TypeError
        if self._format.bare and name not in self._tool_names:  # with no opener, only the name tells it from an answer
            raise KeyError(name)
        return ParsedCall(f"call_{secrets.token_hex(12)}", name, msgspec.json.encode(arguments).decode())
