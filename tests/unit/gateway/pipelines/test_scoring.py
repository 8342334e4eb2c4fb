"""What it costs to tokenise the inputs of an embedder, a reranker or a classifier."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

from quartet_server.contract.report import ModelReport
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.pipelines.scoring import ScoringInputs
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, ScoringCard
from tests.unit.gateway.client_calls import ask, said
from tests.unit.gateway.scripted import ANSWER, MODELS, gateway_before, until
from tests.unit.gateway.tokenizers_for_tests import byte_level

pytestmark = pytest.mark.timeout(60)

QUERY = "the cat sat " * 2600
PAIRING = byte_level()
PAIRING.post_processor = processors.BertProcessing(
    *((text, PAIRING.token_to_id(text)) for text in ("<|end|>", "<|start|>"))
)
SHORT_MODEL = ServedModel.of("m", Card("f", "rerank", 12, PAIRING.to_str()))


@pytest.fixture
async def gateway(worker):
    for task in ("rerank", "classify"):
        scoring = ScoringCard(labels=["contradiction", "entailment"])
        worker.cards[task] = Card("f", task, 512, PAIRING.to_str(), scoring=scoring)
        worker.models[task] = ModelReport(state="ready", fingerprint="f")
    models = [*MODELS, GatewayModel(name="rerank"), GatewayModel(name="classify")]
    async with gateway_before(worker, models=models) as gateway:
        yield gateway


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that have been tokenised."""
    texts = []
    encoding = ModelTokenizer.encoding
    monkeypatch.setattr(ModelTokenizer, "encoding", lambda self, text: texts.append(text) or encoding(self, text))
    return texts


async def post(gateway, task, **body):
    async with gateway.http.post(f"/v1/{task}", json={"model": task, "truncate": True, **body}) as response:
        return response.status, await response.text()


@given(st.integers(0, 20), st.lists(st.integers(0, 20), min_size=1, max_size=3))
def test_pairs_that_share_a_text_are_cut_as_the_library_cuts_each(query_length, document_lengths):
    query = "0123456789abcdefghij".upper()[:query_length]
    documents = ["zyxwvZYXWV!?#$%&()*+"[:length] for length in document_lengths]
    inputs = ScoringInputs(SHORT_MODEL, truncate=True, param="documents")
    inputs.add_pairs(query, list(enumerate(documents)))
    library = type(PAIRING).from_str(PAIRING.to_str())
    library.enable_truncation(12)
    expected = [library.encode(query, document) for document in documents]
    assert inputs.ids == [encoding.ids for encoding in expected]
    assert inputs.token_types == [encoding.type_ids for encoding in expected]


async def test_a_long_query_with_too_many_documents_is_refused_from_the_first_pair(gateway, tokenized):
    status, text = await post(gateway, "rerank", query=QUERY, documents=["a"] * 4096)
    assert status == 400
    assert "500,000 tokens" in text
    assert tokenized == [QUERY, "a"]


async def test_too_many_hypotheses_are_refused_before_any_is_tokenised(gateway, tokenized):
    status, text = await post(gateway, "classify", input=["a"] * 100, labels=list(map(str, range(100))))
    assert status == 400
    assert "4,096 inputs" in text
    assert tokenized == []


async def test_reranks_hold_up_no_chat_and_stop_when_their_clients_leave(gateway, monkeypatch):
    documents = []
    go_on = threading.Event()
    encoding = ModelTokenizer.encoding

    def stall_on_documents(tokenizer, text):
        if text == "document":
            documents.append(text)
            go_on.wait(60)
        return encoding(tokenizer, text)

    monkeypatch.setattr(ModelTokenizer, "encoding", stall_on_documents)
    reranks = [
        asyncio.create_task(post(gateway, "rerank", query=QUERY, documents=["document"] * 900)) for _ in range(6)
    ]
    await gateway.shows("/metrics", "open_requests 6")
    await until(lambda: documents)
    assert await said(ask(gateway)) == ANSWER
    for rerank in reranks:
        rerank.cancel()
    await gateway.shows("/metrics", "open_requests 0")
    go_on.set()
    status, _ = await post(gateway, "rerank", query=QUERY, documents=["a"] * 4096)  # it takes its turn behind them
    assert status == 400
    assert len(documents) == 1


@pytest.mark.parametrize("most_tokens", [7, 50])
def test_inputs_are_truncated_to_the_length_asked_for_as_the_tokenizer_would(most_tokens):
    inputs = ScoringInputs(SHORT_MODEL, True, "input", most_tokens=most_tokens)
    inputs.add(0, QUERY[:120])
    reference = Tokenizer.from_str(PAIRING.to_str())
    reference.enable_truncation(min(most_tokens, 12))
    assert inputs.ids == [reference.encode(QUERY[:120]).ids]


def test_a_truncation_that_leaves_no_text_is_refused():
    with pytest.raises(ServingError, match="would have no text"):
        ScoringInputs(SHORT_MODEL, True, "input", most_tokens=2).add(0, "the cat")
