"""What the planner can ask the controller to do. Each action names one of the pod's listed models."""

from dataclasses import dataclass
from typing import Literal

from quartet_server.wire.rank_messages import PoolSize
from quartet_server.worker.residency.snapshot import GenerationSnapshot

EvictionReason = Literal["request", "full", "out_of_memory", "operator", "spec"]
"""The cause of an eviction, as the log and the metric `model_evictions` give it."""


@dataclass(frozen=True)
class Load:
    """Begin to load an absent model's weights. If requests wait for it at the end, open its KV pool and let them in."""

    model: str


@dataclass(frozen=True)
class OpenPool:
    """Give a resident model its KV pool, and let its waiters in."""

    model: str
    pool: PoolSize | None
    """None for a model that needs no KV cache."""


@dataclass(frozen=True)
class WarmUp:
    """Give a model on a GPU its KV pool, and begin to run its first passes, for as long as the pod has no request."""

    model: str
    pool: PoolSize | None


@dataclass(frozen=True)
class SkipWarmUp:
    """Leave a model's kernels and graphs to its first requests."""

    model: str


@dataclass(frozen=True)
class DropHostCopy:
    """Free the copy of a model's weights that parking has left in the host's memory."""

    model: str


@dataclass(frozen=True)
class Restore:
    """Begin to give a resident model's weights and pool to the replicas that lack them."""

    model: str


@dataclass(frozen=True)
class DropAdapters:
    """Free those of a model's adapters that no request holds."""

    model: str


@dataclass(frozen=True)
class Release:
    """Free an idle model's KV pool, CUDA graphs, adapters and cached embeddings, and keep its weights."""

    model: str


@dataclass(frozen=True)
class Evict:
    """Unload an idle model."""

    model: str
    reason: EvictionReason


@dataclass(frozen=True)
class Drain:
    """Make a model's new requests wait, so that it becomes idle and its memory can be taken."""

    model: str


@dataclass(frozen=True)
class Pause:
    """End some generations of a draining model here. They come back as waiters, and go on in its next turn."""

    model: str
    generations: tuple[GenerationSnapshot, ...]


@dataclass(frozen=True)
class Resume:
    """Let a draining model admit requests again."""

    model: str


@dataclass(frozen=True)
class Grant:
    """Give each of a model's waiters a hold. A model that was draining stops."""

    model: str


@dataclass(frozen=True)
class Refuse:
    """Answer a model's waiters with an error, and leave the model as it is."""

    model: str
    message: str


@dataclass(frozen=True)
class Fail:
    """Refuse a model's waiters, unload it, and prepare it again after a backoff."""

    model: str
    message: str


@dataclass(frozen=True)
class SkipPreload:
    """Give up loading a model ahead of need. A request can still have it loaded."""

    model: str


@dataclass(frozen=True)
class SetTurn:
    """Record which model room is being made for, so that the next plan goes on with the same one."""

    model: str | None


Action = (
    (Load | OpenPool | Restore | Release | Evict)
    | (WarmUp | SkipWarmUp | DropHostCopy | DropAdapters)
    | (Drain | Pause | Resume | Grant | Refuse | Fail | SkipPreload | SetTurn)
)
