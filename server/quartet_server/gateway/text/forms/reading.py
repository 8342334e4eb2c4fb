"""Splits what follows an answer's thought into text and tool calls, as it arrives."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import regex

from quartet_server.gateway.text.conversation import ToolOptions
from quartet_server.gateway.text.forms.cursor import Cursor, Match, Waiting
from quartet_server.gateway.text.forms.description import (
    AnswerForm,
    CallForm,
    CallObject,
    JsonArguments,
    ListedArguments,
)
from quartet_server.gateway.text.forms.phrases import SPACE, Blank, Phrase, is_space, pattern_of, stripped
from quartet_server.gateway.text.forms.values import MalformedCallError, allowed_types, read_json, read_literal, typed

_NAME = f"{SPACE}(?P<name>{Blank.NAME.value})"
_KEY = r"""(?P<key>[^\s<>"=:(){},][^\n<>"=(){},]{0,255}?)"""
_NO_MATCH = "(?!)"


@dataclass(frozen=True)
class Call:
    """A tool call. Until it is whole, its `arguments` are None."""

    id: str
    name: str
    arguments: str | None = None
    """A JSON object."""


@dataclass(frozen=True)
class Arguments:
    """More of the arguments of the call that has begun."""

    text: str


@dataclass(frozen=True)
class Thought:
    """More of a thought that comes after the answer has begun."""

    text: str


Piece = str | Call | Arguments | Thought


class AnswerReader:
    """What only looks like a call, or is cut short, comes out as text.

    With `stream_arguments` a call is given out as it begins. If it then breaks, `is_broken` is set and nothing follows.
    """

    def __init__(self, form: AnswerForm, tools: ToolOptions) -> None:
        self.call_count = 0
        self.is_broken = False
        self._form = form
        self._tools = tools
        self._schemas = {tool.name: tool.parameters or {} for tool in tools.allowed}
        self._pieces: list[Piece] = []
        self._open_call: Call | None = None
        self._arguments: list[str] = []
        self._cursor = Cursor()
        self._reading = self._read(form.calls if tools.shown else None)

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        """Takes the answer's next text, and returns the pieces that are now certain."""
        self._cursor.unread += text
        self._cursor.has_ended = is_last
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _read(self, calls: CallForm | None) -> Waiting[None]:
        cursor = self._cursor
        heads = _Heads.of(calls)
        head = yield from cursor.match(heads.at_start)
        while not self.is_broken:
            if not head:
                yield from self._pass_text_opener()
            elif calls and (yield from self._read_call_or_text(calls, head)):
                head = yield from cursor.match(heads.after_call)
                if not head:
                    yield from cursor.match(pattern_of(calls.closer, optional=True) + rf"(?:{SPACE};)?{SPACE}")
                    head = yield from cursor.match(heads.at_start)
                continue
            if self.is_broken:
                return
            found = yield from cursor.until(f"{heads.in_text}|(?P<end>{self._text_end})", self._give)
            if not found:
                return
            head = found if found["end"] is None else (yield from cursor.match(heads.at_start))

    def _give(self, piece: Piece) -> None:
        self._pieces.append(piece)

    @property
    def _text_end(self) -> str:
        """Where text has marks of its own, an answer is several messages, and a thought's closer begins the next."""
        form = self._form
        if not form.text_opener:
            return _NO_MATCH
        ends = [form.thought.closer if form.thought else (), form.text_closer]
        return "|".join(pattern_of(end) for end in ends if stripped(end)) or _NO_MATCH

    def _pass_text_opener(self) -> Waiting[None]:
        form = self._form
        if not form.text_opener:
            return
        while form.thought and (yield from self._cursor.match(pattern_of(form.thought.opener))):
            yield from self._cursor.until(pattern_of(form.thought.closer), lambda text: self._give(Thought(text)))
        # gpt-oss also writes text in other channels than the one that its template has.
        yield from self._cursor.match(pattern_of(form.text_opener).replace("final", r"\w{1,16}+"))

    def _read_call_or_text(self, calls: CallForm, head: Match) -> Waiting[bool]:
        """Reads what follows a head, and tells whether that was a call."""
        self._cursor.record(head[0])
        self._arguments = []
        is_marked = head["marked"] is not None
        try:
            if isinstance(calls.call, CallObject):
                name = yield from self._read_object(calls.call, is_marked)
            else:
                name = head["name"]
                self._begin(name, is_marked)
                if isinstance(calls.call, JsonArguments):
                    yield from read_json(self._cursor, self._add_arguments)
                else:
                    yield from self._read_listed(calls, calls.call, self._schemas.get(name, {}))
            self._finish(name)
        except MalformedCallError:
            text = self._cursor.stop_recording()
            self.is_broken = self._open_call is not None
            if not self.is_broken:
                self._pieces.append(text)
            return False
        self._cursor.stop_recording()
        return True

    def _begin(self, name: object, is_marked: bool) -> None:
        """A marked call to a tool that does not exist is given to the client, which can tell the model so."""
        is_any_allowed = is_marked and self._tools.allowed_names is None
        if not (isinstance(name, str) and name.isprintable() and (name in self._schemas or is_any_allowed)):
            raise MalformedCallError
        if self._tools.stream_arguments:
            self._open_call = Call(_new_id(), name)
            self._pieces.append(self._open_call)

    def _add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        if self._open_call and text:
            self._pieces.append(Arguments(text))

    def _finish(self, name: str) -> None:
        text = "".join(self._arguments)
        try:
            compact = msgspec.json.encode(msgspec.json.decode(text, type=dict[str, Any])).decode()
        except (ValueError, RecursionError):
            raise MalformedCallError from None
        self._pieces.append(Call(self._open_call.id, name, text) if self._open_call else Call(_new_id(), name, compact))
        self._open_call = None
        self.call_count += 1

    def _read_object(self, form: CallObject, is_marked: bool) -> Waiting[str]:
        """Reads the arguments as they come if the name is before them, and otherwise the whole object first."""
        cursor = self._cursor
        scalar = rf'{SPACE}"\w{{1,32}}"{SPACE}:{SPACE}"[-\w]{{0,64}}"{SPACE}'
        key = rf'{SPACE},{SPACE}"(?:{form.arguments_key}|arguments|parameters)"' if form.name_key else ""
        name_key = rf'(?:{scalar},){{0,2}}?{SPACE}"{form.name_key}"{SPACE}:' if form.name_key else ""
        start = yield from cursor.match(rf'\{{{name_key}{SPACE}"{_NAME}"{key}{SPACE}:{SPACE}(?=\{{)')
        if start:
            self._begin(start["name"], is_marked)
            yield from read_json(cursor, self._add_arguments)
            if not (yield from cursor.match(rf"(?:{SPACE},{scalar}){{0,2}}{SPACE}\}}")):
                raise MalformedCallError
            return str(start["name"])
        pieces: list[str] = []
        yield from read_json(cursor, pieces.append)
        try:
            call = json.loads("".join(pieces))
            name = call[form.name_key]
            keys = (form.arguments_key, "arguments", "parameters")
            arguments: object = next((call[key] for key in keys if key in call), {})
        except (ValueError, KeyError):
            raise MalformedCallError from None
        self._begin(name, is_marked)
        self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return str(name)

    def _read_listed(self, calls: CallForm, form: ListedArguments, schema: dict[str, Any]) -> Waiting[None]:
        cursor = self._cursor
        end = f"(?={pattern_of(stripped(calls.closer)[:1])})"
        string_start = pattern_of(form.before_value["string"])
        other_starts = {pattern_of(atoms) for atoms in form.before_value.values()} - {string_start}
        value_start = "|".join([f"(?P<string>{string_start})", *sorted(other_starts)])
        key_start = pattern_of(form.separator, optional=True) + pattern_of(form.before_key)
        properties = schema.get("properties")
        lead = "{"
        while entry := (yield from cursor.match(f"{key_start}{SPACE}{_KEY}(?:{value_start})")):
            self._add_arguments(f"{lead}{_json(entry['key'])}: ")
            lead = ", "
            if form.quote is not None:
                self._add_arguments(_json((yield from read_literal(cursor, form.quote))))
                yield from cursor.match(pattern_of(form.after_value))
                continue
            types = allowed_types(properties.get(entry["key"]) if isinstance(properties, dict) else None, schema)
            if other_starts:  # the model says whether it is a string
                types = {"string"} if entry["string"] is not None else set()
            yield from self._read_bare(form, types, follower=f"(?:(?={key_start})|{end})")
        if not (yield from cursor.match(pattern_of(form.separator, optional=True) + end)):
            raise MalformedCallError
        self._add_arguments("}" if lead == ", " else "{}")

    def _read_bare(self, form: ListedArguments, types: set[str], follower: str) -> Waiting[None]:
        """Reads a value that has no quotes. Of the white space around it, only the template's own is taken off."""
        yield from self._cursor.match(_own_space(form.before_value["string"][-1:]))
        end = _own_space(form.after_value[:1]) + pattern_of(form.after_value).removeprefix(SPACE) + follower
        if form.has_cdata and (yield from self._cursor.match(r"<!\[CDATA\[")):
            end = r"\]\]>" + end
        pieces: list[str] = []
        is_string = types == {"string"}
        give: Callable[[str], None] = pieces.append
        if is_string:
            self._add_arguments('"')
            give = self._add_string
        if not (yield from self._cursor.until(end, give)):
            raise MalformedCallError
        self._add_arguments('"' if is_string else _json(typed("".join(pieces), types)))

    def _add_string(self, text: str) -> None:
        self._add_arguments(_json(text)[1:-1])


