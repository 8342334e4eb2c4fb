"""The pod at one instant, as an immutable value. Every decision about memory is made from one of these."""

from enum import Enum, auto

from msgspec import Struct

from quartet_server.contract.eviction import CEILING
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import MemoryPolicy, WorkerModel
from quartet_server.storage.progress import DownloadProgress
from quartet_server.wire.rank_messages import ModelProfile, PoolSize


class State(Enum):
    """Where a model's weights are.

    A model goes preparing -> absent -> loading -> resident -> unloading -> absent. A failure leads back to preparing.
    """

    PREPARING = auto()
    """The model's files are being fetched and inspected. A model with no stage on this pod stays here."""
    ABSENT = auto()
    LOADING = auto()
    RESIDENT = auto()
    UNLOADING = auto()


IN_MEMORY = (State.LOADING, State.RESIDENT, State.UNLOADING)


class MemoryUse(Struct, frozen=True):
    """One measurement of the device that the models are on, in bytes."""

    budget: int
    used: int
    margin: int = 0
    """What the pod may come to use that no profile predicts."""
    body_bytes: int = 0
    """What files and scoring inputs in flight may take, beyond the share of the budget that is above the ceiling."""
    host_budget: int | None = None
    """The host's budget, if this device is a GPU."""
    host_used: int = 0
    has_whole_gpu: bool = False
    """The device is a GPU, and no other pod is known to count on the same memory."""

    @property
    def host_over_ceiling(self) -> bool:
        return self.host_budget is not None and self.host_used > CEILING * self.host_budget

    @property
    def over_ceiling(self) -> bool:
        return self.used > CEILING * self.budget


class OptionalMemory(Struct, frozen=True):
    """What a model has besides its weights, in bytes. A release gives up both amounts."""

    releasable: int = 0
    """The memory in use by its KV pool, its CUDA graphs, its adapters and its cached embeddings."""
    reserved: int = 0
    """The part of its KV pool that was never touched. No measurement shows it, but requests may fill it any time."""
    on_host: int = 0
    """What a model on a GPU has in the host's memory: offloaded prefixes and cached embeddings."""
    idle_adapters: int = 0
    """The part of `releasable` that is adapters which no request holds. They can go while the model is busy."""


class GenerationSnapshot(Struct, frozen=True):
    """A generation that can be paused, with its times since it was last sent to this pod."""

    replica: int
    job: int
    admitted_at: float | None = None
    first_tokens_at: float | None = None


class ModelSnapshot(Struct, frozen=True, kw_only=True):
    """One model. A field with no description here is a copy of the `ModelEntry` field of that name."""

    settings: WorkerModel
    state: State
    commit: str | None = None
    download: DownloadProgress | None = None
    inspecting: bool = False
    profile: ModelProfile | None = None
    least_pool: PoolSize | None = None
    pool: PoolSize | None = None
    weight_bytes: int = 0
    all_weight_bytes: int = 0
    has_host_copy: bool = False
    wants_warm_up: bool = False
    warming_up: bool = False
    error: str | None = None
    error_is_passing: bool = False
    wants_preload: bool = False
    first_load_over: bool = False
    loads: int = 0
    loaded_at: float = 0.0
    load_seconds: float = 0.0
    restoring: bool = False
    last_used: float = 0.0
    holds: int = 0
    running: int = 0
    queued: int = 0
    """The requests that have not begun to run, over all stages."""
    waiters: int = 0
    """The requests that wait for a hold."""
    waited_since: float = 0.0
    """When the oldest waiter came."""
    draining: bool = False
    draining_since: float = 0.0
    generations: tuple[GenerationSnapshot, ...] = ()
    """The generations that hold the model. They are listed only while it drains."""
    releasing: bool = False
    optional: OptionalMemory = OptionalMemory()
    can_answer: bool = False
    """The model is resident, and at least one replica has its weights and, if it needs one, its KV pool."""
    lost_by_a_replica: bool = False
    """The model is resident, but some replica lacks its weights or its pool, as it does after a restart."""

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def in_memory(self) -> bool:
        return self.state in IN_MEMORY

    @property
    def being_read(self) -> bool:
        """Tells whether a rank is reading the model's weights."""
        return self.state is State.LOADING or self.restoring


class PodSnapshot(Struct, frozen=True, kw_only=True):
    """A worker pod's models, and its memory as measured at `now`."""

    role: Role
    policy: MemoryPolicy
    now: float
    memory: MemoryUse
    base_bytes: int
    """What the pod used when it was last measured with no model in memory."""
    models: tuple[ModelSnapshot, ...]
    """The models that the settings list, in that order. Their names differ."""
    retired: tuple[ModelSnapshot, ...] = ()
    """The models that were changed or removed, and whose requests have yet to end."""
    any_replica_up: bool = True
    all_replicas_up: bool = True
    turn: str | None = None
    """The model that room is being made for."""
    other_bytes_before_load: int = 0
    """What `other_bytes` was when the latest load began."""

    @property
    def loading(self) -> bool:
        """Tells whether a load or a warm-up is under way. There is at most one."""
        return any(model.being_read or model.warming_up for model in self.in_memory())

    @property
    def other_bytes(self) -> int:
        """The memory in use that belongs to no loaded model. It grows while a load reads its weights."""
        loaded = [model for model in self.in_memory() if model.state is not State.LOADING]
        return self.memory.used - sum(model.weight_bytes + model.optional.releasable for model in loaded)

    @property
    def has_requests(self) -> bool:
        models = (*self.models, *self.retired)
        return any(model.waiters or model.holds > (model.being_read or model.warming_up) for model in models)

    def model(self, name: str) -> ModelSnapshot:
        """The listed model of this name."""
        return next(model for model in self.models if model.name == name)

    def in_memory(self) -> list[ModelSnapshot]:
        """The models that take memory now, retired ones included."""
        return [model for model in (*self.models, *self.retired) if model.in_memory]
