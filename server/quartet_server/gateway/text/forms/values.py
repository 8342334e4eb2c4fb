"""Reads the values of a call's arguments: as JSON, as Python's or Gemma's literals, or as bare text."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import regex

from quartet_server.gateway.text.conversation import Schema
from quartet_server.gateway.text.forms.cursor import Cursor, Waiting
from quartet_server.gateway.text.forms.description import json_type
from quartet_server.gateway.text.forms.phrases import SPACE

MAX_DEPTH = 100
_MOST_LITERAL_CHARACTERS = 1 << 16

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR = r"(?i:true|false|null|none)|-?(?:0|[1-9][0-9]{0,308})(?:\.[0-9]{1,64})?(?:[eE][-+]?[0-9]{1,3})?"
_STRUCTURE = regex.compile(r'["\\{}\[\]\x00-\x1f]')
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"""\\(?:u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|U{_HEX}{{8}}|["'\\/bfnrt])"""


class MalformedCallError(Exception):
    """What began as a call is none."""


def read_json(cursor: Cursor, give: Callable[[str], object]) -> Waiting[None]:
    """Reads up to the end of the JSON object that the text goes on with.

    Models put real line breaks in strings, which are given out as escapes. Nothing else is checked.
    """
    depth = 0
    in_string = False
    escaped_place = -1
    while True:
        text = cursor.unread
        given = 0
        for sign in _STRUCTURE.finditer(text):
            place, character = sign.start(), sign[0]
            if place == escaped_place:
                continue
            if character == '"':
                in_string = not in_string
            elif in_string and character == "\\":
                escaped_place = place + 1
            elif in_string and character < " ":
                give(text[given:place] + json.dumps(character)[1:-1])
                given = place + 1
            elif not in_string and character in "{}[]":
                depth += 1 if character in "{[" else -1
                if depth > MAX_DEPTH or depth == 0:
                    give(cursor.take(place + 1)[given:])
                    if depth:
                        raise MalformedCallError
                    return
        give(cursor.take(len(text))[given:])
        escaped_place = 0 if escaped_place == len(text) else -1
        if cursor.has_ended:
            raise MalformedCallError
        yield


def read_literal(cursor: Cursor, quote: str | None, depth: int = 0) -> Waiting[Any]:
    """Reads a value as JSON or Python writes it. Keys may be bare, and a string may stand between `quote`s as it is."""
    own_quote = f"{regex.escape(quote)}|" if quote and len(quote) > 1 else ""
    start = yield from cursor.match(rf"""{SPACE}({own_quote}["'\[{{]|{_SCALAR})""")
    if not start or depth > MAX_DEPTH:
        raise MalformedCallError
    if start[1] in ('"', "'", quote):
        return (yield from _read_string(cursor, start[1], is_outermost=not depth))
    if start[1] not in "[{":
        return _CONSTANTS[start[1].lower()] if start[1].lower() in _CONSTANTS else json.loads(start[1])
    items: list[Any] = []
    end = r"\]" if start[1] == "[" else r"\}"
    while not (yield from cursor.match(SPACE + end)):
        if start[1] == "{":
            bare_key = yield from cursor.match(rf"""{SPACE}([^\s"'<:,{{}}\[\]][^<:,{{}}]{{0,255}}+){SPACE}:""")
            key = bare_key[1].rstrip() if bare_key else (yield from read_literal(cursor, quote, depth + 1))
            if not isinstance(key, str) or not (bare_key or (yield from cursor.match(SPACE + ":"))):
                raise MalformedCallError
            items.append((key, (yield from read_literal(cursor, quote, depth + 1))))
        else:
            items.append((yield from read_literal(cursor, quote, depth + 1)))
        if not (yield from cursor.match(f"{SPACE}(?:,|(?={end}))")):
            raise MalformedCallError
    return items if start[1] == "[" else dict(items)


def _read_string(cursor: Cursor, quote: str, is_outermost: bool) -> Waiting[str]:
    """Some templates do not escape an argument's own quotes. So there a quote ends it only before a comma or a `)`."""
    pieces: list[str] = []
    if len(quote) > 1:
        if not (yield from cursor.until(regex.escape(quote), pieces.append)):
            raise MalformedCallError
        return "".join(pieces)
    follower = rf"(?={SPACE}(?:,{SPACE}(?:[-\w.]{{1,128}}+{SPACE}[=:]|\))|[)}}]))" if is_outermost else ""
    while found := (yield from cursor.until(f"{_ESCAPE}|{quote}{follower}", pieces.append)):
        if found[0] == quote:
            return "".join(pieces)
        pieces.append(_unescaped(found[0]))
    raise MalformedCallError


def _unescaped(escape: str) -> str:
    if escape[1] in "xU":
        return chr(min(int(escape[2:], 16), 0x10FFFF))
    return "'" if escape[1] == "'" else str(json.loads(f'"{escape}"'))


def allowed_types(schema: Any, root: Schema, visited: set[int] | None = None) -> set[str]:
    """Returns the JSON types that a schema allows, as far as it says. It is empty if the schema names none."""
    visited = set() if visited is None else visited
    if not isinstance(schema, dict) or id(schema) in visited or len(visited) > MAX_DEPTH:
        return set()
    visited.add(id(schema))
    named = schema.get("type")
    if named:
        return {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return set(map(json_type, values))
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in _as_list(schema.get(key))]
    return {name for option in (*options, resolved(schema, root)) for name in allowed_types(option, root, visited)}


def resolved(schema: Schema, root: Schema) -> Any:
    """Returns the part of `root` that a schema's `$ref` names, or the schema itself."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#")):
        return schema
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def typed(text: str, types: set[str]) -> Any:
    """Returns the value that a bare text stands for. It stays a string if it is no value of another allowed type."""
    with suppress(ValueError, RecursionError):  # the usual case, and far quicker
        return _fitting(json.loads(text), text, types)
    if len(text) > _MOST_LITERAL_CHARACTERS:
        return text
    cursor = Cursor()
    cursor.unread = f"[{text}]"
    cursor.has_ended = True
    try:
        values = _parsed(cursor)
    except MalformedCallError:
        return text
    return _fitting(values[0], text, types) if len(values) == 1 and not cursor.unread else text


def _fitting(value: Any, text: str, types: set[str]) -> Any:
    kind = json_type(value)
    if kind == "number" and not math.isfinite(value):
        return text
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (fits or "string" not in types) else text


def _parsed(cursor: Cursor) -> Any:
    try:
        next(read_literal(cursor, None))
    except StopIteration as done:
        return done.value
    raise AssertionError("A text that has ended is not waited for.")
