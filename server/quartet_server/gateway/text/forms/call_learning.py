"""Finds the form of a model's tool calls: from examples of them, or from what its template tells the model."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quartet_server.gateway.text.conversation import ToolDefinition, ToolOptions
from quartet_server.gateway.text.forms.declared import Region
from quartet_server.gateway.text.forms.description import (
    AnswerForm,
    CallForm,
    CallObject,
    JsonArguments,
    ListedArguments,
    json_type,
)
from quartet_server.gateway.text.forms.examples import IDS, KEYS, NAMES, VALUES, ExampleCall, Examples, tools_for
from quartet_server.gateway.text.forms.phrases import (
    SPACE,
    Blank,
    Phrase,
    after,
    common_end,
    common_start,
    phrase,
    stripped,
    text_of,
    without_end,
)
from quartet_server.gateway.text.forms.reading import AnswerReader, Call

_BLANKS = dict.fromkeys(NAMES, Blank.NAME) | dict.fromkeys(IDS, Blank.ID)
_ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))
_NUMBER = 73519
_OTHER_VALUES = (_NUMBER, _NUMBER + 0.5, True, None, [_NUMBER], {KEYS[1]: _NUMBER})
_TRIAL = {KEYS[0]: "007", KEYS[1]: [1, {"a": "b", "c": False}]}
_TOLD_OPENER = re.compile(r"(?i)<\|?(?:tool|function)_?calls?\|?>|\[TOOL_CALLS\]")

# gpt-oss's template puts the recipient before the channel, and the model mostly puts it after.
_CHANNEL = "<|channel|>"
_CHANNEL_HEAD = (
    rf"(?:<\|channel\|>\w{{1,16}}+)?{SPACE}to=functions\.(?P<name>{Blank.NAME.value})(?P<marked>)"
    rf"(?:[\w\s]|<\|channel\|>|<\|constrain\|>){{0,48}}<\|message\|>{SPACE}(?=\{{)"
)


def learn_calls(
    examples: Examples, form: AnswerForm, header: Phrase, prompt_end: Phrase, turn_end: Phrase
) -> CallForm | None:
    """Returns None if the calls are in no form that reads back.

    A turn begins with `header` and ends with `turn_end`. Neither is the model's, nor is anything up to `prompt_end`.
    """

    def written(*calls: ExampleCall) -> str:
        """Returns the part of a turn that the model would write for these calls, after any thought."""
        turn = examples.turn(calls=calls).removeprefix(text_of(header))
        lead, name, rest = turn.partition(calls[0][0])
        for end in filter(None, (prompt_end, stripped(form.thought.closer) if form.thought else ())):
            lead = lead.rpartition(text_of(end))[2]
        return (lead + name + rest).removesuffix(text_of(turn_end))

    return _learnt_from(written, form)


def declared_calls(region: Region | None, form: AnswerForm) -> CallForm | None:
    """Returns the form of a `response_template`'s calls, or else `form`'s.

    That stays if it reads the declared calls too, since only a chat template shows the white space that a model knows.
    """
    if region is None:
        return form.calls
    trial = [(NAMES[0], _TRIAL)]
    try:
        if form.calls and read_back(form, region.write(*trial), trial) == trial:
            return form.calls
        return _learnt_from(region.write, form) or form.calls
    except (ValueError, TypeError, LookupError):
        return form.calls


def _learnt_from(written: Callable[..., str], form: AnswerForm) -> CallForm | None:
    """`written` takes example calls, and returns the model's text for them."""
    one = written((NAMES[0], _ARGUMENTS))
    two = written((NAMES[0], _ARGUMENTS), (NAMES[1], _ARGUMENTS))
    other_types = [written((NAMES[0], {KEYS[0]: value})) for value in _OTHER_VALUES]
    try:
        calls = _json_form(one, two) or _listed_form(one, two, other_types)
    except (ValueError, IndexError):
        return None
    if not stripped(calls.opener) and isinstance(calls.call, CallObject):  # Llama 3 may or may not write this token
        calls = CallForm(("<|python_tag|>",), calls.call, (";", " "), calls.closer, False, False)
    if isinstance(calls.call, JsonArguments) and _CHANNEL in calls.call.after_name:
        calls = replace(calls, other_head=_CHANNEL_HEAD)
    if isinstance(calls.call, ListedArguments) and "<![CDATA[" in written((NAMES[0], {KEYS[0]: "<\n"})):
        calls = replace(calls, call=replace(calls.call, has_cdata=True))
    trial = [(NAMES[0], _TRIAL), (NAMES[1], {})][: 2 if NAMES[1] in two else 1]
    return calls if read_back(replace(form, calls=calls), written(*trial), trial) == trial else None


