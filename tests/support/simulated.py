"""The real residency logic over ranks that only count bytes, on a clock that skips ahead."""

import asyncio
import contextlib

import looptime

from quartet_server.contract.report import DeviceReport, MemoryResult, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, MemoryPolicy, WorkerModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import KvProfile, ModelProfile
from quartet_server.worker.residency.accounting import MemoryAccounting
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.kv_sizing import Room

BUDGET, BASE, POOL = 1000, 100, 40
LOAD_SECONDS = 2


def on_a_virtual_clock(coroutine):
    with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(start=0, noop_cycles=0)) as runner:
        return runner.run(asyncio.wait_for(coroutine, 10_000))


def now():
    return asyncio.get_running_loop().time()


def entry(name, weights, **fields):
    """A model's path is its size. One whose name begins with "kv" has a pool of `POOL` bytes, which any use fills."""
    return WorkerModel(name=name, source=FolderSource(path=str(weights)), kv_cache_bytes=POOL, **fields)


class CountingRanks:
    def __init__(self, role):
        self.role, self.up = role, [True]
        self.weights, self.pools, self.extra, self.peak = {}, {}, 0, 0
        self.calls, self.release_seconds, self.leaky, self.broken = [], 0.01, False, set()
        self.starving = 0

    def room(self):
        used = BASE + self.extra + sum(self.weights.values()) + POOL * len(self.pools)
        self.peak = max(self.peak, used)
        return Room(BUDGET, used)

    def ready(self, model):
        return [model.name in self.weights and (model.pool is None or model.name in self.pools)]

    def optional_bytes(self, model):
        return POOL * (model.pool is not None), 0

    async def inspect(self, model):
        kv = KvProfile(256, POOL, POOL, 256, 0, 1, False) if model.name.startswith("kv") else None
        size = int(model.settings.source.path)
        return ModelProfile(str(size), [self.role], Role.DECODE, False, size, size, 0, 0, kv, [], None)

    async def apply(self, model):
        if model.name not in self.weights:
            self.calls.append(("load", model.name, now()))
            await asyncio.sleep(LOAD_SECONDS)
            if model.name in self.broken:
                raise ServingError(503, "The checkpoint has no tensor x.")
            self.weights[model.name] = model.weight_bytes = model.profile.weight_bytes
        if model.pool and self.starving:
            self.starving -= 1
            raise ServingError(503, "No room.", code="out_of_memory")
        if model.pool:
            self.pools[model.name] = model.pool
        self.room()

    async def release(self, model):
        self.calls.append(("release", model.name, now()))
        await asyncio.sleep(self.release_seconds)
        if model.pool is None and self.pools.pop(model.name, None) and self.leaky:
            self.extra += POOL

    async def unload(self, model):
        if model.name in self.weights:
            assert not model.holds
            self.calls.append(("unload", model.name, now()))
            await asyncio.sleep(0.01)
            del self.weights[model.name]
            self.pools.pop(model.name, None)


class SimulatedPod:
    def __init__(self, role, entries, policy, tasks):
        self.ranks = CountingRanks(role)
        self.residency = ResidencyController(MemoryAccounting(role, self.ranks, policy), self.ranks, tasks)
        self.residency.configure(entries, policy)
        self.models = self.residency.models

    def hold(self, name, **options):
        return self.residency.hold(self.models[name], **options)

    async def use(self, name, seconds=0.1):
        async with self.hold(name):
            assert name in self.ranks.weights
            await asyncio.sleep(seconds)

    def did(self, verb=None):
        return [name if verb else (done, name) for done, name, _ in self.ranks.calls if verb in (None, done)]

    def report(self):
        device = DeviceReport(device="cpu", budget_bytes=BUDGET, used_bytes=self.ranks.room().used)
        role, models = self.ranks.role, self.residency.ledger.reports()
        return WorkerReport(pod=role, role=role, stages=[role], devices=[device], models=models)

    async def obey(self, order):
        size = await self.residency.obey(order)
        return MemoryResult(done=size is not None, size=size or 0, report=self.report())


@contextlib.asynccontextmanager
async def simulated(*entries, role=Role.DECODE, **policy):
    """Entered once the first loads have ended, and with no call on record."""
    async with asyncio.TaskGroup() as tasks:
        pod = SimulatedPod(role, list(entries), MemoryPolicy(**policy), tasks)
        running = tasks.create_task(pod.residency.run())
        await asyncio.sleep(LOAD_SECONDS * len(entries) + 1)
        pod.ranks.calls.clear()
        try:
            yield pod
        finally:
            running.cancel()
