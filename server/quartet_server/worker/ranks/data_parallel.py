"""The pod's groups of ranks, as one: what `ResidencyController` asks of a model is done in all of them."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from quartet_server.contract.eviction import CEILING
from quartet_server.contract.report import DeviceReport
from quartet_server.contract.settings import HubSource, WorkerSettings
from quartet_server.runtime import heap, resources
from quartet_server.storage.download import commit_of, fetch
from quartet_server.wire import rank_messages
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Command, Done, Loaded, ModelProfile, PoolSize
from quartet_server.worker.embedding_cache import EmbeddingCache
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.entry import ModelEntry
from quartet_server.worker.residency.kv_sizing import Room

LOAD_SECONDS = 300
SLOWEST_VOLUME = 10 << 20  # bytes a second


class DataParallelGroup:
    def __init__(self, settings: WorkerSettings, caches: Iterable[EmbeddingCache]) -> None:
        self.groups = [DataParallelReplica(index, settings) for index in range(settings.data_parallel)]
        self.gpu_budget = settings.memory.gpu_budget
        self._caches = list(caches)
        self._meter = resources.MemoryMeter()

    @property
    def up(self) -> list[bool]:
        return [group.started for group in self.groups]

    def devices(self) -> list[DeviceReport]:
        """The host's memory, and then each GPU. With a budget of its own, a GPU may be shared, so only ours counts."""
        used = self._meter.used(os.getpid(), *(pid for group in self.groups for pid in group.pids))
        found = [DeviceReport(device="cpu", budget_bytes=self._meter.budget, used_bytes=used)]
        for gpu in (gpu for group in self.groups for gpu in group.accelerators):
            budget, used = (min(self.gpu_budget, gpu.total), gpu.ours) if self.gpu_budget else (gpu.total, gpu.used)
            found.append(DeviceReport(device=gpu.name, budget_bytes=budget, used_bytes=used))
        return found

    def room(self) -> Room:
        host, *gpus = self.devices()
        device = max(gpus, key=lambda gpu: gpu.share, default=host)
        return Room(device.budget_bytes, device.used_bytes)

    def ready(self, model: ModelEntry) -> list[bool]:
        return [
            model.name in group.loaded and (model.pool is None or group.pools.get(model.name) is model.pool)
            for group in self.groups
        ]

    def optional_bytes(self, model: ModelEntry) -> tuple[int, int]:
        if (profile := model.profile) is None:
            return 0, 0
        pool = kv_sizing.pool_bytes(profile.kv, model.pool)
        if profile.on_gpu:
            return pool + max(group.graph_bytes(model.name) for group in self.groups), 0
        touched = 0
        if profile.kv and model.pool:
            runner_stats = [stats for group in self.groups for stats in group.runner_stats.get(model.name, {}).values()]
            touched = min(pool, sum(stats.kv_pages_touched for stats in runner_stats) * profile.kv.group_page_bytes)
        return touched + sum(cache.idle_of(model.name) for cache in self._caches), pool - touched

    def kv_use(self, model: str) -> float:
        runner_stats = [stats for group in self.groups for stats in group.runner_stats.get(model, {}).values()]
        return sum(it.kv_pages_used for it in runner_stats) / max(1, sum(it.kv_pages for it in runner_stats))

    async def inspect(self, model: ModelEntry) -> ModelProfile:
        source = model.settings.source
        if isinstance(source, HubSource) and model.settings.commit:
            source = source.model_copy(update={"revision": model.settings.commit})
        try:
            folder = model.folder = await asyncio.to_thread(fetch, source, partial(setattr, model, "downloaded"))
        finally:
            model.downloaded = None
        model.commit = commit_of(source, folder)
        if model.commit and model.settings.commit not in (None, model.commit, getattr(source, "revision", None)):
            return await self.inspect(model)  # the branch has moved, and another pod fetched it first
        model.reading = True
        try:
            return await self._inspect(model, str(folder))
        except ServingError as error:
            if error.code != "worker_lost":
                raise
            return await self._inspect(model, str(folder))  # once may be chance
        finally:
            model.reading = False
            heap.trim()

    async def _inspect(self, model: ModelEntry, folder: str) -> ModelProfile:
        for group in reversed(self.groups):  # the pod's own size is measured next
            await group.up.wait()
        with self.groups[0].job() as job:
            job.patience = LOAD_SECONDS
            job.send(rank_messages.Inspect(job.id, model.settings.model_dump_json(), folder))
            return await job.next(ModelProfile)

    async def apply(self, model: ModelEntry) -> None:
        results = await asyncio.gather(*(self._apply(model, group) for group in self.groups), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        if loaded := [group.loaded[model.name] for group in self.groups if model.name in group.loaded]:
            ranks = [sum(parts.values()) for it in loaded for parts in it.weight_bytes]
            model.weight_bytes = max(ranks) if model.profile and model.profile.on_gpu else sum(ranks)

    async def _apply(self, model: ModelEntry, group: DataParallelReplica) -> None:
        if (profile := model.profile) is None or model.folder is None:
            return
        name, pool = model.name, model.pool
        if name not in group.loaded:
            with group.job() as job:
                job.patience = LOAD_SECONDS + profile.file_bytes / SLOWEST_VOLUME
                job.send(
                    rank_messages.Load(job.id, model.settings.model_dump_json(), str(model.folder), profile.fingerprint)
                )
                group.loaded[name] = await job.next(Loaded)
        if profile.kv and model.least_pool and pool and group.pools.get(name) is not pool:
            context = kv_sizing.context_of(profile.kv, model.least_pool)
            with group.job() as job:
                job.send(rank_messages.Open(job.id, name, self._within_host(profile, pool), context))
                await job.next(Done)
            group.pools[name] = pool

    def _within_host(self, profile: ModelProfile, pool: PoolSize) -> PoolSize:
        """Beside a GPU the second level is not in the ledger, so it takes no more than half of what is free."""
        if not (profile.on_gpu and profile.kv and pool.host_pages):
            return pool
        host = self.devices()[0]
        free = max(0, int(CEILING * host.budget_bytes) - host.used_bytes) // (2 * len(self.groups))
        return replace(pool, host_pages=min(pool.host_pages, free // profile.kv.group_page_bytes))

    async def release(self, model: ModelEntry) -> None:
        self._drop_embeddings(model)
        groups = [group for group in self.groups if group.pools.pop(model.name, None) or group.graph_bytes(model.name)]
        await self._each(groups, lambda job_id: rank_messages.Release(job_id, model.name))

    async def unload(self, model: ModelEntry) -> None:
        self._drop_embeddings(model)
        groups = [group for group in self.groups if group.loaded.pop(model.name, None)]
        for group in groups:
            group.pools.pop(model.name, None)
            for job in group.jobs.values():
                if job.model == model.name:  # only when it has failed in another group
                    job.events.put_nowait(Failure(503, f'Model "{model.name}" had to be unloaded.', "model_failed"))
        await self._each(groups, lambda job_id: rank_messages.Unload(job_id, model.name))

    def _drop_embeddings(self, model: ModelEntry) -> None:
        if sum(cache.drop(model.name) for cache in self._caches):
            heap.trim()

    async def _each(self, groups: list[DataParallelReplica], command: Callable[[int], Command]) -> None:
        async def one(group: DataParallelReplica) -> None:
            with contextlib.suppress(ServingError), group.job() as job:  # a group that has died holds nothing
                job.send(command(job.id))
                await job.next(Done)

        await asyncio.gather(*map(one, groups))
