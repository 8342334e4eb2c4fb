"""Loads and frees, on every rank of a replica at once, those parts of a model that this pod runs."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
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
from quartet_server.models.failures import explain
from quartet_server.models.family import DECODER
from quartet_server.models.weights import Weights
from quartet_server.rank.plan import LoadPlan, inspect_model
from quartet_server.runtime import heap
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Inspected, Loaded, PoolSize

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    """What one rank holds of a model. A follower lacks the parts that run whole on the leader."""

    plan: LoadPlan
    end_tokens: frozenset[int]
    parts: dict[str, Any] = field(default_factory=dict)
    """The loaded encoders, decoder, scorer or vocoder, by the part's name."""
    tp_groups: dict[str, TensorParallelGroup] = field(default_factory=dict)
    """The group that runs each part: the replica's, or a group of one."""
    model_runner: ModelRunner | None = None
    """The decoder with its KV pool, from `open` until `release`."""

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
    """Takes a model through its life in a rank: `inspect`, `load`, `open`, `release` and `unload`.

    An `entry` is a `WorkerModel` as JSON, and `folder` is where its files are.
    """

    def __init__(self, tp_group: TensorParallelGroup, settings: WorkerSettings, device: torch.device) -> None:
        super().__init__(tp_group, "loader")
        self.models: dict[str, LoadedModel] = {}
        self._settings = settings
        self._device = device
        self._gc_frozen_models: set[str] = set()
        """The models that were loaded at the last `gc.freeze`, and whose objects the collector therefore skips."""

    def inspect(self, entry: str, folder: str) -> Inspected | Failure:
        """Tells what a model would need, without reading its weights. Only the leader does this."""
        model = WorkerModel.model_validate_json(entry)
        profile = _result_or_failure(lambda: inspect_model(self._settings, model, Path(folder), self._device))
        gc.collect()
        self._gc_frozen_models |= self.models.keys()
        gc.freeze()  # a full collection of all that transformers imported would stall every stream
        heap.trim()
        return profile

    @broadcast_to_followers
    def load(self, entry: str, folder: str, fingerprint: str) -> Loaded | Failure:
        """Reads a model's weights, if its files still have the fingerprint that `inspect` gave."""
        loaded = self._on_all_ranks_or_none(lambda: self._read_weights(self._plan(entry, folder), fingerprint))
        self._return_freed_memory()
        if isinstance(loaded, Failure):
            return loaded
        self.models[loaded.plan.model.name] = loaded
        return Loaded(self.tp_group.all_gather({name: part.weight_bytes for name, part in loaded.parts.items()}))

    @broadcast_to_followers
    def open(self, name: str, pool: PoolSize) -> Failure | None:
        """Gives a model's decoder a KV pool. Any pool that it had is dropped first."""
        loaded = self.models[name]
        loaded.release()
        model_runner = self._on_all_ranks_or_none(lambda: _model_runner(name, loaded, pool))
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
        del self.models[name]
        if name in self._gc_frozen_models:  # its reference cycles would otherwise never be collected
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._gc_frozen_models = set(self.models)
        self._return_freed_memory()
        self._wait_for_all_ranks()

    def _plan(self, entry: str, folder: str) -> LoadPlan:
        return LoadPlan(self._settings, WorkerModel.model_validate_json(entry), Path(folder), self._device)

    def _read_weights(self, plan: LoadPlan, fingerprint: str) -> LoadedModel:
        if plan.fingerprint != fingerprint:
            raise LoadError("Its files have changed since they were first read.")
        samples_tokens = self.tp_group.leads and DECODER in plan.parts
        loaded = LoadedModel(plan, end_tokens(plan.checkpoint) if samples_tokens else frozenset())
        for name, planned in plan.parts.items():
            is_sharded = planned.ranks > 1
            if not is_sharded and not self.tp_group.leads:
                continue
            tp_group = self.tp_group if is_sharded else TensorParallelGroup()
            part = planned.part.load(Weights(planned.checkpoint, planned.backend, tp_group))
            if name in plan.family.encoders:
                part = ShardedEncoder(tp_group, f"{plan.model.name}/{name}", part)
            loaded.parts[name] = part
            loaded.tp_groups[name] = tp_group
        return loaded

    def _on_all_ranks_or_none(self, work: Callable[[], T]) -> T | Failure:
        """Runs `work`, and returns a failure on every rank if it failed on any, so that the ranks stay in step.

        The work itself must not talk to the other ranks.
        """
        result = _result_or_failure(work)
        problem = (result.message, result.code) if isinstance(result, Failure) else None
        for rank_problem in self.tp_group.all_gather(problem):
            if rank_problem:
                return Failure(503, *rank_problem)
        return result

    def _wait_for_all_ranks(self) -> None:
        """Returns once every rank has got this far, so that the leader's answer speaks for all of them."""
        self.tp_group.all_gather(None)

    def _return_freed_memory(self) -> None:
        """Hands memory that Python, torch and malloc hold unused back to the system."""
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        heap.trim()


def _model_runner(name: str, loaded: LoadedModel, pool: PoolSize) -> ModelRunner | None:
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
    )


def _result_or_failure(work: Callable[[], T]) -> T | Failure:
    """Runs `work`. A `LoadError` already says what is wrong, and any other error is logged with its traceback."""
    try:
        return work()
    except LoadError as error:
        return Failure(503, str(error))
    except Exception as error:
        log.exception("A model failed to load.")
        return Failure(503, explain(error), "out_of_memory" if is_out_of_memory(error) else None)
