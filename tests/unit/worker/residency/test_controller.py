"""What a pod does about its memory without the operator. Its budget is 1,000 bytes, and it uses 100 with no model."""

import asyncio
import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.contract.report import MemoryOrder
from quartet_server.contract.settings import MemoryPolicy
from quartet_server.storage.errors import SourceError
from quartet_server.wire.errors import ServingError
from quartet_server.worker.residency import planner
from tests.support.simulated import LOAD_SECONDS, POOL, entry, now, on_a_virtual_clock, simulated


def virtual(test):
    """Runs an async test on the virtual clock."""

    @functools.wraps(test)
    def run(**arguments):
        on_a_virtual_clock(test(**arguments))

    return run


def states(pod):
    return {name: model.state for name, model in pod.report().models.items()}


def order(pod, action, model):
    """Sends an order as the operator would, and returns the task that awaits its result."""
    return asyncio.ensure_future(pod.obey(MemoryOrder(action=action, model=model)))


@virtual
async def test_the_first_loads_go_by_pin_and_priority_up_to_the_low_watermark():
    async with simulated(
        entry("a", 300), entry("b", 300, priority=1), entry("c", 300, pinned=True), entry("d", 50)
    ) as pod:
        assert states(pod) == {"a": "evicted", "b": "ready", "c": "ready", "d": "ready"}


@virtual
async def test_a_request_evicts_by_priority_and_then_last_use_and_never_what_is_pinned():
    small = [entry("pinned", 150, pinned=True), entry("high", 150, priority=1), entry("old", 150), entry("new", 150)]
    async with simulated(*small, entry("x", 300), entry("y", 400), entry("z", 690)) as pod:
        await pod.use("new")
        await pod.use("x")
        assert pod.did() == [("unload", "old"), ("load", "x")]
        await pod.use("y")
        await pod.use("z")
        assert pod.did("unload") == ["old", "x", "new", "y", "high"]
        assert pod.ranks.peak <= 950


@virtual
async def test_a_model_with_nothing_to_free_or_no_way_to_is_not_called_or_held_up():
    async with simulated(entry("kv", 100), entry("plain", 100)) as pod:
        await pod.use("plain")
        results = [await order(pod, "release", name) for name in ("kv", "plain")]
        assert [result.done for result in results] == [False, False]
        assert pod.did() == []
        assert set(states(pod).values()) == {"ready"}


@virtual
async def test_a_busy_model_is_skipped_and_never_waited_for():
    async with simulated(entry("kv", 100)) as pod, pod.hold("kv"):
        start = now()
        assert not (await order(pod, "release", "kv")).done
        assert now() == start
        assert pod.did() == []


@virtual
async def test_the_wait_for_a_release_is_bounded_is_logged_and_does_not_unload(caplog):
    async with simulated(entry("kv", 100)) as pod:
        await pod.use("kv")
        pod.ranks.release_seconds = 60
        for _ in ("begun", "joined"):
            start = now()
            assert not (await order(pod, "release", "kv")).done
            assert now() - start == pytest.approx(5)
        await asyncio.sleep(60)
        assert pod.did() == [("release", "kv")]
        assert states(pod) == {"kv": "ready"}
    assert caplog.text.count("has taken over 5 seconds") == 2


@virtual
async def test_a_second_release_joins_the_one_that_runs():
    async with simulated(entry("kv", 100)) as pod:
        await pod.use("kv")
        pod.ranks.release_seconds = 3
        results = await asyncio.gather(order(pod, "release", "kv"), order(pod, "release", "kv"))
        assert [result.size for result in results] == [POOL, POOL]
        assert pod.did() == [("release", "kv")]


@virtual
async def test_a_model_whose_release_still_runs_is_not_evicted():
    async with simulated(entry("kv", 500), entry("other", 500)) as pod:
        await pod.use("kv")
        pod.ranks.release_seconds = 20
        start = now()
        waiting = asyncio.ensure_future(pod.use("other"))
        await asyncio.sleep(10)
        assert not (await order(pod, "evict", "kv")).done
        await waiting
        assert [(call.verb, call.time - start >= 20) for call in pod.ranks.calls] == [
            ("release", False),
            ("unload", True),
            ("load", True),
        ]


