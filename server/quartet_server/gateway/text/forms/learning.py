"""Learns a model's `AnswerForm` from what its chat template writes, and its `response_template` declares."""

import re
from dataclasses import replace

from quartet_server.gateway.text.forms import description
from quartet_server.gateway.text.forms.call_learning import declared_calls, learn_calls, told_calls
from quartet_server.gateway.text.forms.declared import ResponseTemplate
from quartet_server.gateway.text.forms.description import AnswerForm, ThoughtForm
from quartet_server.gateway.text.forms.examples import ANSWER, KEYS, NAMES, RESULT, THOUGHT, VALUES, Examples
from quartet_server.gateway.text.forms.phrases import (
    Phrase,
    after,
    common_end,
    common_start,
    is_marker,
    phrase,
    stripped,
    text_of,
    without_end,
)
from quartet_server.gateway.text.template import ChatTemplate

_CALL = [(NAMES[0], {KEYS[0]: VALUES[0]})]
_THOUGHT_CLOSER = re.compile(r"(?i)</[\w:|]*think[\w:|]*>|\[/think\]|<\|end_thinking\|>")


def learn_form(
    template: ChatTemplate, takes_parts: bool, has_think_token: bool = False, response_template: object = None
) -> AnswerForm:
    """`has_think_token` says that the tokenizer has `</think>`, which some models write though no template shows it."""
    declared = ResponseTemplate.of(response_template)
    examples = _with_quirks(Examples(template, takes_parts))
    before_answer, _, after_answer = map(phrase, examples.turn(ANSWER).partition(ANSWER))
    call_turn = examples.turn(calls=_CALL)
    shows_calls = VALUES[0] in call_turn
    before_thought, between = _around_thought(examples)

    # What all turns begin with is the prompt's. The model writes the rest.
    starts = [phrase(examples.prompt_end()), before_answer, before_thought, phrase(call_turn) * shows_calls]
    header = common_start(*filter(None, starts)) if any(starts) else ()
    text_opener = before_answer[len(header) :]
    if between:
        thought, text_opener = _shown_thought(header, before_thought, between, text_opener, examples.prompt_end())
    else:
        thought = declared.thought() or _named_thought(template.source + "</think>" * has_think_token)
        text_opener = after(text_opener, stripped(thought.closer)) if thought else text_opener
    turn_end = common_end(after_answer, phrase(call_turn)) if shows_calls else after_answer
    # A prompt may end with a marker that a turn has only later, as when it repeats instructions after the question.
    prompt_end = stripped(starts[0][len(header) :])[-1:]
    if not (prompt_end and is_marker(prompt_end[0])) or (thought and thought.is_open_after(examples.prompt_end())):
        prompt_end = ()
    text_opener = after(text_opener, prompt_end)
    has_marked_text = any(map(is_marker, text_opener)) and not (thought and stripped(text_opener) == thought.opener)
    form = AnswerForm(
        thought=thought,
        text_opener=stripped(text_opener) * has_marked_text,
        text_closer=stripped(without_end(after_answer, turn_end)) * has_marked_text,
        shows_tools=NAMES[0] in examples.prompt(),
        shows_calls=shows_calls or VALUES[0] in examples.round_trip(),
        shows_results=RESULT in examples.round_trip(),
        quirks=examples.quirks,
    )
    if shows_calls:
        form = replace(form, calls=learn_calls(examples, form, header, prompt_end, turn_end))
    elif form.shows_tools:
        form = replace(form, calls=told_calls(examples.prompt()))
    return replace(form, calls=declared_calls(declared.calls, form))


def _with_quirks(examples: Examples) -> Examples:
    """Tries the other ways of giving a template a message, where the usual one is refused or has no effect."""

    def trying(quirk: str) -> Examples:
        return replace(examples, quirks=examples.quirks | {quirk})

    if not examples.turn(ANSWER) and trying(description.NEEDS_THOUGHT).turn(ANSWER):
        examples = trying(description.NEEDS_THOUGHT)
    if not examples.turn(calls=_CALL) and trying(description.ARGUMENTS_AS_TEXT).turn(calls=_CALL):
        examples = trying(description.ARGUMENTS_AS_TEXT)
    as_part = trying(description.THOUGHT_AS_PART).turn(ANSWER, THOUGHT)
    if THOUGHT not in examples.turn(ANSWER, THOUGHT) and THOUGHT in as_part and "type" not in as_part:
        examples = trying(description.THOUGHT_AS_PART)
    if examples.turn(ANSWER, calls=_CALL) and not examples.turn(ANSWER, THOUGHT, _CALL):
        examples = trying(description.THOUGHT_OR_TEXT)
    if "[TOOL_CALLS]" in examples.turn(calls=_CALL):
        examples = trying(description.NEEDS_SHORT_IDS)
    return examples


def _around_thought(examples: Examples) -> tuple[Phrase, Phrase]:
    """Returns what is before a thought, and between it and the answer. Some templates show one only before a call."""
    before, found, rest = examples.turn(ANSWER, THOUGHT).partition(THOUGHT)
    if found and ANSWER in rest:
        return phrase(before), phrase(rest.partition(ANSWER)[0])
    before, found, rest = examples.turn(thought=THOUGHT, calls=_CALL).partition(THOUGHT)
    if not found:
        return (), ()
    return phrase(before), without_end(phrase(rest), phrase(examples.turn(calls=_CALL)))


def _shown_thought(
    header: Phrase, before: Phrase, between: Phrase, before_answer: Phrase, prompt_end: str
) -> tuple[ThoughtForm | None, Phrase]:
    """Returns the thought's form, and what opens the text."""
    closer = without_end(between, before_answer)
    if not stripped(closer):  # an answer without a thought has an empty one
        closer = between
    if not stripped(closer):
        return None, before_answer
    opener = before[len(header) :]
    if not stripped(opener):  # every turn has it, so it is the header's shortest end that is not in the closer too
        ends = (before[start:] for start in reversed(range(len(before))) if is_marker(before[start]))
        opener = next((end for end in ends if after(between, stripped(end)) == between), before)
    thought = ThoughtForm(opener, closer)
    if thought.is_open_after(prompt_end, is_continued=True):
        thought = replace(thought, opening_prompt_end=prompt_end[prompt_end.rfind(text_of(stripped(opener))) :].strip())
    return thought, between[len(closer) :]


def _named_thought(source: str) -> ThoughtForm | None:
    """A template that drops earlier thoughts still has to name the tag that ends one."""
    closer = _THOUGHT_CLOSER.search(source)
    return ThoughtForm((closer[0].replace("/", "").replace("END_", "START_"),), (closer[0],)) if closer else None
