"""The routes that vLLM's, Cohere's and Jina's clients call."""

import json
from importlib.metadata import version

import pytest

from quartet_server.contract.report import ModelReport
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire.messages import Card, ScoringCard
from tests.unit.gateway.client_calls import ask, image
from tests.unit.gateway.scripted import MODELS, TOKENIZER, Worker, gateway_before, until

pytestmark = pytest.mark.timeout(60)

TEXT = "the cat sat 日本語"
START = TOKENIZER.token_to_id("<|start|>")
RANKING = {"model": "rerank", "query": "the", "documents": ["the cat", "the cat sat on the mat", {"text": "the"}]}


@pytest.fixture
async def gateway(worker):
    worker.cards["rerank"] = Card("f", "rerank", 10, TOKENIZER.to_str(), scoring=ScoringCard())
    worker.cards["voice"] = Card("f", "speak", 10, "")
    worker.models |= {name: ModelReport(state="ready", fingerprint="f") for name in ("rerank", "voice")}
    models = [*MODELS, GatewayModel(name="rerank"), GatewayModel(name="voice")]
    async with gateway_before(worker, models=models) as gateway:
        yield gateway


async def post(gateway, path, status=200, **body):
    async with gateway.http.post(path, json={"model": "org/chat", **body}) as response:
        assert response.status == status, await response.text()
        return await response.json()


async def test_health_is_readiness_and_like_the_version_needs_no_key(monkeypatch, worker):
    monkeypatch.setenv("QUARTET_API_KEY", "key")
    worker.alive = False
    async with gateway_before(worker) as gateway:
        assert (await gateway.get("/health")).status == 503
        worker.alive = True
        await gateway.shows("/health", '"ok"')
        assert json.loads((await gateway.get("/version")).text) == {"version": version("quartet")}


async def test_a_text_is_tokenised_and_comes_back(gateway):
    expected = TOKENIZER.encode(TEXT)
    reply = await post(gateway, "/tokenize", prompt=TEXT, return_token_strs=True)
    assert reply == {
        "count": len(expected),
        "max_model_len": 100,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert await post(gateway, "/detokenize", tokens=[START, *expected.ids]) == {"prompt": f"<|start|>{TEXT}"}
    assert START not in (await post(gateway, "/tokenize", prompt="<|start|>"))["tokens"]
    assert (await post(gateway, "/tokenize", prompt="<|start|>", allow_special_tokens=True))["tokens"] == [START]


async def test_messages_count_as_in_a_chats_usage_with_their_images(gateway, worker):
    parts = [{"type": "text", "text": TEXT}, image(b"abcde")]
    reply = await post(gateway, "/tokenize", messages=[{"role": "user", "content": parts}])
    assert not worker.seen["generate"]
    await until(lambda: not worker.open["encode"])
    answer = await ask(gateway, *parts, extra_body={"return_token_ids": True})
    assert reply["tokens"] == answer.prompt_token_ids
    assert reply["count"] == answer.usage.prompt_tokens


@pytest.mark.long
async def test_a_prompt_that_is_too_long_for_the_model_is_still_counted(gateway):
    text = "the cat " * 10_000
    count = len(TOKENIZER.encode(text))
    assert (await post(gateway, "/tokenize", prompt=text))["count"] == count
    assert (await post(gateway, "/tokenize", messages=[{"role": "user", "content": text}]))["count"] == count
    assert (await post(gateway, "/tokenize", prompt=text, truncate_prompt_tokens=7))["count"] == 7


async def test_the_only_model_need_not_be_named():
    async with gateway_before(Worker(), models=MODELS[:1]) as gateway:
        reply = await post(gateway, "/tokenize", model=None, messages=[{"role": "user", "content": "the"}])
    assert reply["count"] == 1


async def test_what_cannot_be_answered_is_refused(gateway):
    messages = [{"role": "user", "content": "a"}]
    cases = [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": messages}, "messages"),
        ("/tokenize", {"messages": messages, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"prompt": "a", "model": None}, "model"),
        ("/tokenize", {"prompt": "a", "model": "voice"}, "model"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/rerank", {**RANKING, "rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {**RANKING, "documents": ["the cat " * 20]}, "documents"),
    ]
    for path, body, param in cases:
        assert (await post(gateway, path, 400, **body))["error"]["param"] == param


async def test_each_rerank_route_gives_the_same_ranking_in_its_own_shape(gateway):
    released, jina, cohere = [await post(gateway, f"{prefix}/rerank", **RANKING) for prefix in ("/v1", "", "/v2")]
    assert [result["index"] for result in released["results"]] == [1, 0, 2]
    assert jina["results"] == released["results"]
    for result in released["results"]:
        del result["document"]
    assert cohere["results"] == released["results"]
    assert cohere["meta"] == {"api_version": {"version": "2"}}


async def test_coheres_route_truncates_and_can_cut_each_document(gateway, worker):
    await post(gateway, "/v2/rerank", **RANKING | {"documents": ["the cat " * 20]})
    assert len(worker.seen["score"][-1].ids[0]) == 10
    await post(gateway, "/v2/rerank", **RANKING, max_tokens_per_doc=3)
    texts = [TOKENIZER.decode(ids[1:]) for ids in worker.seen["score"][-1].ids]
    assert texts == ["the cat", "the cat sat", "the"]


def test_a_document_that_spells_special_tokens_is_cut_as_plain_text():
    tokenizer = ModelTokenizer(TOKENIZER.to_str())
    quoted = tokenizer.quote("a<|start|><|end|>b")
    ids = tokenizer.encode(quoted)
    for tokens in range(1, len(ids) + 1):
        assert tokenizer.encode(tokenizer.beginning(quoted, tokens)) == ids[:tokens]
