"""The real residency controller over ranks that only count bytes, on a clock that skips ahead."""

import asyncio
import contextlib
import itertools
from typing import NamedTuple

import looptime

from quartet_server.contract.report import DeviceReport, MemoryResult, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, MemoryPolicy, WorkerModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import KvProfile, ModelProfile
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.inventory import ModelInventory
from quartet_server.worker.residency.reports import model_reports
from quartet_server.worker.residency.snapshot import GenerationSnapshot, MemoryUse, OptionalMemory

BUDGET = 1000
BASE = 100
"""The bytes that a pod uses with no model."""
POOL = 40
LOAD_SECONDS = 2


def on_a_virtual_clock(coroutine):
    """Runs a coroutine on a loop whose sleeps take no real time."""
    with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(start=0, noop_cycles=0)) as runner:
        return runner.run(asyncio.wait_for(coroutine, 10_000))


def now():
    return asyncio.get_running_loop().time()


def entry(name, weights, **fields):
    """The settings of a model with this many bytes of weights.

    A model whose name begins with "kv" also has a pool of `POOL` bytes, which any use fills.
    """
    return WorkerModel(name=name, source=FolderSource(path=str(weights)), kv_cache_bytes=POOL, **fields)


def profile_of(settings, role=Role.DECODE):
    """What inspecting the files of an `entry` finds."""
    kv = None
    if settings.name.startswith("kv"):
        kv = KvProfile(
            page_size=256,
            page_bytes=POOL,
            replica_page_bytes=POOL,
            context=256,
            cross_attention_tokens=0,
            max_running=1,
            on_gpu=False,
        )
    size = int(settings.source.path)
    return ModelProfile(
        fingerprint=str(size),
        stages=[role],
        home=Role.DECODE,
        on_gpu=False,
        file_bytes=size,
        weight_bytes=size,
        loading_bytes=0,
        working_bytes=0,
        kv=kv,
        notes=[],
        card=None,
    )


class Call(NamedTuple):
    """One load, release or unload that the ranks were asked for."""

    verb: str
    model: str
    time: float


class CountingRanks:
    """One replica that follows the `Ranks` protocol, records its calls, and can be given faults."""

    def __init__(self, role):
        self.role = role
        self.up = [True]
        self.weights = {}
        self.pools = {}
        self.calls = []
        self.peak = 0
        self.extra = 0
        """Bytes in use that belong to no model."""
        self.load_seconds = LOAD_SECONDS
        self.release_seconds = 0.01
        self.leaky = False
        """If set, a release gives no memory back."""
        self.broken = set()
        """The names of the models whose loads fail."""
        self.pools_to_refuse = 0
        """This many of the next pools run out of memory."""
        self.margin = 0
        self.load_gate = asyncio.Event()
        """A load stops half way, with half of its weights in memory, while this is clear."""
        self.load_gate.set()
        self.half_read = 0
        self.running = {}
        """The generations, by job: the model's name, the snapshot, and an event that is set to pause it."""

    def measure(self):
        used = BASE + self.extra + self.half_read + sum(self.weights.values()) + POOL * len(self.pools)
        self.peak = max(self.peak, used)
        return MemoryUse(BUDGET, used, self.margin)

    def ready(self, model):
        return [model.name in self.weights and (model.pool is None or model.name in self.pools)]

    def optional_memory(self, model):
        return OptionalMemory(releasable=0 if model.pool is None else POOL)

    def generations(self, model):
        return tuple(generation for name, generation, _ in self.running.values() if name == model.name)

    def pause(self, generations):
        for generation in generations:
            *_, paused = self.running.pop(generation.job)
            paused.set()

    async def inspect(self, model):
        return profile_of(model.settings, self.role)

    async def apply(self, model):
        if model.name not in self.weights:
            self.calls.append(Call("load", model.name, now()))
            await asyncio.sleep(self.load_seconds)
            self.half_read = model.profile.weight_bytes // 2
            await self.load_gate.wait()
            self.half_read = 0
            if model.name in self.broken:
                raise ServingError(503, "The checkpoint has no tensor x.")
            self.weights[model.name] = model.profile.weight_bytes
            model.note_weights(model.profile.weight_bytes)
        if model.pool and self.pools_to_refuse:
            self.pools_to_refuse -= 1
            raise ServingError(503, "No room.", code="out_of_memory")
        if model.pool:
            self.pools[model.name] = model.pool
        self.measure()  # for the peak

    async def release(self, model):
        self.calls.append(Call("release", model.name, now()))
        await asyncio.sleep(self.release_seconds)
        if model.pool is None and self.pools.pop(model.name, None) and self.leaky:
            self.extra += POOL

    async def unload(self, model):
        if model.name in self.weights:
            assert not model.holds
            self.calls.append(Call("unload", model.name, now()))
            await asyncio.sleep(0.01)
            del self.weights[model.name]
            self.pools.pop(model.name, None)


