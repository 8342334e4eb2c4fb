"""Reading a chat request, and refusing a wrong one."""

import base64
import json
import random

import pytest

from quartet_server.gateway.http.body import take_json
from quartet_server.gateway.http.inline_files import from_base64, from_data_url
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.text.conversation import Image
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Sampling

HELLO = {"model": "m", "messages": [{"role": "user", "content": "é"}]}
FILE = random.Random(0).randbytes(100)
BASE64 = base64.b64encode(FILE).decode()


def parse(**fields):
    return ChatRequest.parse(take_json(bytearray(json.dumps({**HELLO, **fields}).encode())))


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_what_asks_for_nothing_is_accepted():
    nulls = dict.fromkeys([*ChatRequest.model_fields.keys() - HELLO.keys(), *ChatRequest.UNSUPPORTED, "unheard_of"])
    defaults = {"n": 1, "tools": [], "tool_choice": "auto", "logprobs": False, "logit_bias": {}, "modalities": ["text"]}
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True}
    for fields in (nulls, defaults, harmless, {"response_format": {"type": "text"}}):
        assert parse(**{**fields, "seed": 1}) == parse(seed=1)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"tool_choice": "required"}, "tool_choice", "not in `tools`"),
        ({"n": 0}, "n", "1"),
        ({"verbosity": "high"}, "verbosity", 'not supported, except as "medium"'),
        ({"top_logprobs": 2}, "top_logprobs", "needs `logprobs`"),
        ({"logit_bias": {"cat": 100}}, "logit_bias", "token ids"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs it"),
        ({"audio": {"voice": "alloy"}}, "audio", "modalities"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"temprature": 0}, "temprature", "not a known field"),
        ({"skip_special_token": False}, "skip_special_token", "not a known field"),
        ({"model": None}, "model", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["hi"]}, "messages[0]", "an object"),
        ({"messages": [{"role": "robot", "content": "1"}]}, "messages[0].role", "'assistant'"),
        ({"messages": [{"role": "user", "text": "hi"}]}, "messages[0].text", "not a known field"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "a string or a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].id", "required"),
        (saying({"type": "file"}), "messages[0].content[0]", "text, image_url, input_audio, audio_url or video_url"),
        (saying({"type": "text"}), "messages[0].content[0].text", "required"),
        (saying("a", image("https:///a.png")), "messages[0].content[1].image_url.url", "only http"),
        (saying(image("file:///a.png")), "messages[0].content[0].image_url.url", "not a data URL"),
        (saying(image("data:;base64,AA*A")), "messages[0].content[0].image_url.url", "not valid base64"),
        (saying(*[image("data:,")] * 33), "messages", "33 images, recordings and videos, and the limit is 32"),
        (saying(*["a"] * 4097), "messages", "4097 parts in all, and the limit is 4096"),
        ({"messages": [{"role": "user"}] * 4097}, "messages", "the limit is 4096"),
        ({"temperature": -1}, "temperature", "0"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"top_p": "0,5"}, "top_p", "number"),
        ({"max_tokens": 0}, "max_tokens", "1"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"max_tokens": 1.5}, "max_tokens", "integer"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
        ({"stop": ["a"] * 33}, "stop", "32"),
        ({"stop": [1]}, "stop[0]", "string"),
        ({"stream": "false"}, "stream", "boolean"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(fields, param, cause):
    with pytest.raises(ServingError) as caught:
        parse(**fields)
    assert caught.value.status == 400
    assert caught.value.param == param
    assert f"`{param}`" in caught.value.message
    assert cause in caught.value.message


def test_every_sampling_option_is_passed_on():
    options = {"seed": -5, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 2}
    assert parse(**options, **penalties).sampling == Sampling(**options, **penalties)


@pytest.mark.parametrize("fields", [{"temperature": 1e-300}, {"top_p": 0}, {"temperature": 0, "top_k": -1}])
def test_the_limits_of_sampling_are_plain_greedy(fields):
    assert parse(seed=1, **fields).sampling == Sampling(seed=1, temperature=0)


def test_requests_without_a_seed_get_different_ones():
    assert parse().sampling.seed != parse().sampling.seed


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({}, 100),
        ({"max_tokens": 5.0}, 5),
        ({"max_tokens": 10**30}, 100),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7),
    ],
)
def test_the_token_limit_is_obeyed_and_clamped(fields, limit):
    assert parse(**fields).to_conversation().options.token_limit(room=100) == limit


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"data:;base64,{BASE64}",
        f'DATA:audio/webm;codecs="opus,vp8";BASE64,{BASE64}',
        f"data:text/plain;base64,{BASE64.rstrip('=')}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:image/png;base64, {base64.encodebytes(FILE).decode()}",
        "data:image/png," + "".join(f"%{byte:02x}" for byte in FILE),
    ],
    ids=["usual", "no type", "parameters", "no padding", "url-safe", "wrapped", "percent"],
)
def test_a_data_url_gives_its_bytes_whatever_it_calls_them(url):
    assert from_data_url(url) == from_base64(url) == FILE
    (part,) = parse(**saying({"type": "image_url", "image_url": url})).to_conversation().media(Image)
    assert part.data == FILE
