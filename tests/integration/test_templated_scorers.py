"""Embedders and rerankers that sentence-transformers saved with a chat template, against that library."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.support.deployment import ONE_POD, serve
from tests.support.engine import save_tiny
from tests.support.zoo import TEXT, save_tokenizer

pytestmark = pytest.mark.long

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content | trim }}<|im_end|>{% endfor %}"
    "<s>So:"
)
TEXTS = ["Cats purr.", "  Tax law is long. ", "Words " * 30]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    root = tmp_path_factory.mktemp("templated")
    config = partial(transformers.Qwen3Config, **TEXT, head_dim=12)
    save_tiny(root / "base", config(), transformers.AutoModel)
    save_tiny(root / "causal", config(tie_word_embeddings=True))
    save_tiny(root / "head", config(num_labels=1), transformers.AutoModelForSequenceClassification)
    for name in ("base", "causal", "head"):
        tokenizer = save_tokenizer(root / name, TEMPLATE)
        tokenizer.add_tokens(["yes", "no"])
        tokenizer.add_special_tokens({"pad_token": "!"})
        tokenizer.model_max_length = 100
        tokenizer.save_pretrained(root / name)
    options = {"device": "cpu", "prompts": {"task": "Judge it."}, "default_prompt_name": "task"}
    references = {"embed": SentenceTransformer(str(root / "base"), **options)}
    references |= {f"rerank-{name}": CrossEncoder(str(root / name), **options) for name in ("causal", "head")}
    for name, reference in references.items():
        reference.save(str(root / name))
    models = [{"name": name, "uri": f"file://{root / name}"} for name in references]
    with serve(root, {"models": models, **ONE_POD}) as deployment:
        yield deployment, references


def post(deployment, route, **body):
    return json.loads(deployment.client.post(route, body={**body, "truncate": True}, cast_to=str))


def test_embeddings_equal_the_librarys(served):
    deployment, references = served
    ours = [entry["embedding"] for entry in post(deployment, "/embeddings", model="embed", input=TEXTS)["data"]]
    np.testing.assert_allclose(ours, references["embed"].encode(TEXTS), atol=1e-3)


@pytest.mark.parametrize("name", ["rerank-causal", "rerank-head"])
def test_scores_equal_the_librarys(served, name):
    deployment, references = served
    results = post(deployment, "/rerank", model=name, query="cats", documents=TEXTS)["results"]
    ours = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    expected = references[name].predict([("cats", text) for text in TEXTS], activation_fn=torch.nn.Sigmoid())
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(ours, expected, atol=1e-3)
