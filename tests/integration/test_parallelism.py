"""Every family, through separate pods whose roles have several ranks, against transformers."""

import gzip
import io
import json
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import check, question, transcribe
from tests.support.deployment import TOKEN, eventually, serve
from tests.support.prompts import sound
from tests.support.zoo import ZOO

TENSOR, DATA = {"tensorParallel": 2}, {"dataParallel": 2}
LAYOUTS = {
    "tensor": {"visual": TENSOR, "audio": TENSOR, "prefill": TENSOR, "decode": TENSOR},
    "data, from a cut prefill": {"visual": DATA, "audio": DATA, "prefill": TENSOR, "decode": DATA},
    "data, to a cut decode": {"prefill": DATA, "decode": TENSOR},
}
OMNI = "qwen2.5-omni"


@pytest.fixture(scope="module", params=[pytest.param(it, marks=[pytest.mark.long] * ("data" in it)) for it in LAYOUTS])
def pods(request, zoo, tmp_path_factory):
    two_levels = zoo.model("qwen2", name="two levels", kvCache={"prefixSize": 0, "hostSize": "1Mi"})
    spec = {"models": [*map(zoo.model, [*ZOO, "whisper"]), two_levels], **LAYOUTS[request.param]}
    with serve(tmp_path_factory.mktemp("parallel"), spec) as deployment:
        deployment.layout = LAYOUTS[request.param]
        yield deployment


def roles(pods, shape):
    return [role for role, given in pods.layout.items() if given is shape]


@pytest.mark.parametrize("name", ZOO)
def test_logits_equal_transformers(pods, zoo, name):
    with pods.growth("decode", "prefill_tokens", "handoff_bytes", model=name) as grown:
        first, second = (check(pods, name, zoo[name], question(zoo[name])) for _ in range(2))
    assert grown[0] == 0 < grown[1]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
    assert cached[0] == 0 < first.usage.prompt_tokens - 33 < cached[1]


def test_a_transcript_equals_transformers(pods, zoo):
    assert transcribe(pods, sound(1)) == zoo["whisper"](sound(1)) != zoo["whisper"](sound(2))


def test_requests_at_once_use_every_group_and_get_their_own_answers(pods, zoo):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check(pods, OMNI, zoo[OMNI], question(zoo[OMNI], seed)), range(10, 22, 2)))
    for role in roles(pods, DATA):
        assert all(pods.metric(role, "quartet_steps_total", model=OMNI, group=group) for group in "01")
    eventually(pods.idle)


def test_a_prefix_comes_back_from_the_hosts_memory(pods, zoo):
    replies = [check(pods, "two levels", zoo["qwen2"], question(zoo["qwen2"])) for _ in range(2)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens >= 256
    for role in ("prefill", "decode"):
        assert pods.metric(role, "quartet_kv_pages_cached", model="two levels") == 0
        assert pods.metric(role, "quartet_kv_host_pages_cached", model="two levels") > 0


def test_a_model_that_cannot_be_cut_runs_on_one_rank_and_says_what_would_work(pods):
    reports = {pod["report"]["role"]: pod["report"]["models"] for pod in pods.status()["pods"]}
    for role in {"prefill", "decode"} & set(roles(pods, TENSOR)):
        (note,) = reports[role]["three heads"]["notes"]
        assert note.endswith("These tensorParallel sizes work: 1, 3.")
        assert not any(model["notes"] for name, model in reports[role].items() if name != "three heads")
        held = [pods.metric(role, "quartet_weight_bytes", model="three heads", rank=rank) for rank in "01"]
        assert held[0] > 0 == held[1]


def test_ps_shows_each_role_group_and_rank(pods):
    for role, shape in pods.layout.items():
        second = "g0-r1" if shape is TENSOR else "g1-r0"
        assert sorted(rank.name() for rank in pods.ranks(role)) == [f"{role}-g0-r0", f"{role}-{second}"]


def test_one_call_profiles_every_rank_of_a_role(pods, zoo):
    url, headers = f"{pods.url}/admin/profile?role=decode&seconds=1", {"Authorization": f"Bearer {TOKEN}"}
    with ThreadPoolExecutor(1) as pool:
        archive = pool.submit(lambda: urllib.request.urlopen(urllib.request.Request(url, b"", headers)).read())
        while not archive.done():
            check(pods, "llama", zoo["llama"], ["Hi"], extra_body={"disable_prompt_cache": True})
    with zipfile.ZipFile(io.BytesIO(archive.result())) as files:
        traces = [json.loads(gzip.decompress(files.read(name)))["traceEvents"] for name in files.namelist()]
    assert len(traces) == 2
    assert all(any(event["name"] == "llama/decoder.forward" for event in trace) for trace in traces)
