"""One entry in the pod's list of models, with every change that its state can undergo."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerModel
from quartet_server.storage.errors import Outlook
from quartet_server.storage.progress import DownloadProgress
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency.snapshot import (
    IN_MEMORY,
    GenerationSnapshot,
    MemoryUse,
    ModelSnapshot,
    OptionalMemory,
    State,
)


class IllegalTransitionError(RuntimeError):
    """A model was asked for a change that its state does not allow. This is always a bug in the caller."""


@dataclass(eq=False)
class Waiter:
    """A request that waits for a hold on a model."""

    since: float
    granted: asyncio.Future[None]
    on_load: Callable[[], object] | None
    """Called when the model's weights begin to load, or at once if they are loading already."""


@dataclass(eq=False)
class ModelEntry:
    """The live state of one model in this pod. Any code may read its fields, but only its own methods write them.

    A request takes a *hold* on the model for as long as it needs it, and a held model is neither released nor evicted.
    """

    settings: WorkerModel
    last_used: float
    """When the last hold ended, or else when the model was listed."""
    state: State = State.PREPARING

    folder: Path | None = None
    """The model's files. They are kept until it fails, so a moving branch gives every later load the same weights."""
    commit: str | None = None
    download: DownloadProgress | None = None
    """How much of the files has arrived, while they are being fetched."""
    inspecting: bool = False
    """The files are here and a rank is reading them, so the profile will soon be known."""
    profile: ModelProfile | None = None
    is_prepared: asyncio.Event = field(default_factory=asyncio.Event)
    """It is set while the profile is known."""
    least_pool: PoolSize | None = None
    """The smallest KV pool that the model runs with, which fixes its context. None if it needs no KV cache."""

    pool: PoolSize | None = None
    """The model's KV pool. There is none until a request needs it, and none again after a release."""
    weight_bytes: int = 0
    """The size of the weights, as measured at the last load."""
    all_weight_bytes: int = 0
    """The same over all GPUs of all replicas, which is what a copy in the host's memory takes."""
    has_host_copy: bool = False
    """The model has been parked, and the ranks still have the copy. It stays when the model is loaded again."""
    wants_warm_up: bool = False
    """The model was loaded ahead of need, and has yet to get its pool and run its first passes."""
    warming_up: bool = False
    has_repeated_warm_up: bool = False
    loads: int = 0
    loaded_at: float = 0.0
    load_seconds: float = 0.0
    """How long the last load took."""
    restoring: bool = False
    """The model is resident, and is being given to a replica that has restarted."""
    wants_preload: bool = False
    """The model is to be loaded ahead of need, if there is room."""
    first_load_over: bool = False
    """The first load has succeeded, failed or been skipped, so the pod's readiness no longer waits for it."""
    draining_since: float | None = None
    """Since when the model has admitted no request, because another model needs its room."""
    release_task: asyncio.Task[int] | None = None

    error: str | None = None
    error_is_passing: bool = False
    """The error may go by itself, as a hub's 429 does."""
    error_is_final: bool = False
    """The model was refused for what its files say, and they cannot change."""
    failures: int = 0
    """How often the model has failed since it last loaded. This sets the backoff."""
    crashes: int = 0
    """How many tries in a row to put the model on the ranks have ended with an error."""
    _failed: asyncio.Event = field(default_factory=asyncio.Event)

    holds: int = 0
    waiters: list[Waiter] = field(default_factory=list)
    queued: Counter[Role] = field(default_factory=Counter)
    """The requests that have not begun to run, by stage."""
    running: int = 0

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def releasing(self) -> bool:
        return self.release_task is not None and not self.release_task.done()

    @property
    def in_memory(self) -> bool:
        return self.state in IN_MEMORY

    def can_answer(self, ranks: "Ranks") -> bool:
        """Tells whether a request could run now, on at least one replica."""
        lacks_pool = self.pool is None and self.least_pool is not None
        return self.state is State.RESIDENT and not lacks_pool and any(ranks.ready(self))

    def lost_by_a_replica(self, ranks: "Ranks") -> bool:
        return self.state is State.RESIDENT and not all(ranks.ready(self))

    def snapshot(self, ranks: "Ranks") -> ModelSnapshot:
        return ModelSnapshot(
            settings=self.settings,
            state=self.state,
            commit=self.commit,
            download=self.download,
            inspecting=self.inspecting,
            profile=self.profile,
            least_pool=self.least_pool,
            pool=self.pool,
            weight_bytes=self.weight_bytes,
            all_weight_bytes=self.all_weight_bytes,
            has_host_copy=self.has_host_copy,
            wants_warm_up=self.wants_warm_up,
            warming_up=self.warming_up,
            error=self.error,
            error_is_passing=self.error_is_passing,
            wants_preload=self.wants_preload,
            first_load_over=self.first_load_over,
            loads=self.loads,
            loaded_at=self.loaded_at,
            load_seconds=self.load_seconds,
            restoring=self.restoring,
            last_used=self.last_used,
            holds=self.holds,
            running=self.running,
            queued=self.queued.total(),
            waiters=len(self.waiters),
            waited_since=self.waiters[0].since if self.waiters else 0.0,
            draining=self.draining_since is not None,
            draining_since=self.draining_since or 0.0,
            generations=() if self.draining_since is None else ranks.generations(self),
            releasing=self.releasing,
            optional=ranks.optional_memory(self) if self.in_memory else OptionalMemory(),
            can_answer=self.can_answer(ranks),
            lost_by_a_replica=self.lost_by_a_replica(ranks),
        )

    def _require(self, change: str, *states: State) -> None:
        if self.state not in states:
            raise IllegalTransitionError(f'Model "{self.name}" cannot {change} while it is {self.state.name.lower()}.')

    def _require_idle(self, change: str) -> None:
        self._require(change, State.RESIDENT)
        if self.holds or self.releasing:
            raise IllegalTransitionError(f'Model "{self.name}" cannot {change} while it is held or being released.')

    # Preparing

    def update_settings(self, settings: WorkerModel) -> None:
        """Takes settings that name the same weights, with another pin, priority or list of adapters."""
        self.settings = settings

    def note_download(self, progress: DownloadProgress | None) -> None:
        """Records a download's progress, or with None its end. The thread of the downloads calls this."""
        self.download = progress

    def note_files(self, folder: Path, commit: str | None) -> None:
        self.folder = folder
        self.commit = commit

    @contextlib.contextmanager
    def inspection(self) -> Iterator[None]:
        """Marks the time in which a rank reads the model's files."""
        self.inspecting = True
        try:
            yield
        finally:
            self.inspecting = False

    def finish_preparing(self, profile: ModelProfile, least_pool: PoolSize | None) -> None:
        """Makes the model loadable. An earlier error stays on show until a load succeeds or is skipped."""
        self._require("finish preparing", State.PREPARING)
        self.profile = profile
        self.is_prepared.set()
        self.least_pool = least_pool
        if profile.stages:
            self.state = State.ABSENT
            self.wants_preload = True
        else:  # this pod runs no part of the model
            self.end_preload()

    # Loading

    def request_preload(self) -> None:
        self._require("be preloaded", State.ABSENT)
        self.wants_preload = True

    def end_preload(self) -> None:
        """Records that no load ahead of need is due any more, because it has happened or will not."""
        self.wants_preload = False
        self.first_load_over = True
        self.error = None
        self.error_is_passing = False

    def begin_load(self) -> None:
        self._require("begin to load", State.ABSENT)
        for waiter in self.waiters:
            if waiter.on_load:
                waiter.on_load()
        self.state = State.LOADING

    def note_weights(self, measured_bytes: int, all_bytes: int = 0) -> None:
        self.weight_bytes = measured_bytes
        self.all_weight_bytes = all_bytes

    def note_host_copy(self, exists: bool) -> None:
        self.has_host_copy = exists

    def finish_load(self, now: float, seconds: float = 0.0) -> None:
        self._require("finish loading", State.LOADING)
        self.state = State.RESIDENT
        self.loaded_at = now
        self.load_seconds = seconds
        self.loads += 1
        self.has_repeated_warm_up = False
        was_over = self.first_load_over
        self.end_preload()
        self.wants_warm_up = bool(self.profile and self.profile.on_gpu and self.profile.kv and not self.waiters)
        if self.wants_warm_up:
            self.first_load_over = was_over
        else:
            self.failures = 0

    def begin_warm_up(self) -> None:
        self._require("warm up", State.RESIDENT)
        self.wants_warm_up = False
        self.warming_up = True

    def repeat_warm_up(self) -> None:
        self._require("warm up", State.RESIDENT)
        self.wants_warm_up = True
        self.warming_up = False
        self.has_repeated_warm_up = True

    def end_warm_up(self) -> None:
        """Records that no warm-up is due any more, because it has happened or will not."""
        self.wants_warm_up = False
        self.warming_up = False
        self.first_load_over = True
        self.failures = 0

    def begin_restore(self) -> None:
        self._require("be restored", State.RESIDENT)
        self.restoring = True

    def end_restore(self) -> None:
        self.restoring = False

    def set_pool(self, pool: PoolSize | None) -> None:
        """Chooses the pool that `Ranks.apply` will give the model."""
        self._require("get a pool", State.RESIDENT)
        self.pool = pool

    def shrink_pool(self) -> None:
        """Falls back to the least pool, unless requests are using the present one."""
        if self.pool and not self.holds:
            self.pool = self.least_pool

    @contextlib.contextmanager
    def applying(self) -> Iterator[None]:
        """Holds the model while the ranks are given it, so that nothing takes it away, and counts the crashes."""
        self._require("be put on the ranks", State.LOADING, State.RESIDENT)
        self.holds += 1
        try:
            yield
        except ServingError:
            self.crashes += 1
            raise
        else:
            self.crashes = 0
        finally:
            self.holds -= 1

    # Giving up memory

    def begin_drain(self, now: float) -> None:
        self._require("drain", State.RESIDENT)
        self.draining_since = now

    def end_drain(self) -> None:
        self.draining_since = None

    def begin_release(self, task: asyncio.Task[int]) -> None:
        """From now on a request has the pool built again, behind this release on the inference thread."""
        self._require_idle("be released")
        self.pool = None
        self.release_task = task

    def begin_eviction(self) -> None:
        self._require_idle("be evicted")
        self.state = State.UNLOADING
        self.pool = None
        self.draining_since = None
        self.end_warm_up()

    def finish_unload(self) -> None:
        """Ends an eviction, or the cleaning up after a load that crashed."""
        self._require("finish unloading", State.UNLOADING, State.LOADING)
        self.state = State.ABSENT

    # Failing

    def begin_failure(self, error: str, outlook: Outlook = "lasting") -> None:
        """Refuses the waiters. A model that is in memory has then to be unloaded, even if it is held."""
        self._require("fail", State.PREPARING, State.ABSENT, State.LOADING, State.RESIDENT)
        self.error = error
        self.error_is_passing = outlook == "passing"
        self.error_is_final = outlook == "final"
        self.refuse_waiters(error, "model_failed")
        if self.in_memory:
            self.state = State.UNLOADING
            self.pool = None

    def finish_failure(self) -> None:
        """Forgets what was known of the model's files, so that the next try starts from its source."""
        self._require("finish failing", State.PREPARING, State.ABSENT, State.UNLOADING)
        self.state = State.PREPARING
        self.profile = None
        self.is_prepared.clear()
        self.folder = None
        self.wants_preload = False
        self.wants_warm_up = False
        self.warming_up = False
        self.first_load_over = True
        self.failures += 1
        self._failed.set()

    async def next_failure(self) -> None:
        """Returns once the model has failed since this last returned."""
        await self._failed.wait()
        self._failed.clear()

    # Holds and waiters

    def take_hold(self) -> None:
        self._require("be held", State.RESIDENT)
        self.holds += 1

    def drop_hold(self, now: float) -> None:
        self.holds -= 1
        self.last_used = now

    def add_waiter(self, waiter: Waiter) -> None:
        self.waiters.append(waiter)
        if waiter.on_load and self.state is State.LOADING:
            waiter.on_load()

    def remove_waiter(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)

    def grant_waiters(self) -> None:
        """Takes a hold for each waiter now, so that the model cannot go before they wake."""
        self._require("be held", State.RESIDENT)
        self.holds += len(self.waiters)
        for waiter in self.waiters:
            waiter.granted.set_result(None)
        self.waiters = []

    def refuse_waiters(self, message: str, code: str) -> None:
        for waiter in self.waiters:
            waiter.granted.set_exception(ServingError(503, message, code=code))
        self.waiters = []

    # The counts of queued and running requests

    def enter_queue(self, stage: Role) -> None:
        self.queued[stage] += 1

    def leave_queue(self, stage: Role) -> None:
        self.queued[stage] -= 1

    def begin_running(self, stage: Role) -> None:
        self.queued[stage] -= 1
        self.running += 1

    def finish_running(self) -> None:
        self.running -= 1