@dataclass(frozen=True)
class _Heads:
    """Patterns for all that comes before a call's arguments, or its object, in each place where a call may begin.

    The group `marked` says that the model has left no doubt that it means a call.
    """

    at_start: str
    in_text: str
    after_call: str

    @classmethod
    def of(cls, calls: CallForm | None) -> "_Heads":
        groups = f"|{_NO_MATCH}(?P<marked>)"
        if calls is None:
            return cls(_NO_MATCH, _NO_MATCH, _NO_MATCH)
        opener = pattern_of(calls.opener)
        again = pattern_of(calls.between) if calls.between else _NO_MATCH
        if isinstance(calls.call, CallObject):  # whether or not the template makes a list of them, a model may
            rest = rf"(?:{SPACE}\[)?{SPACE}(?=\{{)"
            opener = opener.removesuffix(pattern_of(("[",)))
            again = rf"(?:{again}|{SPACE}[,;]?)"
        else:
            after_name = calls.call.after_name
            id_end = after_name.index(Blank.ID) + 1 if Blank.ID in after_name else 0  # models leave their ids out
            rest = f"{_NAME}(?:{pattern_of(after_name[:id_end])})?{pattern_of(after_name[id_end:])}"
            rest += rf"{SPACE}(?=\{{)" if isinstance(calls.call, JsonArguments) else ""
        is_marked = "(?P<marked>)" if calls.trigger else ""
        first = opener + is_marked + rest
        starts = [first, *([] if calls.needs_opener else [rest]), *filter(None, [calls.other_head])]
        if calls.other_opener:
            starts.append(pattern_of(calls.other_opener[:1]) + is_marked + rest)
        return cls("|".join(starts) + groups, first if calls.trigger else _NO_MATCH, again + is_marked + rest + groups)


def _own_space(atoms: Phrase) -> str:
    return "".join(f"(?:{regex.escape(str(atom))})?" for atom in atoms if is_space(atom))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _new_id() -> str:
    return f"call_{secrets.token_hex(12)}"
