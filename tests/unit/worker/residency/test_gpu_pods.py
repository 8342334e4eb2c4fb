"""The real controller over a counted GPU of 1,000 bytes, of which the pod itself uses 100, and a host of as many."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from quartet_operator.memory.planner import plan_evictions, plan_releases
from quartet_server.contract.report import MemoryOrder
from quartet_server.contract.settings import MemoryPolicy
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import KvProfile
from quartet_server.worker.residency.snapshot import MemoryUse, OptionalMemory
from tests.support import simulated as on_cpu
from tests.support.simulated import BASE, BUDGET, Call, CountingRanks, now, on_a_virtual_clock

PAGE = 10
WARM_UP_PASSES = 5


def entry(name, weights, **fields):
    return on_cpu.entry(name, weights, **fields).model_copy(update={"kv_cache_bytes": None})


class GpuRanks(CountingRanks):
    """Every model is a decoder whose context takes 4 pages."""

    def __init__(self, role):
        super().__init__(role)
        self.host_copies = {}
        self.host_extra = 0
        self.passes = {}
        self.crashes = 0
        self.host_peak = 0

    def pool_bytes(self, name):
        return self.pools[name].pages * PAGE

    def measure(self):
        used = BASE + self.half_read + sum(self.weights.values()) + sum(map(self.pool_bytes, self.pools))
        self.peak = max(self.peak, used)
        host_used = self.host_extra + sum(self.host_copies.values())
        return MemoryUse(BUDGET, used, host_budget=BUDGET, host_used=host_used, has_whole_gpu=True)

    def optional_memory(self, model):
        return OptionalMemory(releasable=model.pool.pages * PAGE if model.pool else 0)

    async def inspect(self, model):
        kv = KvProfile(256, PAGE, PAGE, context=1024, cross_attention_tokens=0, max_running=256, on_gpu=True)
        return replace(await super().inspect(model), on_gpu=True, kv=kv)

    async def apply(self, model):
        if model.name in self.host_copies and model.name not in self.weights:
            self.calls.append(Call("restore", model.name, now()))
            self.weights[model.name] = self.host_copies[model.name]
        await super().apply(model)
        model.note_weights(self.weights[model.name], self.weights[model.name])

    async def warm_up(self, model):
        assert model.name in self.pools
        if model.name.startswith("broken"):
            raise ServingError(503, "Its first pass failed: no kernel image is available.")
        if model.name.startswith("crashes") and self.crashes < int(model.name[-1]):
            self.crashes += 1
            self.weights.clear()
            self.pools.clear()
            raise ServingError(503, "A rank has died.", code="worker_lost")
        await asyncio.sleep(1)
        self.passes[model.name] = self.passes.get(model.name, 0) + 1
        return self.passes[model.name] % WARM_UP_PASSES > 0

    async def park(self, model):
        self.calls.append(Call("park", model.name, now()))
        await asyncio.sleep(0.01)
        self.host_copies[model.name] = self.weights.pop(model.name)
        self.pools.pop(model.name, None)

        self.host_peak = max(self.host_peak, self.measure().host_used)

    def has_host_copy(self, model):
        return model.name in self.host_copies

    async def drop_host_copy(self, model):
        self.host_copies.pop(model.name, None)


def scenario(*entries, warm=True):
    """Makes a test of a function that takes a pod with these models."""

    def decorate(test):
        async def run():
            async with on_cpu.simulated(*entries, ranks_type=GpuRanks) as pod:
                await asyncio.sleep(warm * (WARM_UP_PASSES + 1) * len(entries))
                await test(pod)
                assert pod.ranks.peak <= 950

        return lambda: on_a_virtual_clock(run())

    return decorate


def pools(pod):
    return {name: pod.ranks.pool_bytes(name) for name in pod.ranks.pools}


@scenario(entry("a", 200), entry("b", 100), entry("never fits beside them", 700))
async def test_the_models_that_are_there_fill_the_gpu_and_the_operator_sees_no_pressure(pod):
    assert pools(pod) == {"a": 250, "b": 250}
    reports = {"pod": pod.report()}
    policy = MemoryPolicy(high_watermark=0.8, min_residency=0)
    assert reports["pod"].device.share == 0.9
    assert plan_releases(reports, policy) + plan_evictions(reports, policy) == []
    assert plan_evictions(reports, MemoryPolicy(high_watermark=0.35, low_watermark=0.3, min_residency=0))


@scenario(entry("a", 200), warm=False)
async def test_a_model_is_not_ready_until_it_has_warmed_up(pod):
    assert pod.report().models["a"].state == "loading"
    assert not pod.models["a"].first_load_over
    await asyncio.sleep(WARM_UP_PASSES)
    assert pod.report().models["a"].state == "ready"
    assert pod.ranks.passes == {"a": WARM_UP_PASSES}


@scenario(entry("a", 200), entry("b", 200), warm=False)
async def test_a_request_ends_all_warming_up(pod):
    await pod.use("a", seconds=3)
    assert pod.ranks.passes.keys() == {"a"}
    assert pod.ranks.passes["a"] < WARM_UP_PASSES
    assert {model.state for model in pod.report().models.values()} == {"ready"}


@scenario(entry("broken", 200), entry("b", 200), warm=False)
async def test_a_model_whose_first_pass_fails_is_reported_with_the_cause_and_tried_ever_less_often(pod):
    await asyncio.sleep(WARM_UP_PASSES + 1)
    assert "no kernel image" in pod.report().models["broken"].error
    assert pod.report().models["b"].state == "ready"
    await asyncio.sleep(300)
    assert len(pod.did("load")) <= 5


@scenario(entry("crashes 1", 200))
async def test_a_warm_up_that_loses_a_rank_once_is_run_again(pod):
    await asyncio.sleep(WARM_UP_PASSES)
    assert pod.ranks.passes == {"crashes 1": WARM_UP_PASSES}
    assert pod.report().models["crashes 1"].state == "ready"


@scenario(entry("crashes 9", 200))
async def test_a_model_whose_warm_up_always_loses_a_rank_has_failed(pod):
    assert "A rank has died" in pod.report().models["crashes 9"].error


@scenario(entry("a", 200))
async def test_an_idle_pool_makes_way_for_a_model_that_is_added(pod):
    assert pools(pod) == {"a": 600}
    pod.residency.configure([entry("a", 200), entry("b", 100)], MemoryPolicy())
    await asyncio.sleep(20)
    assert pod.ranks.weights.keys() == {"a", "b"}
    await pod.use("a")
    assert pools(pod) == {"a": 250, "b": 250}


@scenario(entry("a", 280), entry("b", 280))
async def test_two_evictions_at_once_do_not_both_take_the_hosts_last_room(pod):
    pod.ranks.host_extra = 450
    await asyncio.gather(*(pod.residency.obey(MemoryOrder(action="evict", model=name)) for name in "ab"))
    assert not pod.ranks.weights
    assert pod.ranks.host_peak == 450 + 280


@scenario(entry("a", 450), entry("b", 450))
async def test_a_copy_that_a_restart_has_lost_is_not_made_again_without_room(pod):
    await pod.use("b")
    pod.ranks.host_copies.clear()
    pod.ranks.host_extra = 600
    for name in "ab":
        await pod.use(name)
    assert pod.did("park") == ["a"]


@scenario(entry("busy", 400, pinned=True), entry("other", 300))
async def test_a_busy_models_pool_shrinks_for_another_model_and_its_generation_goes_on(pod):
    assert pools(pod) == {"busy": 400}
    generating = asyncio.ensure_future(pod.generate("busy", 60))
    await asyncio.sleep(1)
    await pod.use("other", seconds=5)
    assert pod.did() == [("release", "busy"), ("load", "other")]
    assert pools(pod).keys() == {"busy", "other"}
    assert sum(pools(pod).values()) == 100
    assert len(await generating) == 2


@scenario(entry("a", 450), entry("b", 450))
async def test_evicted_weights_are_parked_while_the_host_has_room(pod):
    for name in "bab":
        await pod.use(name)
    without_releases = [call for call in pod.did() if call[0] != "release"]
    assert without_releases == [
        ("park", "a"),
        ("load", "b"),
        ("unload", "b"),
        ("restore", "a"),
        ("park", "a"),
        ("load", "b"),
    ]

    pod.ranks.host_extra = 600
    await asyncio.sleep(3)
    assert not pod.ranks.host_copies


@scenario(entry("a", 450), entry("b", 450))
async def test_a_parked_model_that_leaves_the_spec_leaves_the_host(pod):
    await pod.use("b")
    assert pod.ranks.host_copies.keys() == {"a"}
    pod.residency.configure([entry("b", 450)], MemoryPolicy())
    await asyncio.sleep(1)
    assert not pod.ranks.host_copies


@settings(max_examples=40)
@given(
    st.lists(st.integers(50, 700), min_size=2, max_size=4),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(1, 15)), max_size=8),
)
def test_every_request_is_answered_and_no_memory_is_overfilled(sizes, requests):
    @scenario(*(entry(f"m{index}", size) for index, size in enumerate(sizes)), warm=False)
    async def run(pod):
        async def ask(index, after, tokens):
            await asyncio.sleep(after)
            assert sum(await pod.generate(f"m{index % len(sizes)}", tokens)) == tokens
            assert sum(pod.ranks.host_copies.values()) <= BUDGET / 2

        await asyncio.gather(*(ask(*request) for request in requests))
        await asyncio.sleep(60)
        assert all(model.first_load_over for model in pod.models.values())

    run()
