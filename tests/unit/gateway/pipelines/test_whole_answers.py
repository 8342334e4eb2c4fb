"""Answers that are not streamed: their size in the gateway, and its bound."""

import tracemalloc

import openai
import pytest

from quartet_server.contract.settings import MEMORY_LIMIT_VARIABLE
from quartet_server.gateway.http.json_pieces import PIECE_BYTES
from quartet_server.gateway.pipelines.events import TextDelta
from quartet_server.gateway.pipelines.whole_choice import WholeChoice
from quartet_server.gateway.text.logprobs import PackedLogprobs, TokenLogprob
from quartet_server.wire.messages import Card
from tests.unit.gateway.client_calls import ask, said
from tests.unit.gateway.scripted import ANSWER, TEMPLATE, TOKENIZER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def worker():
    worker = Worker()
    worker.cards["org/chat"] = Card("f", "chat", 100_000, TOKENIZER.to_str(), TEMPLATE, image_token="<image>")
    return worker


def test_log_probabilities_take_no_more_than_is_reserved_and_charged():
    def token(number):
        return TokenLogprob(b" word", -number / 7, [(b" w%d" % rank, -rank / 3) for rank in range(20)])

    choice = WholeChoice()
    tracemalloc.start()
    try:
        charged = sum(choice.add(TextDelta(" word", [number], [token(number)])) for number in range(500))
        taken = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/quartet_server/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in taken.traces) <= charged <= 500 * PackedLogprobs.usual_bytes(20)
    assert list(choice.logprobs) == [token(number) for number in range(500)]


async def test_too_many_log_probabilities_are_refused_before_any_work_unless_streamed(gateway, worker):
    options = {"n": 16, "max_tokens": 90_000}
    with pytest.raises(openai.BadRequestError, match=r"log-probabilities of 1440000 tokens.* the limit is"):
        await ask(gateway, logprobs=True, top_logprobs=20, **options)
    with pytest.raises(openai.BadRequestError, match="log-probabilities of 1440000 tokens"):
        await gateway.client.completions.create(model="org/chat", prompt="hi", logprobs=20, **options)
    assert not worker.seen["generate"]
    chunks = [chunk async for chunk in await ask(gateway, logprobs=True, top_logprobs=20, stream=True, **options)]
    assert sum(chunk.choices[0].finish_reason == "stop" for chunk in chunks) == 16


async def test_an_answer_of_unknown_length_ends_when_it_outgrows_the_budget(worker, monkeypatch):
    monkeypatch.setenv(MEMORY_LIMIT_VARIABLE, str(1 << 20))
    tokenizer = type(TOKENIZER).from_str(TOKENIZER.to_str())
    tokenizer.add_tokens(["long" * 1000])
    worker.cards["org/chat"] = Card("f", "chat", 1000, tokenizer.to_str(), TEMPLATE, image_token="<image>")
    async with gateway_before(worker) as gateway:
        assert await said(ask(gateway)) == ANSWER
        worker.answer = [tokenizer.token_to_id("long" * 1000)] * 200
        with pytest.raises(openai.BadRequestError, match=r"not streamed.* the limit is"):
            await ask(gateway)
        await until(lambda: not worker.open.total())


async def test_a_large_answer_comes_in_pieces_and_equals_the_stream(gateway, worker):
    worker.answer *= 40
    body = {"model": "org/chat", "prompt": "hi", "n": 5, "max_tokens": 1000, "logprobs": 1}
    async with gateway.http.post("/v1/completions", json=body) as response:
        assert len(await response.read()) > PIECE_BYTES
        choices = (await response.json())["choices"]
    assert response.headers["transfer-encoding"] == "chunked"
    stream = await gateway.client.completions.create(**body | {"n": 1}, stream=True)
    chunks = [chunk.choices[0].model_dump() async for chunk in stream]
    streamed = {key: [item for chunk in chunks for item in chunk["logprobs"][key]] for key in chunks[0]["logprobs"]}
    assert [choice["logprobs"] for choice in choices] == [streamed] * 5
    assert [choice["text"] for choice in choices] == [ANSWER * 40] * 5