@pytest.mark.parametrize(("leaky", "evicted"), [(False, []), (True, ["kv-old"])], ids=["it is enough", "it frees 0"])
@virtual
async def test_releasing_comes_first_and_evicting_only_if_that_was_not_enough(leaky, evicted):
    async with simulated(entry("kv-old", 200), entry("kv-new", 200), entry("big", 440)) as pod:
        for name in ("kv-old", "kv-new"):
            await pod.use(name)
        pod.ranks.leaky = leaky
        await pod.use("big")
        assert pod.did("release") == ["kv-old", "kv-new"]
        assert pod.did("unload") == evicted
        await pod.use("kv-new")  # its pool is built again
        assert "kv-new" in pod.ranks.pools


@virtual
async def test_above_95_percent_the_pod_releases_and_evicts_without_the_operator():
    async with simulated(entry("kv", 200), entry("idle", 200), entry("busy", 200)) as pod:
        await pod.use("kv")
        async with pod.hold("busy"):
            for extra, done in (
                (200, []),
                (230, [("release", "kv")]),
                (300, [("release", "kv"), ("unload", "idle")]),
            ):
                pod.ranks.extra = extra
                await asyncio.sleep(1)
                assert pod.did() == done


@virtual
async def test_a_step_that_runs_out_of_memory_gets_all_releases_and_then_one_eviction():
    async with simulated(
        entry("kv1", 100), entry("kv2", 100), entry("kv-busy", 100), entry("pinned", 100, pinned=True)
    ) as pod:
        for name in ("kv2", "kv1"):
            await pod.use(name)
        async with pod.hold("kv-busy"):
            await pod.residency.relieve("release")
            assert pod.did() == [("release", "kv2"), ("release", "kv1")]
            for _ in range(3):
                await pod.residency.relieve("evict")
        assert pod.did("unload") == ["kv2", "kv1"]


@virtual
async def test_a_pool_that_the_allocator_refuses_gets_more_room_and_another_try():
    async with simulated(entry("kv", 100), entry("kv-other", 100)) as pod:
        await pod.use("kv-other")
        pod.ranks.pools_to_refuse = 1
        await pod.use("kv")
        assert pod.did() == [("release", "kv-other"), ("unload", "kv-other")]


@virtual
async def test_two_models_that_do_not_fit_together_are_served_in_turns():
    async with simulated(entry("a", 500), entry("b", 500), min_residency=10) as pod:

        async def client(name):
            for _ in range(100):
                await pod.use(name, 1)

        await asyncio.gather(*(client(name) for name in "aabb"))
        assert 2 < len(pod.did("load")) <= 200 / 10 + 2


@virtual
async def test_a_model_that_is_always_busy_stops_admitting_finishes_and_yields():
    async with simulated(entry("busy", 500), entry("rare", 500)) as pod:
        requests = [asyncio.ensure_future(pod.use("busy", 3))]
        rare = None
        start = now()
        for second in range(60):
            requests.append(asyncio.ensure_future(pod.use("busy", 3)))
            rare = rare or asyncio.ensure_future(pod.use("rare"))
            await asyncio.sleep(1)
            assert rare.done() == (second > 35) or 20 < second <= 35
        await asyncio.gather(*requests)
        assert pod.did("load") == ["rare", "busy"]
        assert now() - start < 70


@virtual
async def test_other_models_are_granted_released_and_given_pools_during_a_load():
    async with simulated(entry("kv-a", 100), entry("kv-b", 100), entry("large", 600)) as pod:
        await pod.use("kv-a")
        pod.ranks.load_gate.clear()
        loading = asyncio.ensure_future(pod.use("large"))
        await asyncio.sleep(2 * LOAD_SECONDS)
        assert pod.ranks.half_read == 300
        await pod.use("kv-b")  # the half that is still to come leaves room for only one pool
        assert pod.did() == [("load", "large"), ("release", "kv-a")]
        assert not loading.done()
        pod.ranks.load_gate.set()
        await loading
        assert pod.ranks.peak <= 950


