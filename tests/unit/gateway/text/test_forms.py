"""Calls in every template's own form: read back exactly however they are cut, served, and held by their grammar."""

import json
import random
from functools import cache, partial

import pytest
from llguidance import LLMatcher, LLTokenizer

from quartet_server.gateway.text.conversation import ToolDefinition, ToolOptions
from quartet_server.gateway.text.forms.learning import learn_form
from quartet_server.gateway.text.forms.reading import AnswerReader, Arguments, Call
from quartet_server.gateway.text.forms.thoughts import ThoughtReader
from quartet_server.gateway.text.template import ChatTemplate
from tests.support.real_templates import MARKER, QUESTION, SPECIAL_TOKENS, real_templates, recital, rendered
from tests.support.tools import MADE_UP, TEMPLATES
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import END
from tests.unit.gateway.text.test_tools import called, writing

pytestmark = pytest.mark.timeout(120)

STRING = {"type": "string", "description": "Any."}
SAVE = {
    "type": "object",
    "properties": {
        "code": STRING,
        "count": {"type": "integer", "description": "Any."},
        "mode": {**STRING, "enum": ["fast", "slow"]},
        "options": {"type": "object", "description": "Any."},
        "text": STRING,
    },
    "required": ["code"],
}
TOOLS = [
    {"type": "function", "function": {"name": "save_file", "description": "Saves.", "parameters": SAVE}},
    {
        "type": "function",
        "function": {"name": "now", "description": "Now.", "parameters": {"type": "object", "properties": {}}},
    },
]
PLAIN = [("save_file", {"code": "007", "count": 7, "mode": "fast"})]
CASES = {
    "one": PLAIN,
    "two": [("save_file", {"code": "true"}), ("now", {})],
    "nested": [("save_file", {"code": "12", "options": {"a": [1, -2.5, {"b": "x, y"}], "c": True, "d": {}}})],
    "unicode": [("save_file", {"code": "日本語 🙂 é", "text": 'it is "so" {really} <b>'})],
    "lines": [("save_file", {"code": "def f():\n    return [1]\n\nprint(f())", "text": "  indented"})],
}
OWN = [pytest.param(source, id=name) for name, source in (TEMPLATES | MADE_UP).items()]


@cache
def form_of(source):
    return learn_form(ChatTemplate(source, SPECIAL_TOKENS), takes_parts=False)


def read(source, text, sizes=None, stream_arguments=False):
    """Returns the plain text and the calls, for an answer that comes in pieces of random sizes."""
    form = form_of(source)
    prompt = rendered(source, [QUESTION], TOOLS, add_generation_prompt=True)
    thoughts = form.thought and ThoughtReader(form.thought, form.thought.is_open_after(prompt))
    definitions = [ToolDefinition(**tool["function"]) for tool in TOOLS]
    reader = AnswerReader(form, ToolOptions(definitions, stream_arguments=stream_arguments))
    pieces = []
    is_last = False
    while not is_last:
        size = sizes.randint(1, 7) if sizes else len(text)
        piece, text = text[:size], text[size:]
        is_last = not text
        pieces += reader.push(thoughts.push(piece, is_last) if thoughts else piece, is_last)
    calls = [piece for piece in pieces if isinstance(piece, Call) and piece.arguments is not None]
    if stream_arguments and not reader.is_broken:
        streamed = "".join(piece.text for piece in pieces if isinstance(piece, Arguments))
        assert streamed == "".join(call.arguments for call in calls)
    plain = "".join(piece for piece in pieces if isinstance(piece, str))
    return plain, [(call.name, json.loads(call.arguments)) for call in calls]


def is_allowed(tokenizer, grammar, answer):
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=END), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(answer).ids) and matcher.is_accepting()


def written(source, calls):
    return recital(source, TOOLS, calls) or pytest.skip("The template writes no calls.")


@pytest.mark.parametrize("source", [*OWN, *real_templates()])
def test_calls_are_read_back_exactly_however_the_stream_is_cut(source):
    written(source, PLAIN)
    for seed, calls in enumerate(CASES.values()):
        text = recital(source, TOOLS, calls)
        if text is not None:
            assert read(source, text) == ("", calls)
            assert read(source, text, random.Random(seed)) == ("", calls)
            assert read(source, text, random.Random(seed), stream_arguments=True) == ("", calls)


