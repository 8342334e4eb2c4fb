"""Every family, through separate pods whose roles have several ranks, against transformers."""

import gzip
import io
import json
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import check, crowded_by_choices, question, transcribe
from tests.support.deployment import TOKEN, eventually, serve
from tests.support.prompts import sound
from tests.support.zoo import ZOO

TENSOR = {"tensorParallel": 2}
DATA = {"dataParallel": 2}
LAYOUTS = {
    "tensor": {"visual": TENSOR, "audio": TENSOR, "prefill": TENSOR, "decode": TENSOR},
    "data, from a sharded prefill": {"visual": DATA, "audio": DATA, "prefill": TENSOR, "decode": DATA},
    "data, to a sharded decode": {"prefill": DATA, "decode": TENSOR},
}
LAYOUT_PARAMS = [pytest.param(name, marks=pytest.mark.long if "data" in name else ()) for name in LAYOUTS]
OMNI = "qwen2.5-omni"


@pytest.fixture(scope="module", params=LAYOUT_PARAMS)
def pods(request, zoo, tmp_path_factory):
    two_levels = zoo.model("qwen2", name="two levels", kvCache={"prefixSize": 0, "hostSize": "1Mi"})
    spec = {"models": [*map(zoo.model, [*ZOO, "whisper"]), two_levels], **LAYOUTS[request.param]}
    with serve(tmp_path_factory.mktemp("parallel"), spec) as deployment:
        deployment.layout = LAYOUTS[request.param]
        yield deployment


def roles_with(pods, parallelism):
    """Returns the roles that the layout gives `TENSOR`, or `DATA`."""
    return [role for role in pods.layout if pods.layout[role] is parallelism]


@pytest.mark.long
def test_a_request_is_answered_before_any_of_anothers_128_choices_ends(pods, zoo):
    with crowded_by_choices(pods, OMNI):
        check(pods, OMNI, zoo[OMNI], ["Why?"])


@pytest.mark.parametrize("name", ZOO)
def test_logits_equal_transformers(pods, zoo, name):
    with pods.growth("decode", "prefill_tokens", "handoff_bytes", model=name) as grown:
        first = check(pods, name, zoo[name], question(zoo[name]))
        second = check(pods, name, zoo[name], question(zoo[name]))
    tokens_prefilled_in_decode, handoff_bytes = grown
    assert tokens_prefilled_in_decode == 0
    assert handoff_bytes > 0
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert first.usage.prompt_tokens > 33
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 33


def test_a_transcript_equals_transformers(pods, zoo):
    expected = zoo["whisper"](sound(1))
    assert transcribe(pods, sound(1)) == expected
    assert zoo["whisper"](sound(2)) != expected  # so the tiny model's text does depend on the sound


def test_requests_at_once_use_every_replica_and_get_their_own_answers(pods, zoo):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check(pods, OMNI, zoo[OMNI], question(zoo[OMNI], seed)), range(10, 22, 2)))
    for role in roles_with(pods, DATA):
        assert all(pods.metric(role, "quartet_steps_total", model=OMNI, group=group) for group in "01")
    eventually(pods.idle)


def test_a_prefix_comes_back_from_the_hosts_memory(pods, zoo):
    replies = [check(pods, "two levels", zoo["qwen2"], question(zoo["qwen2"])) for _ in range(2)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens >= 256
    for role in ("prefill", "decode"):
        assert pods.metric(role, "quartet_kv_pages_cached", model="two levels") == 0
        assert pods.metric(role, "quartet_kv_host_pages_cached", model="two levels") > 0


def test_a_model_that_cannot_be_sharded_runs_on_one_rank_and_says_what_would_work(pods):
    reports = {pod["report"]["role"]: pod["report"]["models"] for pod in pods.status()["pods"]}
    for role in {"prefill", "decode"} & set(roles_with(pods, TENSOR)):
        (note,) = reports[role]["three heads"]["notes"]
        assert note.endswith("These tensorParallel sizes work: 1, 3.")
        assert not any(model["notes"] for name, model in reports[role].items() if name != "three heads")
        held = [pods.metric(role, "quartet_weight_bytes", model="three heads", rank=rank) for rank in "01"]
        assert held[0] > 0
        assert held[1] == 0


def test_ps_shows_each_role_group_and_rank(pods):
    for role, parallelism in pods.layout.items():
        second = "g0-r1" if parallelism is TENSOR else "g1-r0"
        assert sorted(rank.name() for rank in pods.ranks(role)) == [f"{role}-g0-r0", f"{role}-{second}"]


def test_one_call_profiles_every_rank_of_a_role(pods, zoo):
    url = f"{pods.url}/admin/profile?role=decode&seconds=1"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with ThreadPoolExecutor(1) as pool:
        archive = pool.submit(lambda: urllib.request.urlopen(urllib.request.Request(url, b"", headers)).read())
        while not archive.done():
            check(pods, "llama", zoo["llama"], ["Hi"], extra_body={"disable_prompt_cache": True})
    with zipfile.ZipFile(io.BytesIO(archive.result())) as files:
        traces = [json.loads(gzip.decompress(files.read(name)))["traceEvents"] for name in files.namelist()]
    assert len(traces) == 2
    assert all(any(event["name"] == "llama/decoder.forward" for event in trace) for trace in traces)
