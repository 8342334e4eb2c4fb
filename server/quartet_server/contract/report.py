"""What a worker says of itself at `GET /report`, and what the operator may ask of it at `POST /memory`, as JSON.

Readers ignore fields that they do not know, so pods of two releases can meet during a rollout.
"""

from typing import Literal, get_args

from pydantic import BaseModel

from quartet_server.contract.roles import Role

REPORT_PATH = "/report"
MEMORY_PATH = "/memory"

WIRE_VERSION = 1
"""The version of the messages between pods.

Raise it when a pod could misread, or wrongly ignore, a message from another release.
"""

Feature = Literal["stop_token_ids", "min_tokens", "cache_salt", "prompt_logprobs", "word_timestamps"]
"""What a generation may ask for that not every release of this `WIRE_VERSION` knows."""

FEATURES: tuple[Feature, ...] = get_args(Feature)

ModelState = Literal["loading", "ready", "draining", "evicted", "reloading", "failed"]
"""A model is `loading` only the first time, or after the ranks have restarted. Any other load is `reloading`."""

ANSWERABLE = ("ready", "draining", "evicted", "reloading")
"""The states in which the pod takes requests for a model, though they may have to wait for it."""


class AdapterReport(BaseModel):
    """One of a model's LoRA adapters in one pod. The fields mean what they do in `ModelReport`."""

    state: Literal["loading", "ready", "failed"]
    """An adapter is ready once its files are here and fit the model. It is read into memory when a request needs it."""
    error: str | None = None
    fingerprint: str | None = None
    origin: str = ""
    commit: str | None = None
    resident: bool = False


class ModelReport(BaseModel):
    """One model in one pod. Its sizes of memory are bytes on the pod's `device`."""

    state: ModelState
    error: str | None = None
    """Why the model cannot be loaded. The worker tries again, ever less often, for as long as that may help."""
    error_is_passing: bool = False
    """The error may pass by itself: the hub answered 429 or 5xx, did not answer in time, or could not be reached."""
    on_trial: bool = False
    """A rollout is trying the model. If it fails, the version before comes back, so its requests had better wait."""
    parts: list[Role] = []
    """The stages that this pod runs for the model. A ready model may have none here."""
    home: Role = Role.DECODE
    """The stage whose pods give the model's card."""
    fingerprint: str | None = None
    """Two pods have the same fingerprint when they read the same checkpoint with the same settings."""
    card_digest: str | None = None
    """A hash of the card that this pod gives. The template and the context can change under one fingerprint."""
    origin: str = ""
    """The hub's repository and revision."""
    commit: str | None = None
    """The commit that the revision was found to be."""
    downloaded: float | None = None
    """The share of the model's files that has arrived, while they are being fetched."""
    downloaded_bytes: int | None = None
    """The bytes of those files that have arrived. It never falls, and stays on show between two tries."""
    download_total_bytes: int | None = None
    """The size of all the files that this pod needs, or 0 while the hub has not yet told."""
    notes: list[str] = []
    """What works, but not as the spec asks."""
    pinned: bool = False
    priority: int = 0
    weight_bytes: int = 0
    load_bytes: int = 0
    """What must be free for the model to load and answer."""
    releasable_bytes: int = 0
    """What a release would free: the used part of the KV pool, CUDA graphs, adapters and cached embeddings."""
    reserved_bytes: int = 0
    """The part of the KV pool that has not been touched, and so is not yet in use."""
    pool_bytes: int = 0
    """The part of `releasable_bytes` that is a KV pool on a GPU, which takes whatever room there is."""
    releasing: bool = False
    awaits_room: bool = False
    """Its requests wait for other models to give up memory. If it is `ready`, it lacks only its KV pool."""
    busy: bool = False
    """Some request holds the model. A request that waits for it to load does not count."""
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    """The share of the KV pool that requests hold."""
    idle_seconds: float = 0.0
    """The time since the model's last use, or else since it was listed."""
    resident_seconds: float = 0.0
    loads: int = 0
    adapters: dict[str, AdapterReport] = {}
    """They are reported by the pods that would run them, and by those that give the model's card."""

    @property
    def resident(self) -> bool:
        """Tells whether this pod has weights of the model in memory."""
        return bool(self.parts) and self.state in ("ready", "draining")


class DeviceReport(BaseModel):
    """The memory of the host, whose name is "cpu", or of one GPU."""

    device: str
    budget_bytes: int
    used_bytes: int
    reserved_bytes: int = 0
    """What the resident models may come to use besides."""
    node: int = 0
    """Which pod of a group has the device. The leader reports those of all."""

    @property
    def name(self) -> str:
        return f"node{self.node}/{self.device}" if self.node else self.device

    @property
    def share(self) -> float:
        """The share of the budget that is in use."""
        return self.used_bytes / self.budget_bytes


class FollowerReport(BaseModel):
    """What a follower's leader must know of it. The values are those of its environment."""

    pod_index: int
    version: str


class WorkerReport(BaseModel):
    """One worker pod, as the gateways and the operator see it."""

    pod: str
    role: Role
    stages: list[Role]
    wire: int = WIRE_VERSION
    features: list[str] = []
    """The `Feature`s that the pod's release knows."""
    draining: bool = False
    """The pod finishes what it has, and should be given nothing new."""
    devices: list[DeviceReport]
    models: dict[str, ModelReport]
    follower: FollowerReport | None = None
    """Set by a pod that only runs ranks for its group's leader. It reports no stage and no model."""

    @property
    def load(self) -> int:
        """The requests that run or wait in the pod, over all its models."""
        return sum(model.running + model.waiting for model in self.models.values())

    @property
    def device(self) -> DeviceReport:
        """The device that the pod's models are on: its fullest GPU, or else the host's memory."""
        return max(self.devices, key=lambda device: (device.device != "cpu", device.share))

    @property
    def pressure_bytes(self) -> int:
        """What the watermarks are compared with: the memory in use on `device`, without the pools that fill a GPU."""
        return self.device.used_bytes - sum(model.pool_bytes for model in self.models.values())

    @property
    def pressure(self) -> float:
        return self.pressure_bytes / self.device.budget_bytes


class MemoryOrder(BaseModel):
    """What the operator asks a pod to do with one model."""

    action: Literal["release", "evict", "load"]
    model: str


class MemoryResult(BaseModel):
    """A pod's answer to a `MemoryOrder`, with the bytes that it concerned and a fresh report."""

    done: bool
    """False if the pod declined, as it does when the model has become busy. A load is done once it is accepted."""
    size: int = 0
    report: WorkerReport