class SimulatedPod:
    """What requests and the operator can do to a worker, without HTTP."""

    def __init__(self, role, entries, policy, tasks, ranks_type=CountingRanks):
        self.ranks = ranks_type(role)
        self.residency = ResidencyController(ModelInventory(role, self.ranks, policy), self.ranks, tasks)
        self.residency.configure(entries, policy)
        self.models = self.residency.models
        self._jobs = itertools.count()

    def hold(self, name, **options):
        """Holds a model, with the options of the controller's `hold`."""
        return self.residency.hold(self.models[name], **options)

    async def use(self, name, seconds=0.1):
        """Makes one request, which holds the model for this long."""
        async with self.hold(name):
            assert name in self.ranks.weights
            await asyncio.sleep(seconds)

    async def generate(self, name, tokens, prompt_seconds=0):
        """Generates a token a second, and is sent again when it is paused. Returns the tokens of each turn."""
        turns = []
        while sum(turns) < tokens:
            async with self.hold(name, admitted_elsewhere=bool(turns)):
                turns.append(await self._take_turn(name, tokens - sum(turns), prompt_seconds))
        return turns

    async def _take_turn(self, name, tokens, prompt_seconds):
        job = next(self._jobs)
        admitted_at = now()
        first_tokens_at = None
        paused = asyncio.Event()
        for generated in range(tokens):
            self.ranks.running[job] = (name, GenerationSnapshot(0, job, admitted_at, first_tokens_at), paused)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(paused.wait(), 1 if generated else 1 + prompt_seconds)
            if paused.is_set():
                return generated
            first_tokens_at = first_tokens_at or now()
        del self.ranks.running[job]
        return tokens

    def did(self, verb=None):
        """The models that the ranks were given this verb for, in order. With no verb, every (verb, model)."""
        if verb is None:
            return [(call.verb, call.model) for call in self.ranks.calls]
        return [call.model for call in self.ranks.calls if call.verb == verb]

    def report(self):
        role = self.ranks.role
        device = DeviceReport(device="cpu", budget_bytes=BUDGET, used_bytes=self.ranks.measure().used)
        models = model_reports(self.residency.inventory.snapshot())
        return WorkerReport(pod=role, role=role, stages=[role], devices=[device], models=models)

    async def obey(self, order):
        size = await self.residency.obey(order)
        return MemoryResult(done=size is not None, size=size or 0, report=self.report())


@contextlib.asynccontextmanager
async def simulated(*entries, role=Role.DECODE, ranks_type=CountingRanks, **policy):
    """Yields a running pod with these models, once its first loads have ended and with no call on record."""
    async with asyncio.TaskGroup() as tasks:
        pod = SimulatedPod(role, list(entries), MemoryPolicy(**policy), tasks, ranks_type)
        running = tasks.create_task(pod.residency.run())
        await asyncio.sleep(LOAD_SECONDS * len(entries) + 1)
        pod.ranks.calls.clear()
        try:
            yield pod
        finally:
            running.cancel()