def read_back(form: AnswerForm, text: str, examples: Sequence[ExampleCall]) -> list[ExampleCall]:
    """Returns the calls in a text, or none if it has anything else."""
    tools = ToolOptions([ToolDefinition(tool["name"], None, tool["parameters"]) for tool in tools_for(examples)])
    pieces = AnswerReader(form, tools).push(text, is_last=True)
    calls = [(piece.name, json.loads(piece.arguments or "")) for piece in pieces if isinstance(piece, Call)]
    return list(calls) if len(calls) == len(pieces) else []


def _atoms(text: str) -> Phrase:
    return phrase(text, _BLANKS)


def _object_around(text: str, place: int) -> tuple[int, int, Any] | None:
    """Returns the start, the end and the value of the smallest JSON object that begins before `place` and covers it."""
    for start in (start for start in reversed(range(place)) if text[start] == "{"):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            if end > place:
                return start, end, value
    return None


def _json_form(one: str, two: str) -> CallForm | None:
    """Learns a form whose arguments are a JSON object, from one call and from two."""
    arguments = _object_around(one, one.index(VALUES[0]))
    if arguments is None or arguments[2] != _ARGUMENTS:
        return None
    start, end, _ = arguments
    call: CallObject | JsonArguments
    outer = _object_around(one, start)
    if outer:
        start, end, fields = outer
        name_key = next((key for key, value in fields.items() if value == NAMES[0]), None)
        arguments_key = next(key for key, value in fields.items() if value == _ARGUMENTS)
        call = CallObject(name_key, arguments_key if name_key else "arguments")
    else:
        name_start = one.rindex(NAMES[0], 0, start)
        call = JsonArguments(_atoms(one[name_start + len(NAMES[0]) : start]))
        start = name_start
    between = None
    if NAMES[1] in two:
        second = _object_around(two, two.rindex(VALUES[0]))
        second = second and (_object_around(two, second[0]) if outer else second)
        between = _atoms(two[end : second[0] if outer and second else two.rindex(NAMES[1])])
    return CallForm(_atoms(one[:start]), call, between, _atoms(one[end:]))


def _listed_form(one: str, two: str, other_types: list[str]) -> CallForm:
    """Learns a form that lists its arguments, from calls with two strings, and one with each of `_OTHER_VALUES`."""
    lead, _, body = one.rpartition(NAMES[0]) if one.rindex(NAMES[0]) < one.index(KEYS[0]) else one.partition(NAMES[0])
    before_first, before_value, before_second, _, ending = map(_atoms, re.split("|".join([*KEYS, *VALUES]), body))
    after_value = common_start(before_second, ending)
    before_key = common_end(before_first, before_second[len(after_value) :])
    separator = without_end(before_second[len(after_value) :], before_key)
    closer = ending[len(after_value) :]
    between = None
    if NAMES[1] in two:
        between = _atoms(two[two.index(VALUES[1]) + len(VALUES[1]) : two.rindex(NAMES[1])])[len(after_value) :]

    before_number = _atoms(other_types[0].partition(KEYS[0])[2].partition(str(_NUMBER))[0])
    by_type = {"string": before_value}
    quote = None
    if len(before_number) < len(before_value) and common_start(before_number, before_value) == before_number:
        quote = text_of(before_value[len(before_number) :])
        by_type["string"] = before_number
        after_value = after(after_value, phrase(quote))
    for value, text in zip(_OTHER_VALUES, other_types, strict=True):
        atoms = _atoms(text.partition(KEYS[0])[2])[: len(before_number)]
        by_type[json_type(value)] = atoms if atoms[-1:] == before_number[-1:] else before_number
    call = ListedArguments(without_end(before_first, before_key), before_key, by_type, after_value, separator, quote)
    return CallForm(_atoms(lead), call, between, closer)


def told_calls(prompt: str) -> CallForm | None:
    """Returns the form that a prompt tells the model to use, if it names a marker for JSON calls to follow."""
    opener = _TOLD_OPENER.search(prompt)
    if opener is None:
        return None
    closer = opener[0].replace("<", "</", 1)
    if closer != opener[0] and closer in prompt:
        return CallForm((opener[0], "\n"), CallObject(), ("\n", closer, "\n", opener[0], "\n"), ("\n", closer))
    # Granite 3.1 is told `<|tool_call|>`, and writes `<tool_call>`.
    other = (opener[0].replace("|", ""), "[") if "|" in opener[0] else ()
    return CallForm((opener[0], "["), CallObject(), (",", " "), ("]",), needs_opener=False, other_opener=other)
