"""What the memory planner decides for given reports."""

import pytest

from quartet_operator.memory.planner import choose_reload, plan_evictions, plan_releases, reload_candidates
from quartet_server.contract.report import DeviceReport, ModelReport, WorkerReport
from quartet_server.contract.settings import MemoryPolicy

POLICY = MemoryPolicy()


def model(weights=100, idle=60, state="ready", **fields):
    defaults = {"parts": ["decode"], "resident_seconds": 100, "load_bytes": weights, "idle_seconds": idle}
    return ModelReport(state=state, weight_bytes=weights if state == "ready" else 0, **defaults | fields)


def pod(used, role="decode", reserved=0, **models):
    """The report of a pod with a budget of 1,000 bytes."""
    device = DeviceReport(device="cpu", budget_bytes=1000, used_bytes=used, reserved_bytes=reserved)
    return WorkerReport(pod=role, role=role, stages=[], devices=[device], models=models)


def targets(actions):
    """The model of each action, followed by its pods."""
    return [(action.model, *action.pods) for action in actions]


def test_releases_go_least_recently_used_first_down_to_the_low_watermark():
    models = {name: model(idle=idle, releasable_bytes=90) for name, idle in (("new", 1), ("old", 9), ("mid", 5))}
    models |= {"empty": model(idle=99), "busy": model(idle=0, releasable_bytes=90, busy=True)}
    assert targets(plan_releases({"p": pod(910, **models)}, POLICY)) == [("old", "p"), ("mid", "p")]
    assert plan_releases({"p": pod(900, reserved=100, **models)}, POLICY) == []


@pytest.mark.parametrize(
    ("used", "first", "expected"),
    [
        (900, {}, []),
        (940, {}, ["a", "b"]),
        (940, {"weights": 200}, ["a"]),
        (940, {"priority": 1}, ["b", "c"]),
        (940, {"pinned": True}, ["b", "c"]),
        (940, {"busy": True}, ["b", "c"]),
        (940, {"waiting": 1}, ["b", "c"]),
        (940, {"releasing": True}, ["b", "c"]),
        (940, {"resident_seconds": 29}, ["b", "c"]),
    ],
)
def test_evictions_go_from_the_high_watermark_down_to_the_low(used, first, expected):
    reports = {"p": pod(used, a=model(idle=90, **first), b=model(idle=80), c=model(idle=70))}
    assert [action.model for action in plan_evictions(reports, POLICY)] == expected


def test_a_model_is_one_thing_across_roles():
    under_pressure = pod(950, "prefill", a=model(300, idle=90), b=model(300, idle=80))
    for elsewhere, expected in (
        (model(idle=90), ("a", "p", "d")),
        (model(idle=1), ("b", "p")),
        (model(busy=True), ("b", "p")),
    ):
        assert targets(plan_evictions({"p": under_pressure, "d": pod(200, a=elsewhere)}, POLICY)) == [expected]
    replica = pod(200, "prefill", a=model(300))
    reports = {"p": under_pressure, "q": replica, "d": pod(200, a=model(idle=90))}
    assert targets(plan_evictions(reports, POLICY)) == [("a", "p")]


def test_an_unused_model_is_unloaded_and_not_reloaded():
    policy = MemoryPolicy(idle_unload_after=50)
    reports = {
        "p": pod(300, a=model(idle=51), b=model(idle=49), c=model(idle=99, pinned=True), d=model(state="evicted"))
    }
    assert targets(plan_evictions(reports, policy)) == [("a", "p")]
    assert targets(reload_candidates(reports, policy)) == []
    assert targets(reload_candidates(reports, POLICY)) == [("d", "p")]


@pytest.mark.parametrize(("used", "reserved", "expected"), [(650, 0, [("a", "d", "p")]), (651, 0, []), (600, 51, [])])
def test_a_model_is_reloaded_only_if_every_role_has_room(used, reserved, expected):
    reports = {"p": pod(used, "prefill", reserved, a=model(state="evicted")), "d": pod(100, a=model(state="evicted"))}
    assert targets(reload_candidates(reports, POLICY)) == expected


def test_only_the_replica_that_is_unused_is_unloaded():
    reports = {"first": pod(300, a=model(idle=99)), "second": pod(300, a=model(idle=1))}
    assert targets(plan_evictions(reports, MemoryPolicy(idle_unload_after=50))) == [("a", "first")]


def test_room_must_last():
    [candidate] = reload_candidates({"p": pod(100, a=model(state="evicted"))}, POLICY)
    room_since = {}
    reloaded_at = []
    for time in range(0, 70, 5):
        candidates = [] if time == 20 else [candidate]  # the room is gone for one round
        reload, room_since = choose_reload(room_since, candidates, time, POLICY)
        if reload:
            reloaded_at.append(time)
    assert reloaded_at == [55]
