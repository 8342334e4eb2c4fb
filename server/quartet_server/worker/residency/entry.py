"""One entry of the pod's list of models, and what the pod asks of its ranks about it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerModel
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency.kv_sizing import Room


class State(Enum):
    """preparing -> absent -> loading -> resident -> unloading -> absent. A failure leads back to preparing."""

    PREPARING = auto()
    """Its files are being fetched and read."""
    ABSENT = auto()
    LOADING = auto()
    RESIDENT = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Waiter:
    since: float
    granted: asyncio.Future[None]
    on_load: Callable[[], object] | None


@dataclass(eq=False)
class ModelEntry:
    settings: WorkerModel
    last_used: float
    state: State = State.PREPARING
    folder: Path | None = None
    """Kept until it fails, so that a moving branch gives every later load the same weights."""
    commit: str | None = None
    downloaded: float | None = None
    reading: bool = False
    """Its files are here, so its facts will soon be."""
    profile: ModelProfile | None = None
    least_pool: PoolSize | None = None
    pool: PoolSize | None = None
    """None until a request needs it, and again after a release."""
    weight_bytes: int = 0
    """As loaded last."""
    error: str | None = None
    failures: int = 0
    crashes: int = 0
    """The tries in a row that ended with the ranks, or with the memory."""
    broken: asyncio.Event = field(default_factory=asyncio.Event)
    ahead: bool = False
    """It is to be loaded ahead of need, if there is room."""
    tried: bool = False
    """Its first load has ended, or was passed over."""
    yielding: float | None = None
    """Since when it has admitted nobody, because another model needs its room."""
    holds: int = 0
    waiters: list[Waiter] = field(default_factory=list)
    release: asyncio.Task[int] | None = None
    loaded_at: float = 0.0
    loads: int = 0
    waiting: Counter[Role] = field(default_factory=Counter)
    running: int = 0

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def releasing(self) -> bool:
        return self.release is not None and not self.release.done()

    @property
    def in_memory(self) -> bool:
        return self.state in (State.LOADING, State.RESIDENT, State.UNLOADING)


class Ranks(Protocol):
    """All groups of a pod, as one."""

    @property
    def up(self) -> list[bool]:
        """For each group."""

    def room(self) -> Room:
        """As measured now, on the models' device."""

    def ready(self, model: ModelEntry) -> list[bool]:
        """For each group, whether it has the model and its pool."""

    def optional_bytes(self, model: ModelEntry) -> tuple[int, int]:
        """What a release would free, and what it would no longer reserve."""

    async def inspect(self, model: ModelEntry) -> ModelProfile: ...

    async def apply(self, model: ModelEntry) -> None:
        """Gives every group the model's weights, and its pool if it has one."""

    async def release(self, model: ModelEntry) -> None: ...

    async def unload(self, model: ModelEntry) -> None: ...
