"""Loads and frees, on every rank of a replica at once, those parts of a model that this pod runs."""

import gc
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quartet_server.contract.settings import WorkerModel, WorkerSettings
from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.encoder import ShardedEncoder
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.adapters import Adapter
from quartet_server.kernels.parking import HostCopy
from quartet_server.models.cards import end_tokens
from quartet_server.models.family import DECODER
from quartet_server.models.weights import Weights
from quartet_server.rank.adapter_loader import AdaptableModel, AdapterLoader, inspect_adapter
from quartet_server.rank.failures import on_all_ranks_or_none, result_or_failure
from quartet_server.rank.loading_thread import LoadingThread
from quartet_server.rank.plan import LoadPlan, inspect_model
from quartet_server.runtime import heap
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import AdapterProfile, Done, Inspected, Loaded, PoolSize, Unsupported


@dataclass
class LoadedModel:
    """What one rank holds of a model. A follower lacks the parts that run whole on the leader."""

    plan: LoadPlan
    end_tokens: frozenset[int]
    earlier_freezes: int
    """How often `gc.freeze` was called before the model was read. After any later call, the collector skips it."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The loaded encoders, decoder, scorer or vocoder, by the part's name."""
    tp_groups: dict[str, TensorParallelGroup] = field(default_factory=dict)
    """The group that runs each part: the replica's, or a group of one."""
    model_runner: ModelRunner | None = None
    """The decoder with its KV pool, from `open` until `release`."""
    host_copy: HostCopy | None = None
    """The weights in the host's memory, once the model has been parked. They are kept, so parking again is free."""
    is_parked: bool = False
    adapters: dict[str, Adapter] = field(default_factory=dict)
    """The decoder's LoRA adapters, by fingerprint."""

    def release(self) -> bool:
        """Drops the KV pool, and the CUDA graphs, which hold its address. Returns whether anything was dropped."""
        dropped = self.model_runner is not None
        self.model_runner = None
        for planned in self.plan.parts.values():
            graphs = planned.backend.graphs
            if graphs:
                dropped |= graphs.nbytes > 0
                graphs.drop()
        return dropped


