"""Tools, schemas, several choices and plain completions, on real weights."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from tests.support import schemas
from tests.support.deployment import SMOLLM
from tests.support.prompts import user
from tests.support.tools import TOOLS, WEATHER

ASK = [user("What is the weather in Oslo?")]


class Animal(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=8)
    name: str = pydantic.Field(max_length=12)


@pytest.fixture
def chats(split):
    return split.client.chat.completions


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_forced_call_fits_its_schema_and_its_result_can_be_sent_back(chats, choice):
    options = {"model": "tools", "tools": TOOLS[: 1 if choice == "required" else 2], "temperature": 0}
    with chats.stream(messages=ASK, tool_choice=choice, parallel_tool_calls=False, **options) as stream:
        (answer,) = stream.get_final_completion().choices
    (call,) = answer.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
    assert call.function.name == "get_weather"
    assert answer.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow."}
    assert chats.create(messages=[*ASK, answer.message, result], max_tokens=4, **options).choices[0].message.content


def test_smollms_own_template_would_drop_tools_so_they_are_refused(chats):
    with pytest.raises(openai.BadRequestError, match="chatTemplate"):
        chats.create(model="text", messages=ASK, tools=TOOLS)


def test_every_sampled_answer_parses_as_the_class(chats):
    reply = chats.parse(
        model="text", messages=[user("Write a poem.")], response_format=Animal, n=6, temperature=2, seed=1
    )
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 3


def test_json_mode_gives_an_object(chats):
    messages = [user('Answer in JSON, as {"capital": ...}: what is the capital of France?')]
    reply = chats.create(
        model="text", messages=messages, response_format={"type": "json_object"}, temperature=0, max_tokens=200
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("schema", [schemas.chain(1000), schemas.wide(2000)], ids=["deep", "wide"])
def test_a_schema_that_is_too_costly_is_a_400_and_an_open_stream_goes_on(chats, schema):
    options = {"model": "text", "messages": [user("Name an animal.")], "temperature": 0}
    with chats.stream(response_format=Animal, **options) as stream:
        with pytest.raises(openai.BadRequestError) as caught:
            chats.create(response_format=schemas.response_format(schema), n=16, **options)
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Animal)
    assert caught.value.code == "invalid_schema"


def test_several_choices_differ_repeat_and_share_one_prompt(split, chats):
    messages = [user("Tell me a story. " * 40)]
    options = {"model": "text", "messages": messages, "n": 4, "seed": 5, "max_tokens": 12}
    with split.growth("prefill", "prefill_tokens") as on_prefill, split.growth("decode", "prefill_tokens") as on_decode:
        first = chats.create(**options)
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 4
    assert first.usage.prompt_tokens == chats.create(**options | {"n": 1}).usage.prompt_tokens
    assert on_prefill[0] + on_decode[0] <= first.usage.prompt_tokens + 3 * 16  # each computes the last page for itself
    streamed = [""] * 4
    for chunk in chats.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_a_bias_bans_a_token_or_forces_it(chats):
    paris = Tokenizer.from_pretrained(SMOLLM).token_to_id("ĠParis")
    options = {"model": "text", "messages": [user("What is the capital of France?")], "temperature": 0, "max_tokens": 8}
    plain, banned, forced = (
        chats.create(logit_bias={paris: bias}, **options).choices[0].message.content for bias in (0, -100, 100)
    )
    assert " Paris" in plain
    assert " Paris" not in banned
    assert forced == " Paris" * 8


def test_a_completion_goes_on_from_text_or_ids(split):
    text = "The capital of France is"
    options = {"model": "text", "temperature": 0, "max_tokens": 6}
    ids = Tokenizer.from_pretrained(SMOLLM).encode(text).ids
    create = split.client.completions.create
    reply = create(prompt=[text, "One, two,"], logprobs=2, **options)
    first, second = reply.choices
    assert first.text.startswith(" Paris")
    assert second.text.startswith(" three")
    assert "".join(first.logprobs.tokens) == first.text
    assert first.logprobs.text_offset[:2] == [24, 30]
    echoed = create(prompt=ids, echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in echoed) == text + first.text
