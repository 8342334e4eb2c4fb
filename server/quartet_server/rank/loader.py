"""Loads and frees, on every rank of a group at once, those parts of a model that this pod runs."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from quartet_server.contract.settings import WorkerModel, WorkerSettings
from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.encoder import ShardedEncoder
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.models.cards import end_tokens
from quartet_server.models.checkpoint import LoadError
from quartet_server.models.weights import Weights
from quartet_server.rank.plan import DECODER, SCORER, VOCODER, LoadPlan
from quartet_server.runtime import heap
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Loaded, ModelProfile, PoolSize

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class Resident:
    """On a follower, it lacks the parts that run whole on the leader."""

    plan: LoadPlan
    parts: dict[str, Any]
    tp_groups: dict[str, TensorParallelGroup]
    end_tokens: frozenset[int]
    paged: ModelRunner | None = None

    def release(self) -> bool:
        """Whether anything was held. The graphs hold the pool's address, so they go with it."""
        held, self.paged = self.paged is not None, None
        for placed in self.plan.parts.values():
            if graphs := placed.backend.graphs:
                held |= graphs.nbytes > 0
                graphs.drop()
        return held


class Loader(GroupMember):
    def __init__(self, tp_group: TensorParallelGroup, settings: WorkerSettings, device: torch.device) -> None:
        super().__init__(tp_group, "loader")
        self.models: dict[str, Resident] = {}
        self._settings = settings
        self._device = device
        self._frozen: set[str] = set()
        """The models whose objects the collector passes over."""

    def inspect(self, entry: str, folder: str) -> ModelProfile | Failure:
        profile = _attempt(lambda: self._plan(entry, folder).profile())
        gc.collect()
        self._frozen |= self.models.keys()
        gc.freeze()  # a full collection of all that transformers imported would stall every stream
        heap.trim()
        return profile

    @broadcast_to_followers
    def load(self, entry: str, folder: str, fingerprint: str) -> Loaded | Failure:
        resident = self._agreed(lambda: self._read(self._plan(entry, folder), fingerprint))
        self._return_freed_memory()
        if isinstance(resident, Failure):
            return resident
        self.models[resident.plan.model.name] = resident
        return Loaded(self.tp_group.share({name: part.weight_bytes for name, part in resident.parts.items()}))

    @broadcast_to_followers
    def open(self, name: str, pool: PoolSize) -> Failure | None:
        def build() -> ModelRunner | None:
            if DECODER not in resident.parts:
                return None
            tp_group, decoder, dtype = resident.tp_groups[DECODER], resident.parts[DECODER], resident.plan.kv_dtype()
            return ModelRunner(tp_group, f"{name}/{DECODER}", decoder, dtype, pool.pages, pool.host_pages)

        resident = self.models[name]
        resident.release()
        if isinstance(paged := self._agreed(build), Failure):
            return paged
        resident.paged = paged
        return None

    @broadcast_to_followers
    def release(self, name: str) -> None:
        if (resident := self.models.get(name)) and resident.release():
            self._return_freed_memory()
        self.tp_group.share(None)  # so that the leader's answer speaks for every rank

    @broadcast_to_followers
    def unload(self, name: str) -> None:
        del self.models[name]
        if name in self._frozen:
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._frozen = set(self.models)
        self._return_freed_memory()
        self.tp_group.share(None)

    def _plan(self, entry: str, folder: str) -> LoadPlan:
        return LoadPlan(self._settings, WorkerModel.model_validate_json(entry), Path(folder), self._device)

    def _read(self, plan: LoadPlan, fingerprint: str) -> Resident:
        if plan.fingerprint != fingerprint:
            raise LoadError("Its files have changed since they were first read.")
        samples = self.tp_group.leads and DECODER in plan.parts
        resident = Resident(plan, {}, {}, end_tokens(plan.checkpoint) if samples else frozenset())
        for name, placed in plan.parts.items():
            if placed.ranks > 1 or self.tp_group.leads:
                tp_group = resident.tp_groups[name] = self.tp_group if placed.ranks > 1 else TensorParallelGroup()
                part = placed.part.load(Weights(placed.checkpoint, placed.backend, tp_group))
                shared = name not in (DECODER, SCORER, VOCODER)
                resident.parts[name] = ShardedEncoder(tp_group, f"{plan.model.name}/{name}", part) if shared else part
        return resident

    def _agreed(self, work: Callable[[], T]) -> T | Failure:
        """A failure on any rank is that of all, so that they stay in step. The work itself must not talk to them."""
        result = _attempt(work)
        problems = self.tp_group.share((result.message, result.code) if isinstance(result, Failure) else None)
        return next((Failure(503, *problem) for problem in problems if problem), result)

    def _return_freed_memory(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        heap.trim()


def _attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except LoadError as error:
        return Failure(503, str(error))
    except Exception as error:
        log.exception("A model failed to load.")
        return Failure(503, f"{type(error).__name__}: {error}", "out_of_memory" if is_out_of_memory(error) else None)
