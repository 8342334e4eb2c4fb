"""Replicas whose ranks are spread over several pods, against transformers."""

import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from quartet_server.wire import nodes
from tests.support.chat import ask, check, question
from tests.support.deployment import TOKEN, eventually, fetch, serve
from tests.support.lora import save_lora
from tests.support.mirror import Fault, Mirror

pytestmark = pytest.mark.long

GROUP = {"nodes": 2, "tensorParallel": 2}


@pytest.fixture(scope="module")
def deployment(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    adapted = replace(zoo["llama"], model=save_lora(root / "lora", zoo["llama"].model))
    models = [zoo.model("llama", adapters=[{"name": "adapted", "uri": "hf://team/lora"}]), zoo.model("llava")]
    spec = {"models": [*models, zoo.model("three heads")], "prefill": GROUP, "decode": GROUP | {"segmentTokens": 64}}
    with Mirror().running() as mirror:
        mirror.publish("team/lora", root / "lora")
        environment = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(root / "cache"), "HF_HUB_OFFLINE": "0"}
        with serve(root, spec, environment) as deployment:
            deployment.adapted = adapted
            yield deployment


@pytest.fixture
def pods(deployment):
    yield deployment
    eventually(deployment.healthy, seconds=240)
    eventually(deployment.idle)
    assert len(deployment.processes("quartet_server.rank")) == 4


def members(pods, role):
    """The reports of the role's pods by their addresses, the leader's first."""
    reports = {pod["address"]: pod["report"] for pod in pods.status()["pods"] if pod["report"]["role"] == role}
    return dict(sorted(reports.items(), key=lambda item: bool(item[1]["follower"])))


@pytest.mark.parametrize("name", ["llama", "llava", "three heads"])
def test_logits_equal_transformers_with_the_kv_handed_from_group_to_group(pods, zoo, name):
    with pods.growth("decode", "prefill_tokens", "handoff_bytes", model=name) as grown:
        check(pods, name, zoo[name], question(zoo[name]))
    tokens_prefilled_in_decode, handoff_bytes = grown
    assert tokens_prefilled_in_decode == 0
    assert handoff_bytes > 0


def test_an_adapter_gives_pefts_answer(pods):
    check(pods, "adapted", pods.adapted, ["Why?"])


def test_each_pod_runs_its_rank_and_the_leader_reports_the_memory_of_all(pods):
    (leader, of_leader), (follower, of_follower) = members(pods, "decode").items()
    assert [rank.name() for rank in pods.listener(leader).children()] == ["decode-g0-r0"]
    assert [rank.name() for rank in pods.listener(follower).children()] == ["decode-g0-r1"]
    assert not of_follower["stages"]
    hosts = [device for device in of_leader["devices"] if device["device"] == "cpu"]
    assert [host["node"] for host in hosts] == [0, 1]
    assert hosts[1]["used_bytes"] == pytest.approx(of_follower["devices"][0]["used_bytes"], rel=0.1)
    assert pods.pod_metric(leader, "quartet_memory_used_bytes", device="node1/cpu") > 100 << 20


def test_a_pod_takes_a_rank_only_with_the_token_and_from_its_own_group(pods):
    leader, follower = members(pods, "decode")
    start = nodes.StartRank(1, "", "{}", 0, 1, nodes.Meeting("launch", leader))
    join = nodes.Join("a guess", 1, "calls")
    for pod, token, call, status in (
        (follower, "wrong", start, "401"),
        (follower, "wrong", nodes.FetchFiles("{}"), "401"),
        (leader, "wrong", join, "401"),
        (leader, TOKEN, join, "409"),
        (follower, TOKEN, nodes.StartRank(1, "another version", "{}", 0, 1, start.meeting), "409"),
        (follower, TOKEN, nodes.StartRank(3, "", "{}", 0, 1, start.meeting), "409"),
    ):
        with pytest.raises(ConnectionError, match=status):
            nodes.dial(pod, token, call, stall_seconds=30)
    for rank in pods.processes("quartet_server.rank"):
        listening = [
            each for each in rank.net_connections() if each.status == "LISTEN" and each.type == socket.SOCK_STREAM
        ]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("node", "end"), [(1, psutil.Process.kill), (1, psutil.Process.terminate), (0, psutil.Process.kill)]
)
def test_a_stream_outlives_any_pod_of_its_group(pods, node, end):
    options = {"temperature": 1.2, "seed": 3, "max_tokens": 600}
    expected = ask(pods, "llama", ["Why?"], **options).choices[0].token_ids
    worker = pods.listener(list(members(pods, "decode"))[node])
    old_ranks = pods.ranks("decode")
    tokens = []
    for number, chunk in enumerate(ask(pods, "llama", ["Why?"], stream=True, **options)):
        tokens += getattr(chunk.choices[0], "token_ids", None) or []
        if number == 3:
            end(worker)
    assert len(tokens) == 600
    assert tokens == expected
    eventually(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in old_ranks))


def test_replicas_that_lead_from_other_pods_serve_and_stop_with_the_group(zoo, tmp_path):
    spec = {"models": [zoo.model("llama")], "decode": {"nodes": 4, "dataParallel": 2, "tensorParallel": 2}}

    def check_many(pods):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda seed: check(pods, "llama", zoo["llama"], [f"Why {seed}?"]), range(6)))

    with serve(tmp_path, spec) as pods:
        check_many(pods)
        assert all(pods.metric("decode", "quartet_steps_total", group=group) for group in "01")
        first_replica = pods.ranks("decode", "--group=0")
        (last_rank,) = pods.ranks("decode", "--group=1", "--rank=1")
        supervisor = psutil.Process(pods.process.pid)
        supervisor.suspend()  # so that the pod stays away
        try:
            last_rank.parent().kill()
            eventually(lambda: not any(rank.is_running() for rank in first_replica))
        finally:
            supervisor.resume()
        check_many(pods)


def test_a_group_is_not_ready_while_a_pods_successor_downloads(zoo, tmp_path):
    spec = {"models": [{"name": "llama", "uri": "hf://team/llama"}], "decode": GROUP}
    with Mirror().running() as mirror:
        mirror.publish("team/llama", Path(zoo.model("llama")["uri"].removeprefix("file://")))
        environment = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        with serve(tmp_path, spec, environment) as pods:
            leader, follower = members(pods, "decode")
            mirror.faults = [Fault("silence", "safetensors")]
            (weights,) = (tmp_path / "cache").rglob("model.safetensors")
            weights.resolve().unlink()
            pods.listener(follower).terminate()
            eventually(lambda: any(request.fault for request in mirror.requests))
            report = urllib.request.Request(f"http://{leader}/report", headers={"Authorization": f"Bearer {TOKEN}"})
            assert json.loads(fetch(report))["models"]["llama"]["state"] == "loading"
            for pod in (leader, follower):
                with pytest.raises(urllib.error.HTTPError, match="503"):
                    fetch(f"http://{pod}/readyz")