@virtual
async def test_a_second_load_waits_for_the_first_and_does_not_count_on_its_room():
    async with simulated(entry("a", 500), entry("b", 500), entry("c", 500)) as pod:
        pod.ranks.load_gate.clear()
        requests = [asyncio.ensure_future(pod.use(name)) for name in "bc"]
        await asyncio.sleep(60)
        assert pod.did() == [("unload", "a"), ("load", "b")]
        pod.ranks.load_gate.set()
        await asyncio.gather(*requests)
        assert pod.ranks.peak <= 950


@virtual
async def test_a_restarted_replica_serves_the_models_that_it_has_back_while_it_loads_the_rest():
    async with simulated(entry("kv", 100), entry("slow", 100)) as pod:
        pod.ranks.load_gate.clear()
        del pod.ranks.weights["slow"]
        waiting = asyncio.ensure_future(pod.use("slow"))
        await asyncio.sleep(10)
        await pod.use("kv")
        assert not (await order(pod, "evict", "slow")).done
        assert not waiting.done()
        pod.ranks.load_gate.set()
        await waiting
        assert pod.did() == [("load", "slow")]


@pytest.mark.parametrize(("others", "evicted"), [([], []), ([entry("c", 500)], ["a"])], ids=["all fit", "it swaps"])
@virtual
async def test_only_a_pod_that_swaps_keeps_a_margin_under_its_ceiling(others, evicted):
    async with simulated(entry("a", 500), entry("b", 340), *others) as pod:
        pod.ranks.margin = 40
        await pod.use("b")
        assert pod.did("unload") == evicted


@pytest.mark.parametrize("pinned", [False, True])
@virtual
async def test_a_long_stream_is_paused_for_a_second_model_and_goes_on_later(pinned):
    async with simulated(entry("kv", 300, pinned=pinned), entry("other", 540), min_residency=10) as pod:
        stream = asyncio.ensure_future(pod.generate("kv", 400))
        await asyncio.sleep(1)
        await pod.use("other")
        assert not stream.done()
        first_turn, _ = await stream
        assert first_turn < 20


@given(
    streams=st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([0, 3, 25])), min_size=2, max_size=5),
    load_seconds=st.sampled_from([0.5, 10]),
    min_residency=st.sampled_from([0, 20]),
)
@settings(max_examples=10, deadline=None, derandomize=True)
def test_every_turn_of_every_stream_pays_for_its_swap_and_all_streams_end(streams, load_seconds, min_residency):
    async def run():
        entries = [entry(name, 500) for name in "abc"]
        async with simulated(*entries, min_residency=min_residency) as pod:
            await order(pod, "evict", "a")
            pod.ranks.load_seconds = load_seconds
            return await asyncio.gather(*(pod.generate(name, 40, prompt) for name, prompt in streams))

    for (_, prompt_seconds), turns in zip(streams, on_a_virtual_clock(run()), strict=True):
        assert sum(turns) == 40
        for tokens in turns[:-1]:
            assert tokens > prompt_seconds
            assert prompt_seconds + tokens + 1 >= max(3 * load_seconds, min_residency)


@virtual
async def test_a_pinned_model_that_is_always_busy_yields_its_pool_and_keeps_its_weights():
    async with simulated(entry("kv", 300, pinned=True), entry("rare", 540)) as pod:
        requests = [asyncio.ensure_future(pod.use("kv", 3))]
        await asyncio.sleep(1)
        rare = asyncio.ensure_future(pod.use("rare"))
        for _ in range(15):
            requests.append(asyncio.ensure_future(pod.use("kv", 3)))
            await asyncio.sleep(1)
        assert rare.done()
        await asyncio.gather(rare, *requests)
        assert pod.did() == [("release", "kv"), ("load", "rare"), ("unload", "rare")]


