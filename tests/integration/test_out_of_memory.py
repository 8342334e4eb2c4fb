"""The steps that a pod takes when the allocator refuses a pass its memory.

A test writes two numbers to the control file: the most rows that a pass may have, and how many larger passes fail.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.chat import ask, check
from tests.support.deployment import eventually, serve
from tests.support.prompts import picture

OTHERS = ["qwen2", "qwen3"]


@pytest.fixture(scope="module")
def deployment(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out-of-memory")
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[1] / "support/failing_allocator"),
        "FAILING_ALLOCATOR_FILE": str(folder / "rows"),
    }
    spec = {"models": [zoo.model(name) for name in ("llama", "llava", *OTHERS)], "memory": {"minResidency": "1h"}}
    with serve(folder, spec | {"visual": {"tensorParallel": 2}, "decode": {"replicas": 1}}, environment) as deployment:
        deployment.control = folder / "rows"
        yield deployment


@pytest.fixture
def pods(deployment):
    """Every decoder has a pool to release."""
    for name in OTHERS:
        ask(deployment, name, ["Hi"])
    yield deployment
    deployment.control.unlink()
    eventually(deployment.idle)


def others_with(pods, gauge):
    """Counts the other models for which this gauge is above zero."""
    return sum(pods.metric("decode", f"quartet_{gauge}", model=name) > 0 for name in OTHERS)


def test_first_the_other_models_release_what_they_can(pods, zoo):
    pods.control.write_text("0 1")
    check(pods, "llama", zoo["llama"], ["Hi"])
    assert others_with(pods, "kv_pages") == 0
    assert others_with(pods, "model_resident") == 2


def test_then_another_model_is_evicted(pods, zoo):
    pods.control.write_text("0 2")
    with pods.growth("decode", "model_evictions", reason="out_of_memory") as grown:
        check(pods, "llama", zoo["llama"], ["Hi"])
    assert grown == [1]
    assert others_with(pods, "kv_pages") == 0
    assert pods.metric("decode", "quartet_model_resident", model="llama") == 1


def test_then_the_batch_is_halved(pods, zoo):
    pods.control.write_text("2 1000")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: check(pods, "llama", zoo["llama"], [f"Hi {number}"], max_tokens=100), range(8)))
    assert int(pods.control.read_text().split()[1]) <= 1000 - 3


def test_and_at_last_that_request_alone_gets_a_503(pods, zoo):
    pods.control.write_text("0 1000")
    with pytest.raises(openai.InternalServerError, match="ran out of memory") as caught:
        ask(pods, "llama", ["Hi"])
    assert caught.value.status_code == 503
    assert caught.value.response.headers["retry-after"] == "2"
    pods.control.write_text("0 0")
    check(pods, "llama", zoo["llama"], ["Hi"])
    assert pods.metric("decode", "quartet_group_restarts_total") == 0


def test_one_rank_that_runs_out_restarts_its_group_and_the_request_is_answered(pods, zoo):
    pods.control.write_text("0 1 --rank=1")
    check(pods, "llava", zoo["llava"], [picture(1), "Why?"])
    assert pods.metric("visual", "quartet_group_restarts_total") == 1
