"""Reads a request's adapter into its replica's memory, once there is room for it."""

from collections import Counter
from contextlib import AbstractAsyncContextManager
from functools import partial

from quartet_server.wire.rank_messages import LOAD_SECONDS, LoadAdapter, Loaded
from quartet_server.worker.adapters.files import READING_COPIES, AdapterFiles
from quartet_server.worker.ranks.data_parallel import DataParallelRanks
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.entry import ModelEntry


class AdapterMemory:
    def __init__(self, files: AdapterFiles, ranks: DataParallelRanks, residency: ResidencyController) -> None:
        self._ranks = ranks
        self._files = files
        self._residency = residency
        self.loads: Counter[str] = Counter()
        """How often an adapter has been read into memory, by its model."""

    def hold(
        self, model: ModelEntry, fingerprint: str, replica: DataParallelReplica
    ) -> AbstractAsyncContextManager[None]:
        """Keeps the adapter in the replica during the block. The caller holds the model."""
        load = partial(self._load, model, fingerprint, replica)
        return replica.adapters_of(model.name).hold(fingerprint, model.settings.max_loaded_adapters, load)

    async def _load(self, model: ModelEntry, fingerprint: str, replica: DataParallelReplica) -> int:
        """Returns the bytes that the adapter takes on the models' device."""
        adapter = await self._files.find(model, fingerprint)
        await self._ranks.followers.fetch(adapter.source, adapter.commit, is_adapter=True)
        on_gpu = model.profile is not None and model.profile.on_gpu
        await self._residency.make_room(adapter.file_bytes * (1 if on_gpu else READING_COPIES), model)
        with replica.job() as job:
            job.extra_stall_seconds = LOAD_SECONDS
            job.send(LoadAdapter(job.id, model.name, str(adapter.folder), fingerprint))
            loaded = await job.next(Loaded)
        self.loads[model.name] += 1
        bytes_by_rank = [sum(parts.values()) for parts in loaded.weight_bytes]
        return max(bytes_by_rank) if on_gpu else self._ranks.settings.in_fullest_pod([bytes_by_rank])