@virtual
async def test_a_request_that_comes_during_a_release_gets_its_pool_after_it():
    async with simulated(entry("kv", 100)) as pod:
        await pod.use("kv")
        pod.ranks.release_seconds = 3
        start = now()
        releasing = order(pod, "release", "kv")
        await asyncio.sleep(0.1)
        async with pod.hold("kv"):
            assert now() - start > 2.9
            assert list(pod.ranks.pools) == ["kv"]
        await releasing


@virtual
async def test_a_request_for_an_entry_that_has_just_been_removed_does_not_wait():
    async with simulated(entry("a", 100)) as pod:
        removed = pod.models["a"]
        pod.residency.configure([], MemoryPolicy())
        await asyncio.sleep(1)
        with pytest.raises(ServingError, match="changed or removed"):
            async with pod.residency.hold(removed):
                pass


@virtual
async def test_a_request_admitted_elsewhere_passes_a_model_that_has_just_begun_to_drain():
    async with simulated(entry("a", 500), entry("b", 500), min_residency=1) as pod, pod.hold("a"):
        waiting = asyncio.ensure_future(pod.use("b"))
        await asyncio.sleep(0.1)
        assert states(pod) == {"a": "draining", "b": "reloading"}
        async with asyncio.timeout(0.01), pod.hold("a", admitted_elsewhere=True):
            pass
        await asyncio.sleep(2)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), pod.hold("a", admitted_elsewhere=True):
                pass
        async with asyncio.timeout(0.01), pod.hold("a", admitted_here=True):  # its media is still being encoded
            pass
        waiting.cancel()  # and with nobody waiting, it stops draining
        await asyncio.sleep(0.1)
        assert states(pod) == {"a": "ready", "b": "evicted"}


@virtual
async def test_a_load_goes_on_for_the_others_when_a_waiter_gives_up():
    async with simulated(entry("a", 500), entry("b", 500)) as pod:
        first = asyncio.ensure_future(pod.use("b"))
        second = asyncio.ensure_future(pod.use("b"))
        await asyncio.sleep(LOAD_SECONDS / 2)
        first.cancel()
        await second
        assert pod.did("load") == ["b"]
        assert pod.models["b"].holds == 0


@virtual
async def test_a_request_that_races_an_unload_has_the_model_loaded_again():
    async with simulated(entry("a", 500)) as pod:
        evicting = order(pod, "evict", "a")
        await asyncio.sleep(0.001)
        await pod.use("a")
        assert (await evicting).size == 500
        assert pod.did() == [("unload", "a"), ("load", "a")]


@virtual
async def test_a_wait_has_a_deadline():
    async with simulated(entry("a", 500), entry("b", 500)) as pod, pod.hold("a"):
        with pytest.raises(ServingError, match="within 300 seconds"):
            await pod.use("b")


@virtual
async def test_a_failed_load_shows_its_cause_and_is_tried_ever_less_often():
    async with simulated(entry("a", 100)) as pod:
        await order(pod, "evict", "a")
        pod.ranks.broken.add("a")
        for _ in range(2):
            with pytest.raises(ServingError, match="no tensor x"):
                await pod.use("a")
        await asyncio.sleep(100)
        times = [call.time for call in pod.ranks.calls if call.verb == "load"]
        assert [round(later - earlier) - LOAD_SECONDS for earlier, later in itertools.pairwise(times)] == [10, 20, 40]
        assert pod.report().models["a"].error == "The checkpoint has no tensor x."
        pod.ranks.broken.clear()
        await asyncio.sleep(100)
        assert states(pod) == {"a": "ready"}


