"""How many pods the autoscaler gives a role."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_operator.scaling import Scaler, demand
from quartet_operator.spec.gateway import GatewayAutoscalingSpec
from quartet_operator.spec.pod_groups import AutoscalingSpec
from quartet_server.contract.report import ModelReport, WorkerReport

POLICY = AutoscalingSpec(minReplicas=0, maxReplicas=5, scaleDownDelay="30s")


def pod(role="visual", **fields):
    model = ModelReport(**{"state": "ready", "parts": [role], "idle_seconds": 999, **fields})
    return WorkerReport(pod="p", role=role, stages=[role], devices=[], models={"m": model})


@pytest.mark.parametrize(
    ("report", "pods"),
    [
        (pod(running=2, waiting=8), 2.5),
        (pod("prefill", running=1), 0.25),
        (pod("decode", running=60, kv_use=0.4), 0.5),
        (pod("decode", running=10, kv_use=1.0), 1.25),
        (pod("decode", running=10, waiting=20, kv_use=0.5), 3),
        (pod("decode", waiting=1), 0.25),
    ],
)
def test_each_role_has_its_own_signal(report, pods):
    assert demand(report, target=4) == pods


def counts(scaler, *steps):
    """The count after each step. A step is the pods' reports and whether a gateway wants the role, every 10 s."""
    return [scaler.update(POLICY, readings, wanted, 10.0 * index) for index, (readings, wanted) in enumerate(steps)]


def test_a_request_wakes_a_role_at_once_and_it_sleeps_after_the_delay():
    assert counts(Scaler(0), ([], False), ([], True), *[([pod()], False)] * 5) == [0, 1, 1, 1, 1, 0, 0]


def test_a_queue_must_be_seen_twice_and_pods_that_are_starting_add_nothing():
    busy = ([pod(waiting=9)], False)
    assert counts(Scaler(1), busy, ([pod()], False), busy, busy, busy) == [1, 1, 1, 3, 3]


@pytest.mark.parametrize("reading", [None, pod(idle_seconds=5), pod(state="loading")])
def test_a_pod_that_is_silent_loading_or_lately_used_stays(reading):
    assert counts(Scaler(1), *[([reading], False)] * 8) == [1] * 8


def test_a_new_operator_scales_nothing_down_before_the_delay():
    assert counts(Scaler(4), *[([pod()], False)] * 5) == [4, 4, 4, 4, 0]


@pytest.mark.parametrize(
    ("open_requests", "expected"),
    [
        ([[25], [25], [25, 0, 0], [0] * 3, [0] * 3, [0] * 3, [0] * 3], [1, 3, 3, 3, 3, 3, 1]),
        ([[99], [0], [99], [99]], [1, 1, 1, 4]),
        ([[25], [25], *[[None, 0, 0]] * 5], [1, 3, 3, 3, 3, 3, 3]),
    ],
)
def test_the_gateway_follows_its_open_requests(open_requests, expected):
    policy = GatewayAutoscalingSpec(maxReplicas=4, targetRequests=10, scaleDownDelay="30s")
    scaler = Scaler(1)
    assert [scaler.update_gateway(policy, step, 10.0 * index) for index, step in enumerate(open_requests)] == expected


@given(st.integers(0, 9), st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1, max_size=30))
def test_the_count_keeps_its_bounds_and_never_falls_below_what_the_delay_has_seen(first, steps):
    history = counts(Scaler(first), *(([pod(waiting=queue)], wanted) for queue, wanted in steps))
    for number, (before, count) in enumerate(zip([first, *history], history, strict=False)):
        steps_in_delay = steps[max(0, number - 3) : number + 1]
        needed = max(math.ceil(queue / 4) for queue, _ in steps_in_delay)
        _, wanted = steps[number]
        assert max(wanted, min(before, needed, 5)) <= count <= 5
