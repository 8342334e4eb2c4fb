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
_NAME = re.compile(r"\s*([-\w.:]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


@dataclass(frozen=True)
class CallFormat:
    opener: str
    closer: str = ""
    arguments: str = "arguments"
    """Their key, beside `name`."""
    bare: bool = False
    """An answer that begins with a call needs no opener."""
    listed: bool = False
    """One opener is followed by a list of calls."""
    named: bool = False
    """A call is its name, `[ARGS]`, and its arguments."""

    @property
    def markers(self) -> list[str]:
        return [*filter(None, (self.opener, self.closer)), *(("[CALL_ID]", "[ARGS]") if self.named else ())]


HERMES = CallFormat("<tool_call>", "</tool_call>")  # also Qwen, SmolLM and Granite 4
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True)
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", named=True)
LLAMA = CallFormat("<|python_tag|>", arguments="parameters", bare=True)
FORMATS = (HERMES, MISTRAL, MISTRAL_NAMED, LLAMA)
PLAIN = CallFormat("<|tool_call|>", bare=True)
"""What a model of another family is made to write, where a call is forced."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


def short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters or digits."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class CallReader:
    """What only looks like a call, or is cut short, comes out as the text that it is."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form = form
        self._names = names
        self._between = re.compile(rf"^(?:[\s;]|{re.escape(form.closer or ';')})+")
        self._held = ""
        self._at_start = True
        """Of the answer, or just after a call."""
        self.count = 0

    def push(self, text: str) -> tuple[str, list[Call]]:
        self._held += text
        said, calls = "", list[Call]()
        while True:
            if self.count and self._at_start:
                self._held = self._between.sub("", self._held)
                if self._form.closer.startswith(self._held):
                    return said, calls
            before, body = self._split()
            said, self._held = said + before, self._held[len(before) :]
            self._at_start &= not before
            if body is None or (found := self._read(self._held[body:])) is None:
                return said, calls
            read, end = found[0], body + found[1]
            said, self._held, self._at_start = said + ("" if read else self._held[:end]), self._held[end:], bool(read)
            calls += read
            self.count += len(read)

    def rest(self) -> str:
        return "" if self.count and self._at_start and self._form.closer.startswith(self._held) else self._held

    def _split(self) -> tuple[str, int | None]:
        """The text that is surely no part of a call, and where in the remainder a call's body begins."""
        held, opener = self._held, self._form.opener
        if self._form.bare and self._at_start and held.lstrip().startswith("{"):
            return "", 0
        if (at := held.find(opener)) >= 0:
            before = held[:at].rstrip()
            return before, at + len(opener) - len(before)
        partly = next((size for size in range(len(opener) - 1, 0, -1) if held.endswith(opener[:size])), 0)
        return held[: len(held) - partly].rstrip(), None

    def _read(self, body: str) -> tuple[list[Call], int] | None:
        """The calls, or none if it is other JSON, and where they end. None while it may be incomplete."""
        name = _NAME.match(body) if self._form.named else None
        try:
            value, end = _decoder.raw_decode(body, name.end() if name else len(body) - len(body.lstrip()))
        except (ValueError, RecursionError):
            return None
        values = [{"name": name[1], "arguments": value}] if name else value if isinstance(value, list) else [value]
        try:
            return [self._call(item) for item in values], end
        except (ValueError, TypeError, KeyError, RecursionError):
            return [], end

    def _call(self, value: Any) -> Call:
        name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
            raise TypeError
        if self._form.bare and name not in self._names:
            raise KeyError(name)
        return Call(f"call_{secrets.token_hex(12)}", name, msgspec.json.encode(arguments).decode())
