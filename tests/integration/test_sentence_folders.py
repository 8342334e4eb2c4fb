"""Folders that sentence-transformers saved, downloaded from a hub and served by pods, against that library."""

import json

import numpy as np
import openai
import pytest

from tests.support.deployment import serve
from tests.support.mirror import Mirror
from tests.support.sentence_models import EMBEDDERS, RERANKERS

pytestmark = pytest.mark.long

EMBEDDER_NAMES = [
    "prompted",
    "templated",
    "every_head",
    "routed_backbones",
    "early_layout",
    "model2vec",
    "routed_heads",
    "gte",
    "t5",
]
TEXTS = ["Cats purr.", "  Tax LAW is long. ", "Words " * 30]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    savers = {name: EMBEDDERS[name] for name in EMBEDDER_NAMES} | RERANKERS
    references = {name: save(root / name) for name, save in savers.items()}
    models = [{"name": name, "uri": f"hf://org/{name}"} for name in references]
    next(model for model in models if model["name"] == "language_model")["task"] = "rerank"
    with Mirror().running() as mirror:
        for name in references:
            mirror.publish(f"org/{name}", root / name)
        environment = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(root / "cache"), "HF_HUB_OFFLINE": "0"}
        with serve(root, {"models": models, "prefill": {"replicas": 1}}, environment) as deployment:
            yield deployment, references


def post(deployment, route, **body):
    return json.loads(deployment.client.post(route, body={**body, "truncate": True}, cast_to=str))


@pytest.mark.parametrize("name", EMBEDDER_NAMES)
def test_embeddings_equal_the_librarys(served, name):
    deployment, references = served
    library = references[name]
    for fields, expected in (
        ({}, library.encode(TEXTS)),
        ({"input_type": "query"}, library.encode_query(TEXTS)),
        ({"input_type": "document"}, library.encode_document(TEXTS)),
        ({"prompt_name": "query"}, library.encode(TEXTS, prompt_name="query")),
        ({"prompt": "Mine: "}, library.encode(TEXTS, prompt="Mine: ")),
    ):
        answer = post(deployment, "/embeddings", model=name, input=TEXTS, **fields)
        np.testing.assert_allclose([entry["embedding"] for entry in answer["data"]], expected, atol=1e-3)


@pytest.mark.parametrize("fields", [{}, {"prompt": "Mine: "}])
@pytest.mark.parametrize("name", RERANKERS)
def test_scores_equal_the_librarys(served, name, fields):
    deployment, references = served
    results = post(deployment, "/rerank", model=name, query="cats", documents=TEXTS, **fields)["results"]
    ours = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    expected = references[name].predict([("cats", text) for text in TEXTS], **fields)
    assert np.ptp(expected) > 0.005
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_an_unknown_prompt_is_a_400_that_lists_the_known_ones(served):
    with pytest.raises(openai.BadRequestError, match="query, document, topic"):
        post(served[0], "/embeddings", model="prompted", input="a", prompt_name="poem")
