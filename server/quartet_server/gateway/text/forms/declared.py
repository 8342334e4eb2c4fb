"""Writes example thoughts and calls in the form that a checkpoint's `response_template` declares.

transformers reads answers by its patterns. Here each pattern is turned round into a text that it matches, and the
form is learnt from such texts as it is from a chat template's. So a checkpoint's patterns never run in a gateway.
"""

import json
import re
from collections.abc import Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import msgspec

from quartet_server.gateway.text.forms.description import ThoughtForm
from quartet_server.gateway.text.forms.examples import ExampleCall
from quartet_server.gateway.text.forms.history import THOUGHT_FIELDS
from quartet_server.gateway.text.forms.phrases import phrase, stripped

_LONGEST_EXAMPLE = 1000
_CLASS_EXAMPLES = {"CATEGORY_SPACE": " ", "CATEGORY_DIGIT": "0"}


class Region(msgspec.Struct):
    """A field of a `response_template`. Its methods raise `ValueError` where they cannot follow it."""

    open: str | list[str] = ""
    open_pattern: str = ""
    close: str | list[str] = ""
    close_pattern: str = ""
    content: str = "text"
    content_args: dict[str, Any] = {}
    transform: dict[str, Any] = {}
    transform_each: bool = False

    def opener(self, groups: Mapping[str, str] = {}) -> str:
        return _anchor(self.open, self.open_pattern, groups)

    def closer(self) -> str:
        return _anchor(self.close, self.close_pattern, {})

    def write(self, *calls: ExampleCall) -> str:
        """Returns what a model writes for these calls."""
        if self.content == "python-call-list":
            written = (f"{name}({', '.join(f'{k}={v!r}' for k, v in given.items())})" for name, given in calls)
            return f"{self.opener()}[{', '.join(written)}]{self.closer()}"
        name_place = self._place_of("name")
        if f"(?P<{name_place}>" in self.open_pattern:
            return "".join(self.opener({name_place: name}) + self._body(given) + self.closer() for name, given in calls)
        objects = [{name_place: name, self._place_of("arguments"): given} for name, given in calls]
        bodies = [objects] if self.transform_each else objects
        return "".join(self.opener() + self._body(body) + self.closer() for body in bodies)

    def _place_of(self, part: str) -> str:
        """Returns the key or the group that the transform takes a call's name, or its arguments, from."""
        function = self.transform.get("function")
        placeholder = function.get(part, part) if isinstance(function, dict) else part
        return str(placeholder).strip("{}").rpartition(".")[2]

    def _body(self, value: Any) -> str:
        if self.content == "json":
            return self._json(value)
        if self.content != "xml-inline" or not isinstance(value, Mapping):
            raise ValueError(self.content)
        texts = {key: item if isinstance(item, str) else json.dumps(item) for key, item in value.items()}
        pattern = str(self.content_args.get("tag_pattern"))
        return "".join(_matched_by(pattern, {"key": key, "value": text}) for key, text in texts.items())

    def _json(self, value: Any) -> str:
        """Writes JSON, with the bare keys and the marks around strings that some models have."""
        marks = self.content_args.get("string_delims")
        if isinstance(value, str) and marks:
            return value.join(marks[0])
        if isinstance(value, list):
            return f"[{','.join(map(self._json, value))}]"
        if isinstance(value, Mapping):
            write_key = str if self.content_args.get("unquoted_keys") else self._json
            return "{" + ",".join(f"{write_key(key)}:{self._json(item)}" for key, item in value.items()) + "}"
        return json.dumps(value)


class ResponseTemplate(msgspec.Struct):
    fields: dict[str, Region] = {}

    @classmethod
    def of(cls, declared: object) -> "ResponseTemplate":
        """One that is not understood declares nothing, and leaves the form to the chat template."""
        try:
            return msgspec.convert(declared, cls)
        except msgspec.ValidationError:
            return cls()

    @property
    def calls(self) -> Region | None:
        return self.fields.get("tool_calls")

    def thought(self) -> ThoughtForm | None:
        region = next((self.fields[name] for name in THOUGHT_FIELDS if name in self.fields), Region())
        try:
            opener, closer = phrase(region.opener()), phrase(region.closer())
        except ValueError:
            return None
        return ThoughtForm(opener, closer) if stripped(opener) and stripped(closer) else None


def _anchor(literals: str | list[str], pattern: str, groups: Mapping[str, str]) -> str:
    if pattern:
        return _matched_by(pattern, groups)
    return literals if isinstance(literals, str) else "".join(literals[:1])


def _matched_by(pattern: str, groups: Mapping[str, str]) -> str:
    """Returns a shortest text that a pattern matches, with these texts in its named groups."""
    try:
        parsed = _parser.parse(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(pattern) from error
    filled = {number: groups[name] for name, number in parsed.state.groupdict.items() if name in groups}

    def example(nodes: Any) -> str:
        text = "".join(example_of(str(kind), argument) for kind, argument in nodes)
        if len(text) > _LONGEST_EXAMPLE:
            raise ValueError(pattern)
        return text

    def example_of(kind: str, argument: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(argument)
            case "SUBPATTERN":
                return filled[argument[0]] if argument[0] in filled else example(argument[3])
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return example(argument[2]) * min(int(argument[0]), _LONGEST_EXAMPLE + 1)
            case "BRANCH":
                return example(argument[1][0])
            case "IN":
                return example(argument[:1])
            case "CATEGORY":
                return _CLASS_EXAMPLES.get(str(argument), "a")
            case "RANGE":
                return chr(argument[0])
            case "AT" | "ASSERT" | "ASSERT_NOT":
                return ""
            case "ANY" | "NEGATE" | "NOT_LITERAL":
                return "a"
        raise ValueError(pattern)

    return example(parsed)
