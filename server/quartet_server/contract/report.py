"""What a worker says of itself at `GET /report`, as JSON.

Readers ignore fields that they do not know, so pods of two releases can meet during a rollout.
"""

from typing import Literal

from pydantic import BaseModel

from quartet_server.contract.roles import Role

REPORT_PATH = "/report"

ModelState = Literal["loading", "ready", "failed"]


class ModelReport(BaseModel):
    state: ModelState
    error: str | None = None
    """Why the last load failed. The worker tries again, ever less often."""
    parts: list[Role] = []
    """The stages that this pod runs for the model. A ready model may have none here."""
    fingerprint: str | None = None
    """Equal on two pods when they read the same checkpoint with the same settings."""
    notes: list[str] = []
    """What works, but not as the spec asks."""
    weight_bytes: int = 0
    running: int = 0
    waiting: int = 0


class DeviceReport(BaseModel):
    device: str
    budget_bytes: int
    used_bytes: int


class WorkerReport(BaseModel):
    pod: str
    role: Role
    stages: list[Role]
    draining: bool = False
    """The pod finishes what it has, and should be given nothing new."""
    devices: list[DeviceReport]
    models: dict[str, ModelReport]

    @property
    def load(self) -> int:
        return sum(model.running + model.waiting for model in self.models.values())
