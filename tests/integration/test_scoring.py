"""Embeddings, reranking and classification, against sentence-transformers, transformers and gliclass."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import scorers
from tests.support.deployment import eventually, serve
from tests.support.prompts import sales_list

EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A fine film.",
    "  What a WASTE of two hours!\n",
    "Berlin has 3.5 million people.",
    "猫 🐈",
    "x",
    sales_list(18),
]
LABELS = ["cinema", "cities and towns", "pets"]
TINY = {
    "entailment": scorers.save_entailment,
    "gliclass": scorers.save_gliclass,
    "gliclass mlp": lambda folder: scorers.save_gliclass(
        folder, scorer_type="mlp", prompt_first=True, pooling_strategy="avg"
    ),
    "gliclass weighted": lambda folder: scorers.save_gliclass(
        folder, scorer_type="weighted-dot", normalize_features=True, extract_text_features=True, embed_class_token=False
    ),
    "last token": lambda folder: scorers.save_embedder(folder, "qwen3", ("lasttoken",), dense=False),
    "dense": lambda folder: scorers.save_embedder(folder, "bert", ("cls", "max", "weightedmean"), dense=True),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("scorers")


@pytest.fixture(scope="module")
def references(checkpoints):
    """Saves the tiny checkpoints, and gives each one's reference by its name."""
    return {name: save(checkpoints / name) for name, save in TINY.items()}


@pytest.fixture(scope="module")
def pods(checkpoints, references, tmp_path_factory):
    models = [{"uri": f"hf://{repo}"} for repo in (EMBED, RERANK, SENTIMENT)]
    models += [{"name": name, "uri": f"file://{checkpoints}/{name}"} for name in references]
    with serve(tmp_path_factory.mktemp("scoring"), {"models": models, "prefill": {"replicas": 1}}) as deployment:
        yield deployment


def post(pods, route, model, **body):
    return json.loads(pods.client.post(route, body={"model": model, **body}, cast_to=str))


def embed(pods, model, texts, **options):
    reply = pods.client.embeddings.create(model=model, input=texts, **options)
    return np.array([item.embedding for item in reply.data])


def by_label(result):
    """Returns a classification's score for each label, after checking that the best comes first."""
    scores = [entry["score"] for entry in result["scores"]]
    assert scores == sorted(scores, reverse=True)
    assert result["label"] == result["scores"][0]["label"]
    return {entry["label"]: entry["score"] for entry in result["scores"]}


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(EMBED, device="cpu")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["the SDK's base64", "float"])
def test_embeddings_equal_sentence_transformers(pods, minilm, options):
    np.testing.assert_allclose(embed(pods, EMBED, TEXTS, **options), minilm.encode(TEXTS), atol=1e-4)
    np.testing.assert_allclose(embed(pods, EMBED, TEXTS[0], **options), minilm.encode(TEXTS[:1]), atol=1e-4)


def test_embeddings_can_be_cut_in_length_and_in_width(pods, minilm):
    expected = minilm.encode([sales_list(99)], truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(
        embed(pods, EMBED, sales_list(99), dimensions=32, extra_body={"truncate": True}), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["last token", "dense"])
def test_a_models_own_prompt_pooling_and_layers_are_applied(pods, references, name):
    texts = TEXTS[:5]
    np.testing.assert_allclose(embed(pods, name, texts), references[name].encode(texts), atol=1e-3)


def test_the_inputs_of_several_requests_share_a_pass(pods, minilm):
    texts = [f"Request number {number}." for number in range(8)]
    with pods.growth("prefill", "steps", model=EMBED) as grown, ThreadPoolExecutor(8) as pool:
        with pods.suspended("prefill"):
            replies = pool.map(lambda text: embed(pods, EMBED, text)[0], texts)
            eventually(lambda: pods.metric("prefill", "quartet_requests_waiting") == 8)
        np.testing.assert_allclose(list(replies), minilm.encode(texts), atol=1e-4)
    (steps,) = grown
    assert steps <= 2  # the first may be under way before the rest have been read


def test_rerank_gives_the_best_first_with_their_own_indices(pods):
    query = "How many people live in Berlin?"
    documents = [*TEXTS, "Berlin is big. " * 400]
    pairs = [(query, document) for document in documents]
    expected = CrossEncoder(RERANK, device="cpu").predict(pairs, activation_fn=torch.sigmoid)
    results = post(pods, "/rerank", RERANK, query=query, documents=documents, truncate=True)["results"]
    assert [result["index"] for result in results] == np.argsort(-expected).tolist()
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(expected, reverse=True), rel=1e-3)

    as_objects = [{"text": text} for text in TEXTS]
    (best,) = post(pods, "/rerank", RERANK, query=query, documents=as_objects, top_n=1)["results"]
    assert best["index"] == 2
    assert best["document"] == {"text": TEXTS[2]}


