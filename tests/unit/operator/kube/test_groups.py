"""Roles with `nodes`: their StatefulSet, and its rollout a group at a time."""

import random

import pytest

from quartet_operator.kube.diagnosis import deployment_failure
from quartet_operator.kube.groups import pods_to_replace
from quartet_operator.kube.names import POD_INDEX_LABEL, REVISION_LABEL
from quartet_operator.kube.objects import RenderContext
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import POD_INDEX_VARIABLE, WorkerSettings
from quartet_server.worker.nodes.place import GroupPlace
from tests.unit.operator.kube.observations import NOW, OWNER, event
from tests.unit.operator.kube.rendering import render

GROUP = {"nodes": 2, "tensorParallel": 2}


def test_sixteen_ranks_on_two_nodes_are_two_pods_of_eight_gpus():
    objects = render(prefill={}, decode={"nodes": 2, "tensorParallel": 16})
    assert "Deployment/demo-decode" not in objects
    assert "Deployment/demo-prefill" in objects
    spec = objects["StatefulSet/demo-decode"]["spec"]
    assert spec["replicas"] == 2
    assert objects[f"Service/{spec['serviceName']}"]["spec"]["clusterIP"] == "None"
    assert spec["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 8}


@pytest.mark.parametrize(
    ("fields", "context", "pods"),
    [
        ({"decode": GROUP | {"replicas": 3}}, None, 6),
        ({"decode": GROUP | {"autoscaling": {"maxReplicas": 5}}}, RenderContext(autoscaled_replicas={"decode": 4}), 8),
        ({"decode": GROUP, "suspend": True}, None, 0),
    ],
)
def test_replicas_count_groups(fields, context, pods):
    assert render(context=context, **fields)["StatefulSet/demo-decode"]["spec"]["replicas"] == pods


def test_a_pod_finds_its_own_group_from_its_environment():
    [container] = render(decode=GROUP)["StatefulSet/demo-decode"]["spec"]["template"]["spec"]["containers"]
    environment = {variable["name"]: variable.get("value", "") for variable in container["env"]}
    place = GroupPlace.read(2, environment | {POD_INDEX_VARIABLE: "5"})
    assert place.node == 1
    assert place.addresses == tuple(f"demo-decode-{index}.demo-decode-pods.team.svc:8000" for index in (4, 5))


def test_only_the_pods_of_such_a_role_may_reach_other_ports():
    rules = render(prefill={}, decode=GROUP)["NetworkPolicy/demo-workers"]["spec"]["ingress"]
    [any_port] = [rule for rule in rules if rule["ports"] == [{"protocol": "TCP"}]]
    [source] = any_port["from"]
    assert source["podSelector"]["matchLabels"] == {"quartet.dev/deployment": "demo"}
    assert source["podSelector"]["matchExpressions"][0]["values"] == ["decode"]
    assert len(render()["NetworkPolicy/demo-workers"]["spec"]["ingress"]) == len(rules) - 1


def test_a_name_that_is_too_long_for_a_stateful_set_is_refused():
    assert render("a" * 45, decode=GROUP)
    with pytest.raises(SpecError, match="at most 45 characters"):
        render("a" * 46, decode=GROUP)


def test_ranks_are_dealt_out_in_order_and_sized_by_the_fullest_pod():
    fields = {"role": "decode", "stages": {}, "device": "cpu", "models": []}
    settings = WorkerSettings(**fields, nodes=3, data_parallel=2, tensor_parallel=3)
    places = [settings.place_of(replica, rank) for replica in range(2) for rank in range(3)]
    assert places == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
    assert settings.in_fullest_pod([[1, 1, 4], [8, 1, 1]]) == 12


def stateful_set(nodes, groups, **status):
    child = render(decode={"nodes": nodes, "tensorParallel": nodes, "replicas": groups})["StatefulSet/demo-decode"]
    child["metadata"]["generation"] = 2
    return child | {"status": {"observedGeneration": 2, "updateRevision": "new", **status}}


def pod(index, revision, is_ready):
    labels = OWNER.labels("decode") | {POD_INDEX_LABEL: str(index), REVISION_LABEL: revision}
    return {"metadata": {"labels": labels}, "status": {"conditions": [{"type": "Ready", "status": str(is_ready)}]}}


@pytest.mark.parametrize("seed", range(40))
def test_a_rollout_takes_one_serving_group_down_at_a_time_and_ends_or_stops_at_a_broken_version(seed):
    """Deleted pods come back after a while. A group is ready when its pods are all there, and of one good version."""
    rng = random.Random(seed)
    nodes, groups, new_is_good = rng.randint(2, 4), rng.randint(1, 4), rng.random() < 0.7
    workload = stateful_set(nodes, groups)
    revisions = ["old"] * nodes * groups

    def serves(group):
        return set(revisions[group * nodes : (group + 1) * nodes]) in ([{"old"}, {"new"}] if new_is_good else [{"old"}])

    for _ in range(200):
        pods = [pod(index, revision, serves(index // nodes)) for index, revision in enumerate(revisions) if revision]
        for replaced in pods_to_replace(workload, pods):
            if rng.random() < 0.8:  # the operator may be stopped between two deletions
                revisions[int(replaced["metadata"]["labels"][POD_INDEX_LABEL])] = None
        assert sum(map(serves, range(groups))) >= groups - 1
        revisions = [revision or ("new" if rng.random() < 0.4 else None) for revision in revisions]
    assert revisions.count("new") == (nodes * groups if new_is_good else nodes)


def test_nothing_is_replaced_until_the_controller_has_seen_the_template():
    pods = [pod(index, "old", True) for index in range(2)]
    assert pods_to_replace(stateful_set(2, 1), pods) == pods
    assert pods_to_replace(stateful_set(2, 1, observedGeneration=1), pods) == []


def test_a_quota_that_keeps_a_pod_from_being_made_is_reported():
    events = {"demo-decode": [event("SuccessfulCreate", last=30), event("FailedCreate", "exceeded quota: gpus")]}
    assert deployment_failure(stateful_set(2, 1, replicas=1), events, NOW).message == "decode: exceeded quota: gpus"
    assert deployment_failure(stateful_set(2, 1, replicas=2), events, NOW) is None