@pytest.mark.parametrize("call", ["inspect", "apply"])
@pytest.mark.parametrize(
    ("error", "words", "passing", "tries"),
    [
        (PermissionError(13, "Permission denied"), "PermissionError: [Errno 13] Permission denied", False, 4),
        (KeyError("weight_map"), "KeyError: 'weight_map'", False, 4),
        (SourceError("The hub answered 429.", "passing"), "The hub answered 429.", True, 4),
        (SourceError("It is not supported.", "final"), "It is not supported.", False, 1),
    ],
)
@virtual
async def test_any_error_fails_its_model_alone_and_only_a_final_one_is_not_tried_again(
    call, error, words, passing, tries
):
    async with simulated(entry("good", 100)) as pod:
        real_call = getattr(pod.ranks, call)
        calls = []

        async def fail_for_bad(model):
            if model.name == "bad":
                calls.append(model)
                raise error
            return await real_call(model)

        setattr(pod.ranks, call, fail_for_bad)
        pod.residency.configure([entry("good", 100), entry("bad", 100), entry("later", 100)], MemoryPolicy())
        await asyncio.sleep(100)
        await pod.use("good")
        assert states(pod) == {"good": "ready", "bad": "failed", "later": "ready"}
        assert pod.report().models["bad"].error == words
        assert pod.report().models["bad"].error_is_passing is passing
        assert len(calls) == tries


@pytest.mark.parametrize(
    ("misfit", "words"),
    [
        (entry("x", 900), "needs 900 B on decode, whose budget is 1000 B"),
        (entry("x", 600, pinned=True), r"pinned models \(p\) 300 B"),
    ],
)
@virtual
async def test_what_can_never_fit_says_so_and_nothing_is_evicted_for_it(misfit, words):
    async with simulated(entry("p", 300, pinned=True), entry("a", 100), misfit) as pod:
        with pytest.raises(ServingError, match=words):
            await pod.use("x")
        assert states(pod) == {"p": "ready", "a": "ready", "x": "failed"}
        assert pod.did() == []


@pytest.mark.parametrize(("growth", "answered"), [(40, True), (70, False)])
@virtual
async def test_the_last_5_percent_are_there_for_a_pod_that_has_grown(growth, answered):
    async with simulated(entry("a", 100), entry("large", 840)) as pod:
        pod.ranks.extra = growth
        (result,) = await asyncio.gather(pod.use("large"), return_exceptions=True)
        assert (result is None) == answered
        assert pod.ranks.peak <= 1000


@virtual
async def test_a_change_of_the_list_touches_only_its_own_entries_and_lets_their_requests_finish():
    async with simulated(entry("kept", 100), entry("changed", 100), entry("removed", 100)) as pod:
        running = asyncio.ensure_future(pod.use("changed", 20))
        await asyncio.sleep(1)
        pod.residency.configure(
            [entry("kept", 100, priority=5), entry("changed", 200), entry("added", 100)], MemoryPolicy()
        )
        await asyncio.sleep(10)
        assert pod.did() == [("unload", "removed"), ("load", "added")]
        await pod.use("changed")
        assert running.done()
        assert pod.ranks.weights == {"kept": 100, "changed": 200, "added": 100}
        assert pod.report().models["kept"].priority == 5


@given(
    sizes=st.lists(st.tuples(st.integers(50, 800), st.booleans()), min_size=1, max_size=4),
    requests=st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from([0, 0.5, 4]), st.sampled_from([0, 300])), max_size=8
    ),
)
@settings(max_examples=40)
def test_a_pod_that_is_at_rest_has_an_empty_plan(sizes, requests):
    """The controller skips the planner when `at_rest` says so, and must miss nothing by that."""
    entries = [entry(f"kv{number}", size, pinned=pinned) for number, (size, pinned) in enumerate(sizes)]

    async def run():
        async with simulated(*entries, min_residency=1) as pod:
            inventory = pod.residency.inventory
            at_rest = inventory.at_rest

            def checked_at_rest(memory):
                assert not at_rest(memory) or planner.plan(inventory.snapshot(memory)) == []
                return at_rest(memory)

            inventory.at_rest = checked_at_rest
            answers = []
            for number, pause, extra in requests:
                pod.ranks.extra = extra
                name = f"kv{number % len(sizes)}"
                answers.append(asyncio.ensure_future(pod.use(name, 3)))
                await asyncio.sleep(pause)
                await order(pod, "load", "kv0")
            await asyncio.gather(*answers, return_exceptions=True)

    on_a_virtual_clock(run())