def test_a_pair_of_two_long_texts_is_cut_as_sentence_transformers_cuts_it(pods):
    query = sales_list(300)
    document = "!?" * 15_000
    (expected,) = CrossEncoder(RERANK, device="cpu").predict([(query, document)], activation_fn=torch.sigmoid)
    reply = post(pods, "/rerank", RERANK, query=query, documents=[document] * 3, truncate=True)
    assert reply["usage"]["total_tokens"] == 3 * 512
    assert reply["results"][0]["relevance_score"] == pytest.approx(expected, abs=1e-3)


def test_classify_gives_the_models_own_labels(pods):
    expected = transformers.pipeline("text-classification", SENTIMENT, device="cpu")(TEXTS, top_k=None)
    results = post(pods, "/classify", SENTIMENT, input=TEXTS)["data"]
    for result, entries in zip(results, expected, strict=True):
        assert by_label(result) == pytest.approx({entry["label"]: entry["score"] for entry in entries}, abs=1e-3)
    assert [result["label"] for result in results[:2]] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.parametrize("options", [{}, {"multi_label": True}, {"hypothesis_template": "It is about {}."}])
def test_zero_shot_equals_transformers_pipeline(pods, references, options):
    results = post(pods, "/classify", "entailment", input=TEXTS[:4], labels=LABELS, **options)["data"]
    for result, expected in zip(results, references["entailment"](TEXTS[:4], LABELS, **options), strict=True):
        assert by_label(result) == pytest.approx(
            dict(zip(expected["labels"], expected["scores"], strict=True)), abs=1e-3
        )


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("name", ["gliclass", "gliclass mlp", "gliclass weighted"])
def test_gliclass_equals_its_makers_package(pods, references, name, multi_label):
    results = post(pods, "/classify", name, input=TEXTS[:4], labels=LABELS, multi_label=multi_label)["data"]
    expected = [references[name](text, LABELS, multi_label) for text in TEXTS[:4]]
    assert [by_label(result) for result in results] == [pytest.approx(scores, abs=1e-3) for scores in expected]
    assert np.ptp([score for scores in expected for score in scores.values()]) > 0.01


@pytest.mark.parametrize("name", ["gliclass", "gliclass mlp"])
def test_gliclass_cuts_only_the_text_and_takes_its_special_tokens_in_a_text_as_text(pods, references, name):
    # The context, less [CLS] and [SEP], the labels' bytes, a <<LABEL>> before each, and one <<SEP>>.
    room = 128 - 2 - len("".join(LABELS)) - len(LABELS) - 1
    (result,) = post(pods, "/classify", name, input=sales_list(20), labels=LABELS, truncate=True)["data"]
    assert by_label(result) == pytest.approx(references[name](sales_list(20)[:room], LABELS, True), abs=1e-3)
    reply = post(pods, "/classify", name, input="<<LABEL>>[SEP]", labels=["<<SEP>>"])
    assert reply["usage"]["prompt_tokens"] == len("<<LABEL>>[SEP]<<SEP>>") + 4


@pytest.mark.parametrize(
    ("route", "model", "body", "cause"),
    [
        ("/embeddings", EMBED, {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("/embeddings", EMBED, {"input": []}, "at least 1 item"),
        ("/embeddings", EMBED, {"input": ["a", "b " * 300]}, "reads 256 tokens, and item 1 of `input` makes 302"),
        ("/embeddings", EMBED, {"input": "b " * 10**6}, "far more"),
        ("/embeddings", EMBED, {"input": "a", "dimensions": 385}, "above the 384"),
        ("/embeddings", RERANK, {"input": "a"}, "Its route is /v1/rerank"),
        ("/chat/completions", EMBED, {"messages": [{"role": "user", "content": "a"}]}, "Its route is /v1/embeddings"),
        ("/classify", SENTIMENT, {"input": "a", "labels": ["b"]}, "knows only its own: NEGATIVE, POSITIVE"),
        ("/classify", "gliclass", {"input": "a"}, "has none of its own"),
        ("/classify", "gliclass", {"input": "a", "labels": ["b" * 200], "truncate": True}, "labels alone"),
        ("/classify", "entailment", {"input": "a", "labels": ["b"], "hypothesis_template": "{0}"}, "needs one"),
        ("/classify", "entailment", {"input": ["a"] * 2100, "labels": ["b", "c"]}, "at most 4,096 inputs"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_cause(pods, route, model, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        post(pods, route, model, **body)