class Loader(GroupMember):
    """Takes a model through its life in a rank: an inspection, a load, `open`, `release`, parking and `unload`.

    All of it is called on the inference thread. Files are read on the loading thread, which changes no loaded model
    and talks to no other rank: a load takes effect only in `commit_load`, at the same point on every rank.

    An `entry` is a `WorkerModel` as JSON, and `folder` is where its files are.
    """

    def __init__(
        self,
        tp_group: TensorParallelGroup,
        settings: WorkerSettings,
        device: torch.device,
        endpoint: Endpoint | None = None,
    ) -> None:
        super().__init__(tp_group, "loader")
        self.models: dict[str, LoadedModel] = {}
        self.adapters = AdapterLoader(tp_group, device, self._adaptable)
        self._parked: dict[str, LoadedModel] = {}
        self._settings = settings
        self._device = device
        self._endpoint = endpoint
        self._thread = LoadingThread(device)
        self._reading: deque[Future[LoadedModel | Failure]] = deque()
        """The loads that are not yet committed, oldest first."""
        self._freezes = 0
        self._frozen_modules = 0
        """How many Python modules there were at the last `gc.freeze`."""

    def inspect(self, entry: str, folder: str) -> Future[Inspected | Failure]:
        """Begins to find out what a model would need, without reading its weights. Only the leader does this."""
        model = WorkerModel.model_validate_json(entry)

        def read() -> Inspected | Failure:
            inspected = result_or_failure(lambda: inspect_model(self._settings, model, Path(folder), self._device))
            self._freeze_imports()
            return inspected

        return self._thread.submit(read)

    def inspect_adapter(
        self, entry: str, model_folder: str, folder: str
    ) -> Future[AdapterProfile | Unsupported | Failure]:
        """Begins to check an adapter. That describes the model, which transformers cannot do on two threads at once."""
        model = WorkerModel.model_validate_json(entry)
        return self._thread.submit(
            lambda: result_or_failure(lambda: inspect_adapter(model, Path(model_folder), Path(folder)))
        )

    def _adaptable(self, name: str) -> AdaptableModel | None:
        loaded = self.models.get(name)
        if loaded is None or loaded.plan.family.decoder is None or DECODER not in loaded.parts:
            return None
        layers = loaded.plan.family.decoder.adaptable
        return AdaptableModel(layers, loaded.plan.parts[DECODER].backend.adapters, loaded.adapters)

    @broadcast_to_followers
    def begin_load(
        self, entry: str, folder: str, fingerprint: str, *, on_read: Callable[[], None] = lambda: None
    ) -> None:
        """Begins to read a model's weights, if its files still have the fingerprint that `inspect` gave.

        `on_read` is called, on any thread, when the leader's own reading has ended.
        """

        name = WorkerModel.model_validate_json(entry).name
        if name in self._parked and self._parked[name].plan.fingerprint == fingerprint:
            self._begin(partial(_restore, self._parked.pop(name)), on_read)
            return

        def read() -> LoadedModel | Failure:
            if not self._freezes:  # a follower inspects nothing, and nor does a rank that has restarted
                self._freeze_imports()
            return self._read_weights(self._plan(entry, folder), fingerprint)

        self._begin(read, on_read)

    @broadcast_to_followers
    def begin_parking(self, name: str, *, on_read: Callable[[], None] = lambda: None) -> None:
        """Begins to move a model's weights to the host's memory. `commit_load` ends this as it does a load."""
        loaded = self.models.pop(name)
        loaded.release()
        loaded.adapters = {}
        self._begin(partial(_park, loaded, self._device), on_read)

    @broadcast_to_followers
    def drop_host_copy(self, name: str) -> None:
        if name in self.models:
            self.models[name].host_copy = None
        if name in self._parked:
            self._forget(self._parked, name)
        self._wait_for_all_ranks()

    def _begin(self, work: Callable[[], LoadedModel | Failure], on_end: Callable[[], None]) -> None:
        reading = self._thread.submit(partial(result_or_failure, work))
        self._reading.append(reading)
        reading.add_done_callback(lambda _: on_end())

    def has_read(self) -> bool:
        """Tells whether this rank has finished its part of the oldest load."""
        return self._reading[0].done()

    @broadcast_to_followers
    def commit_load(self) -> Loaded | Done | Failure | None:
        """Ends the oldest load on all ranks, or returns None if one of them still reads. It waits for no reading."""
        if not all(self.tp_group.all_gather(self.has_read())):
            return None
        loaded = on_all_ranks_or_none(self.tp_group, lambda: self._reading.popleft().result())
        if isinstance(loaded, Failure):
            if self._device.type == "cuda":  # a model that was to be parked, or to come back, may have been frozen
                gc.unfreeze()
                self._freeze()
            self._return_freed_memory()
            return loaded
        self._empty_device_cache()
        if loaded.is_parked:
            self._parked[loaded.plan.model.name] = loaded
            self._wait_for_all_ranks()
            return Done()
        self.models[loaded.plan.model.name] = loaded
        return Loaded(self.tp_group.all_gather({name: part.weight_bytes for name, part in loaded.parts.items()}))

    @broadcast_to_followers
    def open(self, name: str, pool: PoolSize) -> Failure | None:
        """Gives a model's decoder a KV pool. Any pool that it had is dropped first."""
        loaded = self.models[name]
        loaded.release()
        model_runner = on_all_ranks_or_none(self.tp_group, lambda: _model_runner(name, loaded, pool, self._endpoint))
        if isinstance(model_runner, Failure):
            return model_runner
        loaded.model_runner = model_runner
        return None

    @broadcast_to_followers
    def release(self, name: str) -> None:
        """Frees a model's KV pool and CUDA graphs, and keeps its weights."""
        loaded = self.models.get(name)
        if loaded and loaded.release():
            self._return_freed_memory()
        self._wait_for_all_ranks()

    @broadcast_to_followers
    def unload(self, name: str) -> None:
        self._forget(self.models, name)
        self._wait_for_all_ranks()

    def _forget(self, models: dict[str, LoadedModel], name: str) -> None:
        is_frozen = models.pop(name).earlier_freezes < self._freezes
        if is_frozen:  # its reference cycles would otherwise never be collected
            gc.unfreeze()
            self._freeze()
        self._return_freed_memory()

    def _freeze_imports(self) -> None:
        """Has the collector skip what was imported. Going through all of transformers would stall every stream."""
        if len(sys.modules) != self._frozen_modules:
            self._freeze()

    def _freeze(self) -> None:
        gc.collect()
        gc.freeze()
        self._freezes += 1
        self._frozen_modules = len(sys.modules)

    def _plan(self, entry: str, folder: str) -> LoadPlan:
        return LoadPlan(self._settings, WorkerModel.model_validate_json(entry), Path(folder), self._device)

    def _read_weights(self, plan: LoadPlan, fingerprint: str) -> LoadedModel | Failure:
        if plan.fingerprint != fingerprint:
            return Failure(503, "Its files have changed since they were first read.")
        samples_tokens = self.tp_group.leads and DECODER in plan.parts
        loaded = LoadedModel(plan, end_tokens(plan.checkpoint) if samples_tokens else frozenset(), self._freezes)
        for name, planned in plan.parts.items():
            is_sharded = planned.ranks > 1
            if not is_sharded and not self.tp_group.leads:
                continue
            tp_group = self.tp_group if is_sharded else TensorParallelGroup()
            planned.checkpoint.reads_ahead = self._device.type == "cuda"
            part = planned.part.load(Weights(planned.checkpoint, planned.backend, tp_group))
            if name in plan.family.encoders:
                part = ShardedEncoder(tp_group, f"{plan.model.name}/{name}", part)
            loaded.parts[name] = part
            loaded.tp_groups[name] = tp_group
        return loaded

    def _wait_for_all_ranks(self) -> None:
        """Returns once every rank has got this far, so that the leader's answer speaks for all of them."""
        self.tp_group.all_gather(None)

    def _return_freed_memory(self) -> None:
        """Hands memory that Python, torch and malloc hold unused back to the system."""
        gc.collect()
        self._empty_device_cache()
        heap.trim()

    def _empty_device_cache(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _park(loaded: LoadedModel, device: torch.device) -> LoadedModel:
    loaded.host_copy = loaded.host_copy or HostCopy(loaded.parts, device)
    loaded.host_copy.park()
    loaded.is_parked = True
    return loaded


def _restore(loaded: LoadedModel) -> LoadedModel:
    assert loaded.host_copy is not None
    loaded.host_copy.restore()
    loaded.is_parked = False
    return loaded


def _model_runner(name: str, loaded: LoadedModel, pool: PoolSize, endpoint: Endpoint | None) -> ModelRunner | None:
    """Allocates a decoder's KV pool. Returns None on a rank that does not hold the decoder."""
    if DECODER not in loaded.parts:
        return None
    return ModelRunner(
        loaded.tp_groups[DECODER],
        f"{name}/{DECODER}",
        loaded.parts[DECODER],
        loaded.plan.kv_dtype(),
        pool.pages,
        pool.host_pages,
        endpoint,
        loaded.adapters,
    )
