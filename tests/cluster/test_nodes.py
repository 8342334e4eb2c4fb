"""A replica that spans two pods, each of which downloads the model for itself."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.kubectl import KIND, until
from tests.cluster.resources import unschedulable
from tests.cluster.test_stores import HOST
from tests.support.chat import check
from tests.support.mirror import Mirror
from tests.unit.operator.specs import resource

GROUP = {"nodes": 2, "tensorParallel": 2}
FREEZE_RANKS = "import psutil; [rank.suspend() for rank in psutil.Process(1).children()]"

needs_host = pytest.mark.skipif(not HOST, reason="QUARTET_TEST_HOST names no address at which pods reach this machine")


@pytest.fixture
def tiny(zoo):
    """The fields of a resource whose model, unlike the real small ones, can be cut in two."""
    entry = zoo.model("llama")
    with Mirror((HOST, 0)).running() as mirror:
        mirror.publish("org/llama", Path(entry["uri"].removeprefix("file://")))
        yield {"device": "cpu", "hub": {"endpoint": mirror.url}, "models": [entry | {"uri": "hf://org/llama"}]}


def uids(namespace, name):
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in namespace.find("pods", name, "decode")}


@needs_host
def test_a_group_gives_the_one_rank_answer_and_a_stream_outlives_its_follower(namespace, create, tiny, zoo):
    name = create(resource("group", **tiny, decode=GROUP))
    namespace.wait_ready(name)
    namespace.wait_rolled_out(name)
    assert sorted(uids(namespace, name)) == ["group-decode-0", "group-decode-1"]
    assert "notes" not in namespace.get(KIND, name)["status"]["models"][0]

    with namespace.client(name) as client:
        check(SimpleNamespace(client=client), "llama", zoo["llama"], ["Why?"])

        def ask(**options):
            messages = [{"role": "user", "content": "Why?"}]
            extra = {"ignore_eos": True, "return_token_ids": True}
            return client.chat.completions.create(
                model="llama", messages=messages, seed=3, max_tokens=600, extra_body=extra, **options
            )

        expected = ask().choices[0].token_ids
        for options in (["--grace-period=1"], []):  # the first kills it, and the second lets the group drain
            before = uids(namespace, name)
            with ask(stream=True) as stream:
                chunks = [next(stream) for _ in range(3)]
                if options:  # or the stream might end within the grace period
                    namespace.kubectl("exec", "group-decode-1", "--", "python", "-c", FREEZE_RANKS)
                namespace.kubectl("delete", "pod", "group-decode-1", "--wait=false", *options)
                chunks += stream
            assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
            until(lambda before=before: len(set(uids(namespace, name).values()) - set(before.values())) == 1)
            namespace.wait_rolled_out(name)
    moves = [sample for sample in namespace.samples(name, "gateway") if sample.name == "quartet_gateway_moves_total"]
    assert sum(sample.value for sample in moves if sample.labels["reason"] == "lost") == 1


@needs_host
@pytest.mark.long
def test_groups_scale_roll_out_and_roll_back_as_wholes_under_load(namespace, create, toolbox, tiny):
    name = create(resource("groups", **tiny))
    namespace.wait_ready(name)
    with toolbox.streams(name, "Why?", model="llama"):
        namespace.change(name, decode=GROUP | {"replicas": 2})
        until(lambda: sorted(uids(namespace, name)) == [f"groups-decode-{index}" for index in range(4)])
        namespace.wait_rolled_out(name)
        assert namespace.get("deployment", "groups-decode") is None

        before = uids(namespace, name)
        namespace.change(name, decode={"maxBatchSize": 7})
        until(lambda: not set(uids(namespace, name).values()) & set(before.values()), seconds=300)
        namespace.wait_rolled_out(name)
        until(lambda: "maxBatchSize" in str(stored_rollout(namespace, name)["good"]))

        before = uids(namespace, name)
        namespace.change(name, decode={"device": "cuda"})
        namespace.wait_degraded(name, "The last good version runs again")
        namespace.wait_rolled_out(name)
        assert uids(namespace, name)["groups-decode-0"] == before["groups-decode-0"]

        namespace.change(name, decode={"device": None, "replicas": 1})
        until(lambda: sorted(uids(namespace, name)) == ["groups-decode-0", "groups-decode-1"])


def stored_rollout(namespace, name):
    return json.loads(base64.b64decode(namespace.get("secret", f"{name}-worker-token")["data"]["rollout"]))


def test_sixteen_ranks_on_two_nodes_are_two_pods_of_eight_gpus(namespace, create):
    name = create(unschedulable("wide", device="cuda", decode={"nodes": 2, "tensorParallel": 16}))
    until(lambda: len(uids(namespace, name)) == 2)
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in namespace.find("pods", name, "decode")]
    assert limits == [{"nvidia.com/gpu": "8"}] * 2
    assert namespace.wait_degraded(name, "decode")["reason"] == "Unschedulable"
