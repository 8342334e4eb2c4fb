"""Each family's tool calls, as scripted tokens through the real gateway, and the grammars that force them."""

import json
from contextlib import asynccontextmanager

import openai
import pytest
from llguidance import LLMatcher, LLTokenizer

from quartet_server.wire.messages import Card
from tests.support.tools import TEMPLATES, TOOLS
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import END, Worker, gateway_before
from tests.unit.gateway.tokenizers_for_tests import byte_level

pytestmark = pytest.mark.timeout(60)

WEATHER = '{"city": "日本 }\\"", "unit": "celsius"}'
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "get_weather", "arguments": {WEATHER}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    "mistral": f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {WEATHER}}}, '
    '{"name": "get_time", "arguments": {}}]',
    "mistral named": f"[TOOL_CALLS]get_weather[ARGS]{WEATHER}[TOOL_CALLS]get_time[ARGS]{{}}",
    "llama": f'{{"name": "get_weather", "parameters": {WEATHER}}}; {{"name": "get_time", "parameters": {{}}}}',
}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"]
CALLS = [("get_weather", json.loads(WEATHER)), ("get_time", {})]


@asynccontextmanager
async def writing(family, text, special=False, context=2000, **card):
    """Serves a model that always answers `text`. With `special`, its markers, or these, are special tokens."""
    worker = Worker()
    tokenizer = byte_level()
    if special:
        tokenizer.add_special_tokens(MARKERS if special is True else special)
    worker.cards["org/chat"] = Card("f", "chat", context, tokenizer.to_str(), TEMPLATES.get(family, family), **card)
    worker.answer = tokenizer.encode(text).ids
    worker.tokenizer = tokenizer
    async with gateway_before(worker) as gateway:
        yield gateway, worker


def called(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", WRITTEN)
async def test_two_calls_have_their_own_indices_and_ids_and_can_be_sent_back(family, special):
    async with writing(family, WRITTEN[family], special) as (gateway, worker):
        (whole,) = (await ask(gateway, tools=TOOLS)).choices
        chunks = [chunk.choices[0] async for chunk in await ask(gateway, tools=TOOLS, stream=True)]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "9 <|end|>"} for call in whole.message.tool_calls
        ]
        await gateway.client.chat.completions.create(model="org/chat", messages=[whole.message, *results], tools=TOOLS)

    assert called(whole.message) == CALLS
    assert whole.message.content is None
    assert whole.finish_reason == "tool_calls"
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [call for chunk in chunks for call in called(chunk.delta)] == CALLS
    assert [delta.index for delta in deltas] == [0, 1]
    assert len({delta.id for delta in deltas}) == 2
    assert "".join(chunk.delta.content or "" for chunk in chunks) == ""
    assert chunks[-1].finish_reason == "tool_calls"
    prompt = worker.seen["generate"][-1].generation.prompt
    prompt_text = worker.tokenizer.decode(prompt)
    assert WEATHER in prompt_text
    assert prompt_text.count("9 <|end|>") == 2
    assert END not in prompt


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "Use a <tool or two."),
        ("hermes", '<tool_call>\n{"name": "get_time", "argu'),
        ("mistral", "[TOOL_CALLS] are useful"),
        ("llama", '{"name": "Ada", "born": 1815}'),
    ],
)
async def test_what_only_looks_like_a_call_stays_text(family, text):
    async with writing(family, text) as (gateway, _):
        (choice,) = (await ask(gateway, tools=TOOLS)).choices
    assert choice.message.content == text
    assert choice.message.tool_calls is None
    assert choice.finish_reason == "stop"


async def test_text_before_a_call_is_kept_and_only_one_call_comes_if_so_asked():
    async with writing("hermes", "Let me see.\n" + WRITTEN["hermes"]) as (gateway, _):
        (choice,) = (await ask(gateway, tools=TOOLS, parallel_tool_calls=False)).choices
    assert choice.message.content == "Let me see."
    assert called(choice.message) == CALLS[:1]


async def test_a_template_that_cannot_show_tools_is_a_400_that_names_the_field():
    async with writing("{{ messages[0].content }}", "Hello.") as (gateway, _):
        with pytest.raises(openai.BadRequestError, match="chatTemplate"):
            await ask(gateway, tools=TOOLS, stream=True)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", WRITTEN)
async def test_a_grammar_takes_the_familys_calls_and_no_wrong_ones(family, special):
    right = WRITTEN[family]
    wrong = [right.replace("celsius", "kelvin"), right.replace("get_time", "get_date"), right[:-3]]
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    async with writing(family, right, special) as (gateway, worker):
        await ask(gateway, tools=TOOLS, tool_choice="required")
        await ask(gateway, tools=strict)
    forced, free = (call.generation.grammar for call in worker.seen["generate"])

    def takes(grammar, text):
        matcher = LLMatcher(LLTokenizer(worker.tokenizer.to_str(), eos_token=END), grammar, log_level=0)
        return matcher.consume_tokens(worker.tokenizer.encode(text).ids) and matcher.is_accepting()

    assert takes(forced, right)
    assert takes(free, right)
    assert not takes(forced, "Hello.")
    assert takes(free, "Hello.")
    for text in wrong:
        assert not takes(forced, text)
        assert not takes(free, text)


@pytest.mark.parametrize("schema", [{"type": "nothing"}, {"$ref": "#/missing"}, {"type": "array", "uniqueItems": True}])
async def test_a_schema_that_cannot_be_enforced_is_a_400(schema):
    async with writing("hermes", "[]") as (gateway, _):
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            await ask(gateway, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
