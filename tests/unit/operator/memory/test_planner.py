"""The planner by itself, and with the steward and two simulated pods on a virtual clock."""

import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_operator.memory import planner
from quartet_operator.memory.controller import Steward
from quartet_server.contract.report import DeviceReport, ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import MemoryPolicy
from tests.support.simulated import LOAD_SECONDS, entry, now, on_a_virtual_clock, simulated

POLICY = MemoryPolicy()


def model(weights=100, idle=60, state="ready", **fields):
    known = {"parts": ["decode"], "resident_seconds": 100, "load_bytes": weights, "idle_seconds": idle}
    return ModelReport(state=state, weight_bytes=weights if state == "ready" else 0, **known | fields)


def pod(used, role="decode", reserved=0, **models):
    device = DeviceReport(device="cpu", budget_bytes=1000, used_bytes=used, reserved_bytes=reserved)
    return WorkerReport(pod=role, role=role, stages=[], devices=[device], models=models)


def named(actions):
    return [(action.model, *action.pods) for action in actions]


def test_releases_go_least_recently_used_first_down_to_the_low_watermark():
    models = {name: model(idle=idle, releasable_bytes=90) for name, idle in (("new", 1), ("old", 9), ("mid", 5))}
    models |= {"empty": model(idle=99), "busy": model(idle=0, releasable_bytes=90, busy=True)}
    assert named(planner.releases({"p": pod(910, **models)}, POLICY)) == [("old", "p"), ("mid", "p")]
    assert planner.releases({"p": pod(900, reserved=100, **models)}, POLICY) == []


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
    assert [action.model for action in planner.evictions(reports, POLICY)] == expected


def test_a_model_is_one_thing_across_roles():
    pressed = pod(950, "prefill", a=model(300, idle=90), b=model(300, idle=80))
    for elsewhere, expected in (
        (model(idle=90), ("a", "p", "d")),
        (model(idle=1), ("b", "p")),
        (model(busy=True), ("b", "p")),
    ):
        assert named(planner.evictions({"p": pressed, "d": pod(200, a=elsewhere)}, POLICY)) == [expected]
    replica = pod(200, "prefill", a=model(300))
    assert named(planner.evictions({"p": pressed, "q": replica, "d": pod(200, a=model(idle=90))}, POLICY)) == [
        ("a", "p")
    ]


def test_an_unused_model_is_unloaded_and_not_reloaded():
    policy = MemoryPolicy(idle_unload_after=50)
    reports = {
        "p": pod(300, a=model(idle=51), b=model(idle=49), c=model(idle=99, pinned=True), d=model(state="evicted"))
    }
    assert named(planner.evictions(reports, policy)) == [("a", "p")]
    assert (named(planner.loadable(reports, policy)), named(planner.loadable(reports, POLICY))) == (
        [],
        [("d", "p")],
    )


@pytest.mark.parametrize(("used", "reserved", "expected"), [(650, 0, [("a", "d", "p")]), (651, 0, []), (600, 51, [])])
def test_a_model_is_reloaded_only_if_every_role_has_room(used, reserved, expected):
    reports = {"p": pod(used, "prefill", reserved, a=model(state="evicted")), "d": pod(100, a=model(state="evicted"))}
    assert named(planner.loadable(reports, POLICY)) == expected


def test_only_the_replica_that_is_unused_is_unloaded():
    reports = {"first": pod(300, a=model(idle=99)), "second": pod(300, a=model(idle=1))}
    assert named(planner.evictions(reports, MemoryPolicy(idle_unload_after=50))) == [("a", "first")]


def test_room_must_last():
    (load,), since, loaded = planner.loadable({"p": pod(100, a=model(state="evicted"))}, POLICY), {}, []
    for time in range(0, 70, 5):
        due, since = planner.lasting(since, [] if time == 20 else [load], time, POLICY)
        loaded += [time] * len(due)
    assert loaded == [55]


@pytest.mark.parametrize(
    ("leaky", "silent", "reasons"),
    [(False, False, ["Released"]), (True, False, ["Released", "Evicted"]), (True, True, ["Released"])],
    ids=["releasing is enough", "it frees nothing", "a report is missing"],
)
def test_the_steward_evicts_only_on_fresh_and_complete_reports(leaky, silent, reasons):
    async def run():
        async with simulated(entry("kv", 300)) as decode:
            await decode.use("kv")
            await asyncio.sleep(30)
            decode.ranks.extra, decode.ranks.leaky = 470, leaky
            readings = {"d": decode.report()} | ({"p": None} if silent else {})
            return await Steward(lambda _, order: decode.obey(order)).tend(readings, POLICY)

    notices = on_a_virtual_clock(run())
    assert [notice.reason for notice in notices] == reasons
    assert (
        notices[0].message
        == 'Released 40 B that model "kv" could spare on decode, since decode was using 91% of 1000 B.'
    )


@settings(max_examples=60)
@given(
    sizes=st.lists(st.tuples(st.integers(50, 780), st.integers(50, 780), st.integers(0, 2)), min_size=2, max_size=5),
    requests=st.lists(
        st.tuples(st.integers(0, 4), st.sampled_from([0, 0, 0.5, 8]), st.sampled_from([0.1, 5])), max_size=40
    ),
    operator=st.booleans(),
)
def test_no_starvation_no_deadlock_and_no_thrash(sizes, requests, operator):
    """Sizes differ by role, so each begins with other models. A request holds decode while it waits for prefill."""
    policy = {"min_residency": 10, "high_watermark": 0.8, "low_watermark": 0.6}

    def entries(role):
        return [entry(f"kv{number}", size[role], priority=size[2]) for number, size in enumerate(sizes)]

    async def run():
        async with (
            simulated(*entries(0), **policy) as decode,
            simulated(*entries(1), role=Role.PREFILL, **policy) as prefill,
        ):
            pods = {"d": decode, "p": prefill}

            async def tend():
                steward = Steward(lambda name, order: pods[name].obey(order))
                while operator:
                    await steward.tend({name: it.report() for name, it in pods.items()}, MemoryPolicy(**policy))
                    await asyncio.sleep(3)

            async def request(name, seconds):
                start = now()
                async with decode.hold(name):
                    async with prefill.hold(name, passing=True):
                        await asyncio.sleep(0.1)
                    await asyncio.sleep(seconds)
                assert now() - start < (len(sizes) + 1) * (10 + 5 + 3 * LOAD_SECONDS) * 2

            tending, answers = asyncio.ensure_future(tend()), []
            for number, pause, seconds in requests:
                answers.append(asyncio.ensure_future(request(f"kv{number % len(sizes)}", seconds)))
                await asyncio.sleep(pause)
            await asyncio.gather(*answers)
            await asyncio.sleep(150)
            settled = now()
            await asyncio.sleep(150)
            tending.cancel()
            for it in pods.values():
                assert it.ranks.peak <= 950
                assert not [call for call in it.ranks.calls if call[2] > settled]
                assert not any(model.holds or model.waiters for model in it.models.values())
                assert not operator or it.report().device.share <= 0.8
                turns = len(list(itertools.groupby(number % len(sizes) for number, _, _ in requests)))
                assert len(it.did("load")) <= 2 * turns + 2 * len(sizes)

    on_a_virtual_clock(run())