@pytest.mark.parametrize("source", OWN)
def test_any_answer_is_read_the_same_however_it_is_cut(source):
    calls = written(source, CASES["two"])
    for seed in range(15):
        rng = random.Random(seed)
        fragments = [calls, calls[: rng.randrange(len(calls))], calls[rng.randrange(len(calls)) :], *"{}[ \n;a<"]
        text = "".join(rng.choices(fragments, [3, 3, 3, *[1] * 8], k=4))
        assert read(source, text, rng) == read(source, text)


@pytest.mark.parametrize("source", OWN)
def test_a_call_that_is_cut_short_is_no_call_and_loses_no_text(source):
    whole = written(source, PLAIN)
    text = whole[: whole.index("fast") + 2]
    assert read(source, text) == (text, [])
    assert read(source, text, stream_arguments=True) == ("", [])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("source", [*OWN[-3:], *real_templates(pytest.mark.long)])
async def test_a_served_model_finishes_a_loop_and_its_grammar_takes_only_right_calls(source, special):
    calls = CASES["two"] if recital(source, TOOLS, CASES["two"]) else PLAIN
    text = written(source, calls)
    markers = sorted(set(MARKER.findall(source + text))) if special else ()
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    async with writing(source, text, markers, special_tokens=SPECIAL_TOKENS, context=20_000) as (gateway, worker):
        (choice,) = (await ask(gateway, tools=TOOLS)).choices
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Saved."} for call in choice.message.tool_calls]
        messages = [QUESTION, choice.message, *results]
        await gateway.client.chat.completions.create(model="org/chat", messages=messages, tools=TOOLS)
        await ask(gateway, tools=TOOLS, tool_choice="required")
        await ask(gateway, tools=strict)
    assert (called(choice.message), choice.message.content, choice.finish_reason) == (calls, None, "tool_calls")
    _, second, forced, free = (call.generation for call in worker.seen["generate"])
    history = worker.tokenizer.decode(second.prompt, skip_special_tokens=False)
    assert history.count("Saved.") == len(calls)
    assert "Saves." in history

    takes = partial(is_allowed, worker.tokenizer)
    form = form_of(source).calls
    thought = "Hm.</think>" * text.startswith("Hm.")
    right = thought + form.write(PLAIN).replace("call00000", "a1")
    if "'" not in form.write([("now", {"a": "b"})]):  # the grammar has Python's strings in JSON's quotes
        assert takes(forced.grammar, right)
        assert takes(free.grammar, right)
        assert read(source, right) == ("", PLAIN)
    assert not takes(forced.grammar, thought + "Hello.")
    for wrong in (right.replace("fast", "never"), right.replace("save_file", "wipe"), right.replace("code", "kode")):
        assert not takes(forced.grammar, wrong)
        assert not takes(free.grammar, wrong)


@pytest.mark.parametrize("special", [False, ["<|tool_call|>"]])
async def test_a_marker_that_a_template_only_names_is_read_and_held_in_either_spelling(special):
    source = "{% if tools %}Write <|tool_call|> and a list. {{ tools | tojson }}{% endif %}{{ messages[-1].content }}"
    call = '[{"name": "save_file", "arguments": {"code": "007"}}]'
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    async with writing(source, f"<tool_call>{call}", special) as (gateway, worker):
        assert called((await ask(gateway, tools=strict)).choices[0].message) == [("save_file", {"code": "007"})]
    takes = partial(is_allowed, worker.tokenizer, worker.seen["generate"][0].generation.grammar)
    assert takes("Hello.")
    for lead in ("<tool_call>", "<|tool_call|>", "So: <|tool_call|>"):
        assert takes(lead + call)
    for lead in ("<tool_call>", "<|tool_call|>", "So: <|tool_call|>", ""):
        assert not takes(lead + call.replace("code", "kode"))


def test_gpt_oss_is_read_where_it_names_the_tool_after_the_channel():
    (source,) = [param.values[0] for param in real_templates() if param.id == "gptoss"] or pytest.skip("No template.")
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    )
    assert read(source, text, random.Random(0)) == ("One moment.", [("now", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', {'b': None}]", ["a", {"b": None}]),
        ({"type": "integer"}, "many", "many"),
        ({}, "007", "007"),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, text, value):
    form = form_of(MADE_UP["tagged"])
    tool = ToolDefinition("f", None, {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})
    (call,) = AnswerReader(form, ToolOptions([tool])).push(f"<run tool='f'><set x>\n{text}\n</set></run>", True)
    assert json.loads(call.arguments) == {"x": value}
