"""Callers through real pods, with keys from a folder."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import ask, check
from tests.support.deployment import eventually, serve
from tests.support.prompts import picture

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    for name in ("team-a", "team-b"):
        (keys / name).write_text(f"key of {name}\n")
    gateway = {"isolateCaches": True, "callers": [{"name": "team-a", "priority": 1}]}
    spec = {"models": [zoo.model("llava")], "prefill": {}, "decode": {"maxBatchSize": 4}, "gateway": gateway}
    with serve(tmp_path_factory.mktemp("pods"), spec, {"QUARTET_API_KEYS_DIR": str(keys)}) as pods:
        yield pods


def as_caller(pods, name):
    view = copy.copy(pods)
    view.client = pods.client.with_options(api_key=f"key of {name}")
    return view


def test_callers_share_no_prefix_and_no_embedding(pods, zoo):
    def reuse(name):
        with pods.growth("prefill", "embedding_cache_hits") as hits:
            reply = check(as_caller(pods, name), "llava", zoo["llava"], ["Look closely. " * 10, picture(1), "Why?"])
        return bool(reply.usage.prompt_tokens_details.cached_tokens), *hits

    assert [reuse(name) for name in ("team-a", "team-b", "team-a")] == [(False, 0), (False, 0), (True, 1)]


def test_a_caller_passes_anothers_flood_whose_answers_do_not_change(pods, zoo):
    flooder = as_caller(pods, "team-b")
    with ThreadPoolExecutor(8) as pool, pods.growth("decode", "paused") as paused:
        flood = [pool.submit(ask, flooder, "llava", ["Go on."], max_tokens=1500) for _ in range(8)]
        eventually(lambda: pods.metric("decode", "quartet_requests_waiting") == 4)
        check(as_caller(pods, "team-a"), "llava", zoo["llava"], ["May I?"])
        answers = {tuple(reply.result().choices[0].token_ids) for reply in flood}
    assert len(answers) == 1
    assert paused[0] >= 1
