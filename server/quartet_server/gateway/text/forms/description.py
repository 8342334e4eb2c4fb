"""What is known of how one model writes its answers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quartet_server.gateway.text.forms.phrases import Blank, Phrase, stripped, text_of


@dataclass(frozen=True)
class ThoughtForm:
    """What stands before and after a thought."""

    opener: Phrase
    closer: Phrase
    opening_prompt_end: str = ""
    """An end of the prompt, besides the opener, after which the model is already thinking."""

    def is_open_after(self, prompt: str, is_continued: bool = False) -> bool:
        """Tells whether the answer to a prompt begins inside a thought. A continued one has part of the answer."""
        opener, closer = (text_of(stripped(atoms)) for atoms in (self.opener, self.closer))
        if is_continued:
            return prompt.rfind(opener) > prompt.rfind(closer)
        return prompt.rstrip().endswith((opener, self.opening_prompt_end or opener))

    def is_closed_after(self, prompt: str) -> bool:
        """Tells whether the prompt ends with an empty thought, as it does when thinking is switched off."""
        return prompt.rstrip().endswith(text_of(stripped(self.closer)))


@dataclass(frozen=True)
class CallObject:
    """A call is one JSON object, with its name and its arguments inside."""

    name_key: str | None = "name"
    """None if the name is itself the key of the arguments."""
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class JsonArguments:
    """A call is its name, and then its arguments as a JSON object."""

    after_name: Phrase


@dataclass(frozen=True)
class ListedArguments:
    """A call is its name, and then a key and a value for each argument: in tags, or as in Python."""

    after_name: Phrase
    before_key: Phrase
    before_value: Mapping[str, Phrase]
    """What follows the key, for each JSON type. Some forms name the type there."""
    after_value: Phrase
    separator: Phrase
    quote: str | None
    """What stands around a string. With None a string is bare, and only the schema tells "7" from 7."""
    has_cdata: bool = False
    """A bare string that holds markup or line breaks is wrapped as in XML."""


@dataclass(frozen=True)
class CallForm:
    """Calls are `opener`, a call, `between` and a call any number of times, and `closer`."""

    opener: Phrase
    call: CallObject | JsonArguments | ListedArguments
    between: Phrase | None
    """None if the model makes one call at a time."""
    closer: Phrase
    needs_opener: bool = True
    """If not, an answer that begins with a call to a known tool may leave it out."""
    writes_opener: bool = True
    other_head: str = ""
    """A pattern, with the group `name`, that models write in place of all that the template has before arguments."""
    other_opener: Phrase = ()
    """What a model may begin its answer with in place of `opener`."""

    @property
    def trigger(self) -> str:
        """The text by which a call is known in the middle of an answer. It is empty if calls can only begin one."""
        atoms = stripped(self.opener)
        blanks = [place for place, atom in enumerate(atoms) if isinstance(atom, Blank)]
        first_line = text_of(atoms[: blanks[0]] if blanks else atoms).partition("\n")[0].rstrip(" [")
        return first_line if len(first_line) >= 4 and not first_line[0].isalnum() else ""

    def phrases(self) -> Iterator[Phrase]:
        yield from (self.opener, self.other_opener, self.between or (), self.closer)
        if not isinstance(self.call, CallObject):
            yield self.call.after_name
        if isinstance(self.call, ListedArguments):
            yield from (self.call.before_key, *self.call.before_value.values(), self.call.after_value)
            yield from (self.call.separator, (self.call.quote or "",))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Writes calls, each a name and its arguments, as the model would."""
        text = ""
        for name, arguments in calls:
            lead = (self.between or (*self.closer, *self.opener)) if text else self.opener * self.writes_opener
            text += text_of(lead, name) + self._write_call(name, arguments)
        return text + text_of(self.closer, calls[-1][0])

    def _write_call(self, name: str, arguments: Any) -> str:
        call = self.call
        if isinstance(call, CallObject):
            return _json({call.name_key: name, call.arguments_key: arguments} if call.name_key else {name: arguments})
        if isinstance(call, JsonArguments):
            return name + text_of(call.after_name) + _json(arguments)
        entries = []
        for key, value in arguments.items():
            written = f"{call.quote or ''}{value}{call.quote or ''}" if isinstance(value, str) else _json(value)
            around = (call.before_key, key, call.before_value[json_type(value)], written, call.after_value)
            entries.append("".join(part if isinstance(part, str) else text_of(part) for part in around))
        return name + text_of(call.after_name) + text_of(call.separator).join(entries)


@dataclass(frozen=True)
class AnswerForm:
    """How a model writes an answer, and what its template puts in a prompt."""

    thought: ThoughtForm | None = None
    text_opener: Phrase = ()
    text_closer: Phrase = ()
    calls: CallForm | None = None
    """None if the model's calls cannot be read."""
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    quirks: frozenset[str] = field(default_factory=frozenset)
    """Those of `ARGUMENTS_AS_TEXT` and the other constants below that hold for the template."""

    def texts(self, with_calls: bool) -> list[str]:
        """Returns all the markup, in which a tokenizer may have special tokens."""
        phrases = [self.text_opener, self.text_closer]
        if self.thought:
            phrases += [self.thought.opener, self.thought.closer]
        if self.calls and with_calls:
            phrases += [*self.calls.phrases(), (self.calls.other_head.replace("\\", ""),)]
        return list(map(text_of, phrases))


ARGUMENTS_AS_TEXT = "It takes a call's arguments as JSON text."
NEEDS_SHORT_IDS = "Its model knows only call ids of nine letters or digits."
THOUGHT_AS_PART = "It takes a thought as a part of the content."
NEEDS_THOUGHT = "It refuses an assistant's message that has no field for a thought."
THOUGHT_OR_TEXT = "It refuses calls that come with both a thought and text."

PLAIN_CALLS = CallForm(("<|tool_call|>",), CallObject(), (";", " "), (), needs_opener=False, writes_opener=False)
"""A model whose own calls cannot be read is made to write these, where a call is forced."""


def json_type(value: object) -> str:
    types = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return types.get(type(value), "null")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
