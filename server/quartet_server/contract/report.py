"""What a worker says of itself at `GET /report`, and what the operator may ask of it at `POST /memory`, as JSON.

Readers ignore fields that they do not know, so pods of two releases can meet during a rollout.
"""

from typing import Literal

from pydantic import BaseModel

from quartet_server.contract.roles import Role

REPORT_PATH = "/report"
MEMORY_PATH = "/memory"

WIRE_VERSION = 1
"""Of the messages between pods. Raise it when a pod could misread, or wrongly ignore, one from another release."""

ModelState = Literal["loading", "ready", "draining", "evicted", "reloading", "failed"]
"""`loading` is the first time, or after the ranks have restarted. In the next four, the pod takes requests."""

ANSWERABLE = ("ready", "draining", "evicted", "reloading")


class ModelReport(BaseModel):
    """Its bytes are those on the pod's `device`."""

    state: ModelState
    error: str | None = None
    """Why it cannot be loaded. The worker tries again, ever less often."""
    on_trial: bool = False
    """If it fails, the operator will bring back the version before, so its requests had better wait."""
    parts: list[Role] = []
    """The stages that this pod runs for the model. A ready model may have none here."""
    home: Role = Role.DECODE
    """The stage whose pods give its card."""
    fingerprint: str | None = None
    """Equal on two pods when they read the same checkpoint with the same settings."""
    origin: str = ""
    commit: str | None = None
    """The hub's repository and revision, and what that was found to be."""
    downloaded: float | None = None
    """The share of its files, while they are being fetched."""
    notes: list[str] = []
    """What works, but not as the spec asks."""
    pinned: bool = False
    priority: int = 0
    weight_bytes: int = 0
    load_bytes: int = 0
    """What must be free for it to load and answer."""
    releasable_bytes: int = 0
    reserved_bytes: int = 0
    """Of its KV pool, what has not been touched and so is not yet in use."""
    releasing: bool = False
    busy: bool = False
    """A request has it. One that waits for it to load does not."""
    running: int = 0
    waiting: int = 0
    kv_use: float = 0.0
    """The share of its pool that requests hold."""
    idle_seconds: float = 0.0
    """Since its last use, or since it was listed."""
    resident_seconds: float = 0.0
    loads: int = 0

    @property
    def resident(self) -> bool:
        return bool(self.parts) and self.state in ("ready", "draining")


class DeviceReport(BaseModel):
    device: str
    budget_bytes: int
    used_bytes: int
    reserved_bytes: int = 0
    """What the resident models may come to use besides."""

    @property
    def share(self) -> float:
        return self.used_bytes / self.budget_bytes


class WorkerReport(BaseModel):
    pod: str
    role: Role
    stages: list[Role]
    wire: int = WIRE_VERSION
    draining: bool = False
    """The pod finishes what it has, and should be given nothing new."""
    devices: list[DeviceReport]
    models: dict[str, ModelReport]

    @property
    def load(self) -> int:
        return sum(model.running + model.waiting for model in self.models.values())

    @property
    def device(self) -> DeviceReport:
        """Where its models are: its fullest GPU, or else the host's memory."""
        return max(self.devices, key=lambda device: (device.device != "cpu", device.share))


class MemoryOrder(BaseModel):
    action: Literal["release", "evict", "load"]
    model: str


class MemoryResult(BaseModel):
    done: bool
    """False if the pod knew better: the model has become busy, for one. A load is done once it is accepted."""
    size: int = 0
    report: WorkerReport
