"""A chat's answer in OpenAI's shape, whole and streamed."""

import openai
import pytest

from quartet_server.gateway.routing.attempts import ATTEMPTS
from quartet_server.wire.messages import Failure
from tests.unit.gateway.client_calls import ask
from tests.unit.gateway.scripted import ANSWER, TOKENIZER, until

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize(
    ("options", "text", "generated", "finish"),
    [
        ({}, ANSWER, ANSWER + "<|end|>", "stop"),
        ({"stop": "t 日"}, "the cat sa", "the cat sat 日本語", "stop"),
        ({"max_completion_tokens": 2, "stop": ["cat!"]}, "the cat", "the cat", "length"),
    ],
)
async def test_an_answer_is_the_same_streamed_or_whole(gateway, worker, options, text, generated, finish):
    options = {**options, "extra_body": {"return_token_ids": True}}
    whole = await ask(gateway, **options)
    stream = await ask(gateway, stream=True, stream_options={"include_usage": True}, **options)
    *chunks, last = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    ids = TOKENIZER.encode(generated).ids
    assert whole.choices[0].message.content == "".join(choice.delta.content or "" for choice in choices) == text
    assert whole.choices[0].token_ids == [token for choice in choices for token in choice.token_ids] == ids
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == TOKENIZER.encode("hi").ids
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [finish]
    assert whole.choices[0].finish_reason == finish
    assert whole.usage.completion_tokens == len(ids)
    assert last.choices == []
    assert last.usage == whole.usage
    await until(lambda: not worker.open.total())


@pytest.mark.parametrize("stop", [None, "t 日", "at s", "the", "本語 o", "mat!"])
async def test_the_bytes_of_the_logprobs_join_to_the_content(gateway, stop):
    whole = (await ask(gateway, logprobs=True, top_logprobs=1, stop=stop)).choices[0]
    chunks = [chunk async for chunk in await ask(gateway, logprobs=True, top_logprobs=1, stop=stop, stream=True)]
    scores = whole.logprobs.content
    assert scores == [score for chunk in chunks for score in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(score.bytes) for score in scores).decode() == whole.message.content
    assert [score.logprob for score in scores] == [-count for count in range(1, len(scores) + 1)]
    assert all((top.token, top.logprob) == ("<|end|>", -9999) for score in scores for top in score.top_logprobs)


async def test_a_stream_has_no_usage_or_ids_unless_asked(gateway):
    body = {"model": "org/chat", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    async with gateway.http.post("/v1/chat/completions", json=body) as response:
        events = await response.text()
    assert response.content_type == "text/event-stream"
    assert events.endswith('"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
    assert "usage" not in events
    assert "token_ids" not in events


async def test_a_stream_that_no_pod_can_go_on_with_ends_in_an_error_event(gateway, worker):
    worker.cues["token 3"] = Failure(503, "A rank stopped answering.")
    text = ""
    with pytest.raises(openai.APIError, match="stopped answering"):
        async for chunk in await ask(gateway, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "the cat"


@pytest.mark.parametrize(("status", "calls"), [(429, 1), (503, ATTEMPTS)])
async def test_a_workers_refusal_comes_before_any_stream_and_says_when_to_retry(gateway, worker, status, calls):
    worker.cues["token 1"] = Failure(status, "The queue is full.")
    with pytest.raises(openai.APIStatusError, match="The queue is full") as caught:
        await ask(gateway, stream=True)
    assert caught.value.status_code == status
    assert caught.value.response.headers["retry-after"] == "2"
    assert len(worker.seen["generate"]) == calls