class Ranks(Protocol):
    """What the residency code needs of the pod's rank processes. Each call covers all data-parallel replicas."""

    @property
    def up(self) -> list[bool]:
        """Tells for each replica whether its ranks have started."""

    def measure(self) -> MemoryUse:
        """Measures the device that the models are on."""

    def ready(self, model: ModelEntry) -> list[bool]:
        """Tells for each replica whether it has the model's weights, and its pool if there is one."""

    def optional_memory(self, model: ModelEntry) -> OptionalMemory:
        """What a release of the model would free, and what it would no longer reserve."""

    def generations(self, model: ModelEntry) -> tuple[GenerationSnapshot, ...]:
        """The model's generations that can be paused."""

    def pause(self, generations: Sequence[GenerationSnapshot]) -> None:
        """Ends these generations here, so that they give up their holds. The gateway sends them again."""

    async def inspect(self, model: ModelEntry) -> ModelProfile:
        """Fetches the model's files, and finds out from them what it needs."""

    async def apply(self, model: ModelEntry) -> None:
        """Gives every replica the model's weights, and its pool if there is one."""

    async def warm_up(self, model: ModelEntry) -> bool:
        """Has each replica run one pass of a model that has its pool, and returns whether any more are due."""

    async def release(self, model: ModelEntry) -> None:
        """Frees the model's KV pool with its prefixes, its adapters, its embeddings, and the allocator's cache."""

    async def drop_idle_adapters(self, model: ModelEntry) -> None:
        """Frees the model's adapters that no request holds."""

    async def unload(self, model: ModelEntry) -> None:
        """Frees all that a model in memory has."""

    async def park(self, model: ModelEntry) -> None:
        """Frees all that the model has on its GPUs, and keeps a copy of its weights in the host's memory."""

    def has_host_copy(self, model: ModelEntry) -> bool:
        """Tells whether every replica has that copy. Parking can fail, and a restart loses it."""

    async def drop_host_copy(self, model: ModelEntry) -> None:
        """Frees that copy."""
