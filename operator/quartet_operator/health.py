"""From what the pods say to the state of each model."""

from collections.abc import Collection, Iterable

from pydantic import BaseModel

from quartet_operator.plan import GATEWAY
from quartet_operator.spec.status import ModelStatus
from quartet_server.contract.report import ANSWERABLE, WorkerReport
from quartet_server.contract.roles import Role

GATEWAY_STATUS_PATH = "/status"


class SeenPod(BaseModel):
    address: str = ""
    report: WorkerReport | None


class SeenModel(BaseModel):
    state: str
    error: str | None = None


class GatewayView(BaseModel):
    """The part of a gateway's `/status` that is read here."""

    pods: list[SeenPod]
    models: dict[str, SeenModel]
    wanted: list[Role] = []


def model_statuses(
    names: Iterable[str], workers: Collection[WorkerReport], gateways: Collection[GatewayView]
) -> list[ModelStatus]:
    return [_model_status(name, workers, gateways) for name in names]


def _model_status(name: str, workers: Collection[WorkerReport], gateways: Collection[GatewayView]) -> ModelStatus:
    """A gateway knows whether it can answer. A failure is told even where other pods make up for it."""
    seen = [gateway.models[name] for gateway in gateways if name in gateway.models]
    held = [(worker.role, model) for worker in workers if not worker.draining and (model := worker.models.get(name))]
    failures = [f"{role}: {model.error}" for role, model in held if model.state == "failed"]
    # In tenths, since the status is written whenever it changes.
    fetching = {
        f"{role}: Downloading, {int(10 * it.downloaded) * 10}% done." for role, it in held if it.downloaded is not None
    }
    if any(model.state in (*ANSWERABLE, "asleep") for model in seen):
        notes = sorted({f"{role}: {note}" for role, model in held for note in model.notes} | fetching)
        resident = any(model.state == "ready" for model in seen)
        return ModelStatus(
            name=name, state="Ready", resident=resident, message=min(failures, default=None), notes=notes or None
        )
    # What only a gateway can see, such as a broken chat template.
    failures = failures or [f"{GATEWAY}: {model.error}" for model in seen if model.state == "failed"]
    if failures:
        return ModelStatus(name=name, state="Failed", message=min(failures))
    waits = fetching or {it.error for it in seen if it.error}
    return ModelStatus(name=name, state="Pending", message=min(waits, default=None))


def load_failures(models: Iterable[ModelStatus]) -> list[str]:
    return [f'Model "{it.name}" failed on {it.message}' for it in models if it.message and it.state != "Pending"]
