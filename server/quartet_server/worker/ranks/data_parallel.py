"""All of the pod's data-parallel replicas as one: what the residency controller asks for a model is done in each."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from quartet_server.contract.eviction import CEILING
from quartet_server.contract.report import DeviceReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime import heap, resources
from quartet_server.storage.errors import SourceError
from quartet_server.wire import rank_messages
from quartet_server.wire.engine_events import RunnerStats
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import (
    LOAD_SECONDS,
    REFUSED_CHECKPOINT,
    Accelerator,
    Command,
    Done,
    Loaded,
    ModelProfile,
    PoolSize,
    WarmedUp,
)
from quartet_server.worker import bodies
from quartet_server.worker.embedding_cache import EmbeddingCache
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.ranks.loaded_adapters import LoadedAdapters
from quartet_server.worker.ranks.preparation import catch_up, prepare
from quartet_server.worker.ranks.processes import RankProcesses
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.entry import ModelEntry
from quartet_server.worker.residency.snapshot import GenerationSnapshot, MemoryUse, OptionalMemory

# A load counts as stalled only after `LOAD_SECONDS`, plus the time that the slowest volume takes to read its files.
SLOWEST_VOLUME_BYTES_PER_SECOND = 10 << 20

# No profile predicts a tokenizer that an encoder reads, code that is first run, or what the heap keeps between passes.
MARGIN_SHARE = 0.04
MOST_MARGIN_BYTES = 256 << 20
BODY_SHARE = bodies.SMALL_SHARE + bodies.LARGE_SHARE - (1 - CEILING)
"""What is kept under the ceiling for bodies in flight. A flood of them may take the share above it too."""


class DataParallelRanks:
    """The pod's real ranks. The `Ranks` protocol describes the methods that the residency code calls."""

    def __init__(self, settings: WorkerSettings, caches: Iterable[EmbeddingCache], followers: FollowerPods) -> None:
        self.processes = RankProcesses()
        self.followers = followers
        self.replicas = [
            DataParallelReplica(index, settings, self.processes, followers) for index in range(settings.data_parallel)
        ]
        self.settings = settings
        self.gpu_budget = settings.memory.gpu_budget
        self._caches = list(caches)
        self._meter = resources.MemoryMeter()

    @property
    def up(self) -> list[bool]:
        return [replica.started for replica in self.replicas]

    def devices(self) -> list[DeviceReport]:
        """Measures the host's memory, and then gives that of the group's other pods, and of each GPU."""
        used = self._meter.used(os.getpid(), *self.processes.pids)
        host = DeviceReport(device="cpu", budget_bytes=self._meter.budget(used), used_bytes=used)
        gpus = [
            self._gpu_report(gpu, node=self.settings.place_of(replica.index, rank)[0])
            for replica in self.replicas
            for rank, gpu in enumerate(replica.accelerators)
        ]
        return [host, *self.followers.hosts, *gpus]

    def _gpu_report(self, gpu: Accelerator, node: int) -> DeviceReport:
        if self.gpu_budget:  # the GPU may be shared with other pods, so only what torch holds here counts
            budget = min(self.gpu_budget, gpu.total)
            return DeviceReport(device=gpu.name, budget_bytes=budget, used_bytes=gpu.torch_bytes, node=node)
        return DeviceReport(device=gpu.name, budget_bytes=gpu.total, used_bytes=gpu.used, node=node)

    def measure(self) -> MemoryUse:
        return self.use_of_models_device(self.devices())

    def use_of_models_device(self, devices: list[DeviceReport]) -> MemoryUse:
        """Picks from `devices()` the one that decides what fits: the fullest GPU, or else the fullest host."""
        host = max((device for device in devices if device.device == "cpu"), key=lambda device: device.share)
        gpus = [device for device in devices if device.device != "cpu"]
        device = max(gpus, key=lambda gpu: gpu.share, default=host)
        margin = min(int(MARGIN_SHARE * device.budget_bytes), MOST_MARGIN_BYTES)
        if gpus:
            is_shared = any(gpu.is_shared for replica in self.replicas for gpu in replica.accelerators)
            return MemoryUse(
                device.budget_bytes,
                device.used_bytes,
                margin,
                host_budget=host.budget_bytes,
                host_used=host.used_bytes,
                has_whole_gpu=bool(self.gpu_budget) or not is_shared,
            )
        return MemoryUse(host.budget_bytes, host.used_bytes, margin, body_bytes=int(BODY_SHARE * host.budget_bytes))

    def ready(self, model: ModelEntry) -> list[bool]:
        return [
            model.name in replica.loaded and (model.pool is None or replica.pools.get(model.name) is model.pool)
            for replica in self.replicas
        ]

    def optional_memory(self, model: ModelEntry) -> OptionalMemory:
        profile = model.profile
        if profile is None:
            return OptionalMemory()
        pool_bytes = kv_sizing.pool_bytes(profile.kv, model.pool)
        embedding_bytes = sum(cache.idle_bytes_of(model.name) for cache in self._caches)
        adapters = self._adapters(model)
        total = max if profile.on_gpu else sum  # each replica has its own GPUs
        adapter_bytes = total([0, *(loaded.nbytes for loaded in adapters)])
        idle_adapters = total([0, *(loaded.idle_bytes for loaded in adapters)])
        if profile.on_gpu:  # a pool there takes all its memory at once
            graph_bytes = max(replica.graph_bytes(model.name) for replica in self.replicas)
            host_pages = sum(stats.kv_host_pages_cached for stats in self._runner_stats(model.name))
            offloaded_bytes = host_pages * profile.kv.replica_page_bytes if profile.kv and model.pool else 0
            on_host = offloaded_bytes + embedding_bytes
            return OptionalMemory(pool_bytes + graph_bytes + adapter_bytes, 0, on_host, idle_adapters)
        touched_bytes = 0
        if profile.kv and model.pool:
            touched_pages = sum(stats.kv_pages_touched for stats in self._runner_stats(model.name))
            touched_bytes = min(pool_bytes, touched_pages * profile.kv.page_bytes // len(self.replicas))
        releasable = touched_bytes + embedding_bytes + adapter_bytes
        return OptionalMemory(releasable, pool_bytes - touched_bytes, idle_adapters=idle_adapters)

    def _adapters(self, model: ModelEntry) -> list[LoadedAdapters]:
        return [replica.adapters[model.name] for replica in self.replicas if model.name in replica.adapters]

    async def drop_idle_adapters(self, model: ModelEntry) -> None:
        affected = [replica for replica in self.replicas if model.name in replica.adapters]
        for replica in affected:
            replica.adapters[model.name].drop_idle()
        await self._run_on_each(affected, rank_messages.Barrier)

    def kv_use(self, model: str) -> float:
        """The share of the model's KV pages that requests hold, over all replicas."""
        runner_stats = self._runner_stats(model)
        used_pages = sum(stats.kv_pages_used for stats in runner_stats)
        all_pages = sum(stats.kv_pages for stats in runner_stats)
        return used_pages / max(1, all_pages)

    def notes(self, model: str) -> list[str]:
        """What the ranks have found, as they ran the model, not to work as the spec asks."""
        return sorted({note for stats in self._runner_stats(model) for note in stats.notes})

    def _runner_stats(self, model: str) -> list[RunnerStats]:
        return [stats for replica in self.replicas for stats in replica.runner_stats.get(model, {}).values()]

    def generations(self, model: ModelEntry) -> tuple[GenerationSnapshot, ...]:
        return tuple(
            GenerationSnapshot(replica.index, job.id, job.admitted_at, job.first_tokens_at)
            for replica in self.replicas
            for job in replica.jobs.values()
            if job.stage is Role.DECODE and job.model == model.name
        )

    def pause(self, generations: Sequence[GenerationSnapshot]) -> None:
        for replica in self.replicas:
            job_ids = {generation.job for generation in generations if generation.replica == replica.index}
            replica.pause_generations(job_ids)

    async def inspect(self, model: ModelEntry) -> ModelProfile:
        return await prepare(model, self.replicas, self.followers)

    async def apply(self, model: ModelEntry) -> None:
        profile = model.profile
        if profile and not all(model.name in replica.loaded for replica in self.replicas):
            await catch_up(model, profile, self.followers)
        # Every replica finishes before an error is raised, so that the caller's unload finds all that was loaded.
        applying = [self._apply_to(replica, model) for replica in self.replicas]
        for result in await asyncio.gather(*applying, return_exceptions=True):
            if isinstance(result, ServingError) and result.code == REFUSED_CHECKPOINT and model.commit:
                raise SourceError(result.message, "final")  # unlike a folder's files, a commit's cannot be mended
            if isinstance(result, BaseException):
                raise result
        await self.followers.refresh()
        loads = [replica.loaded[model.name] for replica in self.replicas if model.name in replica.loaded]
        if loads:
            sizes = [[sum(parts.values()) for parts in loaded.weight_bytes] for loaded in loads]
            in_pod = self.settings.in_fullest_pod(sizes)  # a pod's CPU ranks share one memory
            model.note_weights(max(map(max, sizes)) if profile and profile.on_gpu else in_pod, in_pod)

    async def _apply_to(self, replica: DataParallelReplica, model: ModelEntry) -> None:
        if model.name in replica.loaded:
            await self._open_pool(replica, model)
            return
        async with replica.gate.loading():
            await self._load(replica, model)
            await self._open_pool(replica, model)

    async def _load(self, replica: DataParallelReplica, model: ModelEntry) -> None:
        profile = model.profile
        if profile is None or model.folder is None:
            return
        with replica.job() as job:
            limit = LOAD_SECONDS + profile.file_bytes / SLOWEST_VOLUME_BYTES_PER_SECOND
            job.extra_stall_seconds = limit  # a library may keep the GIL while it waits for the volume
            settings = model.settings.model_dump_json()
            job.send(rank_messages.LoadModel(job.id, settings, str(model.folder), profile.fingerprint, limit))
            replica.loaded[model.name] = await job.next(Loaded)

    async def _open_pool(self, replica: DataParallelReplica, model: ModelEntry) -> None:
        profile = model.profile
        pool = model.pool
        if profile and profile.kv and model.least_pool and pool and replica.pools.get(model.name) is not pool:
            context = kv_sizing.context_of(profile.kv, model.least_pool)
            with replica.job() as job:
                job.send(rank_messages.AllocatePool(job.id, model.name, self._limit_host_pages(profile, pool), context))
                await job.next(Done)
            replica.pools[model.name] = pool

    def _limit_host_pages(self, profile: ModelProfile, pool: PoolSize) -> PoolSize:
        """Cuts the prefix cache's second level down to half of the host's free memory, shared among the replicas.

        Under pressure an idle model gives these pages up, but a busy one keeps them.
        """
        if not (profile.on_gpu and profile.kv and pool.host_pages):
            return pool
        host = self.devices()[0]
        free_bytes = max(0, int(CEILING * host.budget_bytes) - host.used_bytes)
        allowed_bytes = free_bytes // (2 * len(self.replicas))
        return replace(pool, host_pages=min(pool.host_pages, allowed_bytes // profile.kv.replica_page_bytes))

    async def warm_up(self, model: ModelEntry) -> bool:
        async def one_pass(replica: DataParallelReplica) -> bool:
            async with replica.gate.loading():
                with replica.job() as job:
                    job.extra_stall_seconds = LOAD_SECONDS  # it may have to compile every kernel
                    job.send(rank_messages.WarmUp(job.id, model.name))
                    return (await job.next(WarmedUp)).has_more

        return any(await asyncio.gather(*map(one_pass, self.replicas)))

    async def release(self, model: ModelEntry) -> None:
        self._drop_embeddings(model)
        for adapters in self._adapters(model):
            adapters.drop_idle()
        affected = []
        for replica in self.replicas:
            pool = replica.pools.pop(model.name, None)
            if pool or replica.graph_bytes(model.name):
                affected.append(replica)
        await self._run_on_each(affected, lambda job_id: rank_messages.ReleaseModel(job_id, model.name))

    async def unload(self, model: ModelEntry) -> None:
        await self._run_on_each(self._vacate(model), lambda job_id: rank_messages.UnloadModel(job_id, model.name))

    async def park(self, model: ModelEntry) -> None:
        async def park_on(replica: DataParallelReplica) -> None:
            replica.host_copies.discard(model.name)
            with contextlib.suppress(ServingError), replica.job() as job:  # the model is then unloaded
                job.send(rank_messages.ParkModel(job.id, model.name))
                await job.next(Done)
                replica.host_copies.add(model.name)

        await asyncio.gather(*map(park_on, self._vacate(model)))

    def has_host_copy(self, model: ModelEntry) -> bool:
        return all(model.name in replica.host_copies for replica in self.replicas)

    async def drop_host_copy(self, model: ModelEntry) -> None:
        for replica in self.replicas:
            replica.host_copies.discard(model.name)
        await self._run_on_each(self.replicas, lambda job_id: rank_messages.DropHostCopy(job_id, model.name))

    def _vacate(self, model: ModelEntry) -> list[DataParallelReplica]:
        """Forgets that the replicas have the model, and returns those that had it."""
        self._drop_embeddings(model)
        affected = [replica for replica in self.replicas if model.name in replica.loaded]
        for replica in affected:
            del replica.loaded[model.name]
            replica.pools.pop(model.name, None)
            replica.adapters.pop(model.name, None)
            for job in replica.jobs.values():
                if job.model == model.name:  # requests still run only if the model has failed in another replica
                    job.put(Failure(503, f'Model "{model.name}" had to be unloaded.', "model_failed"))
        return affected

    def _drop_embeddings(self, model: ModelEntry) -> None:
        freed_bytes = sum(cache.drop(model.name) for cache in self._caches)
        if freed_bytes:
            heap.trim()

    async def _run_on_each(self, replicas: list[DataParallelReplica], command_for: Callable[[int], Command]) -> None:
        """Has these replicas free something, side by side. `command_for` makes the command from a job's id."""

        async def run_on(replica: DataParallelReplica) -> None:
            with contextlib.suppress(ServingError), replica.job() as job:  # a replica that has died holds nothing
                job.send(command_for(job.id))
                await job.next(Done)

        await asyncio.gather(*map(run_on, replicas))
        await self.followers.refresh()
