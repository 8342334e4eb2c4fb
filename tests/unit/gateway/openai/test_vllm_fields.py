"""The request fields that vLLM's users send, from the client to the pod and back."""

import openai
import pytest

from quartet_server.contract.roles import Role
from tests.unit.gateway.client_calls import ask, image, said
from tests.unit.gateway.scripted import ANSWER, END, TOKENIZER, Worker, gateway_before

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:deprecated")]  # the SDK, of completions

ANSWER_IDS = TOKENIZER.encode(ANSWER).ids
START = TOKENIZER.token_to_id("<|start|>")
LONG_TEXT = "the cat sat on the mat " * 4000
NEW_FIELDS = [{"stop_token_ids": [7]}, {"min_tokens": 2}, {"cache_salt": "a"}, {"echo": True, "logprobs": 0}]


def complete(gateway, prompt="the cat", stream=False, **fields):
    return gateway.client.completions.create(model="org/chat", prompt=prompt, stream=stream, extra_body=fields)


def text_part(text):
    return {"type": "text", "text": text}


def sent(worker):
    return worker.seen["generate"][-1].generation


async def test_a_stop_token_is_counted_and_left_out_of_the_text(gateway):
    reply = await ask(gateway, logprobs=True, extra_body={"stop_token_ids": [ANSWER_IDS[2]]})
    (choice,) = reply.choices
    assert choice.message.content == "the cat"
    assert "".join(entry.token for entry in choice.logprobs.content) == "the cat"
    assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens == 3


@pytest.mark.parametrize(("min_tokens", "text"), [(0, ""), (1, "the cat sat 日本語 on ")])
async def test_stop_strings_count_only_after_min_tokens(gateway, worker, min_tokens, text):
    assert await said(ask(gateway, stop="the", extra_body={"min_tokens": min_tokens})) == text
    assert sent(worker).min_tokens == min_tokens


async def test_pods_are_given_a_hash_of_the_salt(gateway, worker):
    for salt in ("secret", "other", "secret"):
        await ask(gateway, extra_body={"cache_salt": salt})
    first, other, again = (request.generation.cache_salt for request in worker.seen["generate"])
    assert first == again != other
    assert "secret" not in first


@pytest.mark.long
@pytest.mark.parametrize(("truncation", "kept"), [(5, 5), (-1, 100 - 16)])
async def test_a_truncated_prompt_keeps_its_end(gateway, worker, truncation, kept):
    expected = TOKENIZER.encode(LONG_TEXT).ids[-kept:]
    reply = await complete(gateway, LONG_TEXT, truncate_prompt_tokens=truncation, echo=True)
    assert sent(worker).prompt == expected
    assert reply.choices[0].text == TOKENIZER.decode(expected) + ANSWER
    reply = await ask(gateway, text_part(LONG_TEXT), max_tokens=16, extra_body={"truncate_prompt_tokens": truncation})
    assert sent(worker).prompt == expected
    assert reply.usage.prompt_tokens == kept


async def test_truncation_never_cuts_into_an_image(gateway, worker):
    await ask(gateway, text_part("the cat"), image(b"abc"), extra_body={"truncate_prompt_tokens": 3})
    assert sent(worker).prompt == [TOKENIZER.token_to_id("<image>")] * 3
    with pytest.raises(openai.BadRequestError, match="cut into one of its files"):
        await ask(gateway, text_part("the cat"), image(b"abc"), extra_body={"truncate_prompt_tokens": 2})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_tokens": 17}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop_token_ids": [-1]}, "stop_token_ids[0]"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 100}, "prompt"),
        ({"truncate_prompt_tokens": 100}, "prompt"),
    ],
)
async def test_what_cannot_be_obeyed_is_refused(gateway, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await complete(gateway, "the cat " * 60, **fields)
    assert refusal.value.param == param


async def test_an_echo_with_no_answer_has_an_entry_for_each_token_of_the_prompt(gateway, worker):
    prompt = [START, *TOKENIZER.encode("the cat sat").ids]
    reply = await complete(gateway, prompt, echo=True, logprobs=1, max_tokens=0, n=2)
    assert len(reply.choices) == 2
    for choice in reply.choices:
        assert choice.text == "the cat sat"
        assert choice.finish_reason == "length"
        assert choice.logprobs.tokens == ["<|start|>", "the", " cat", " sat"]
        assert choice.logprobs.token_logprobs == [None, -1, -2, -3]
        assert choice.logprobs.top_logprobs[:2] == [None, {"<|end|>": -0.5, "the": -1}]
        assert choice.logprobs.text_offset == [0, 0, 3, 7]
    assert reply.usage.completion_tokens == 0
    assert [request.generation.scores_prompt for request in worker.seen["generate"]] == [True, False]


async def test_after_an_echo_even_the_end_token_has_an_entry(gateway, worker):
    """lm-eval asks for one token, and drops the last entry."""
    worker.answer = []
    reply = await complete(gateway, "<|start|>the", echo=True, logprobs=1, max_tokens=1, allow_special_tokens=True)
    assert reply.choices[0].text == "<|start|>the"
    assert reply.choices[0].logprobs.tokens == ["<|start|>", "the", TOKENIZER.id_to_token(END)]
    assert reply.choices[0].logprobs.text_offset == [0, 9, 12]


async def test_a_streamed_echo_adds_up_to_the_whole_one_across_a_failover(pair, monkeypatch):
    monkeypatch.setattr("quartet_server.gateway.openai.completion_route._CHUNK_TOKENS", 4)
    gateway, first, second = pair
    fields = {"prompt": "the cat sat 日本語 on the 猫 mat, said the cat", "echo": True, "logprobs": 2}
    (whole,) = (await complete(gateway, **fields)).choices
    first.cues["token 3"] = "die"
    chunks = [chunk.choices[0] async for chunk in await complete(gateway, stream=True, **fields)]
    assert not sent(second).scores_prompt
    assert "".join(chunk.text for chunk in chunks) == whole.text == fields["prompt"] + ANSWER
    assert max(len(chunk.logprobs.tokens) for chunk in chunks) == 4
    for name, values in whole.logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


@pytest.mark.parametrize(
    "fields", [NEW_FIELDS[0], *(pytest.param(fields, marks=pytest.mark.long) for fields in NEW_FIELDS[1:])]
)
async def test_a_pod_of_an_earlier_release_is_not_sent_what_it_would_pass_over(fields):
    old = Worker(Role.DECODE)
    old_prefill = Worker(Role.PREFILL)
    new = Worker(Role.DECODE)
    old.features = old_prefill.features = []
    new.models["speech"].running = 50
    async with gateway_before(old, old_prefill, new) as gateway:
        await gateway.sees(old, old_prefill, new)
        await complete(gateway)
        await complete(gateway, **fields)
        assert [request.prefill_pod for request in old.seen["generate"]] == [old_prefill.address]
        assert [request.prefill_pod for request in new.seen["generate"]] == [None]
        new.draining = True
        await gateway.shows("/status", '"draining":true')
        with pytest.raises(openai.InternalServerError, match="release that is too old"):
            await complete(gateway, **fields)
