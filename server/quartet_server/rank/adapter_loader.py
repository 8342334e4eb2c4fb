"""Checks, loads and frees LoRA adapters, on every rank of a replica at once.

They are read on a thread of their own, so that no request waits for its adapter behind another model's weights.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quartet_server.contract.settings import WorkerModel
from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.kernels.adapters import Adapter, Adapters
from quartet_server.kernels.transfer import mark
from quartet_server.models.errors import LoadError
from quartet_server.models.lora import LayerShapes, check_base_weights, read_lora
from quartet_server.models.opening import open_checkpoint
from quartet_server.models.registry import family_of
from quartet_server.rank.failures import on_all_ranks_or_none, result_or_failure
from quartet_server.rank.loading_thread import LoadingThread
from quartet_server.runtime import heap
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import AdapterProfile, Loaded, Unsupported


def inspect_adapter(model: WorkerModel, model_folder: Path, folder: Path) -> AdapterProfile | Unsupported:
    checkpoint = open_checkpoint(model_folder, model.task)
    decoder = family_of(checkpoint, model.task).decoder
    if not (decoder and decoder.adaptable):
        return Unsupported(f'Model "{model.name}" takes no adapters. Only chat models do.')
    try:
        lora = read_lora(folder, decoder.adaptable)
        check_base_weights(lora, checkpoint)
    except LoadError as error:
        return Unsupported(str(error))
    return AdapterProfile(lora.fingerprint)


class AdaptableModel(NamedTuple):
    """What a rank has of a loaded decoder, for its adapters."""

    layers: LayerShapes
    backend: Adapters[Any]
    loaded: dict[str, Adapter]


class _Load(NamedTuple):
    name: str
    fingerprint: str
    model: AdaptableModel | None
    """None on a follower that holds nothing of the decoder."""
    reading: Future[Adapter | Failure | None]


class AdapterLoader(GroupMember):
    """A load goes as one of `Loader` does: it is begun, and later committed between two steps."""

    def __init__(
        self, tp_group: TensorParallelGroup, device: torch.device, find: Callable[[str], AdaptableModel | None]
    ) -> None:
        super().__init__(tp_group, "adapters")
        self._device = device
        self._find = find
        self._thread = LoadingThread(device)
        self._loads: deque[_Load] = deque()

    @broadcast_to_followers
    def begin_load(
        self, name: str, folder: str, fingerprint: str, *, on_read: Callable[[], None] = lambda: None
    ) -> None:
        model = self._find(name)

        def read() -> Adapter | None:
            if model is None:
                return None
            lora = read_lora(Path(folder), model.layers)
            if lora.fingerprint != fingerprint:
                raise LoadError("Its files have changed since they were first read.")
            adapter: Adapter = model.backend.pack(lora.terms)
            return adapter

        reading = self._thread.submit(lambda: result_or_failure(read))
        self._loads.append(_Load(name, fingerprint, model, reading))
        reading.add_done_callback(lambda _: on_read())

    def has_read(self) -> bool:
        return self._loads[0].reading.done()

    @broadcast_to_followers
    def commit_load(self) -> Loaded | Failure | None:
        """Ends the oldest load on all ranks, or returns None if one of them still reads."""
        if not all(self.tp_group.all_gather(self.has_read())):
            return None
        load = self._loads.popleft()

        def result() -> Adapter | Failure | None:
            now = self._find(load.name)
            is_same = now is not None and load.model is not None and now.loaded is load.model.loaded
            if self.tp_group.leads and not is_same:
                return Failure(503, f'Model "{load.name}" was unloaded meanwhile.')
            return load.reading.result()

        adapter = on_all_ranks_or_none(self.tp_group, result)
        if isinstance(adapter, Failure):
            return adapter
        if adapter is not None and load.model:
            load.model.loaded[load.fingerprint] = adapter
        return Loaded(self.tp_group.all_gather({"adapter": 0 if adapter is None else adapter.nbytes}))

    @broadcast_to_followers
    def unload(self, name: str, fingerprint: str) -> None:
        model = self._find(name)
        if model and fingerprint in model.loaded:
            mark(self._device)()  # a step that was launched ahead may still be reading it
            del model.loaded[fingerprint]
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
            heap.trim()
