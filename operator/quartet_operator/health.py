"""Works out the state of each model, adapter and alias from what the workers and the gateways report."""

import re
from collections.abc import Collection, Iterable, Mapping

from pydantic import BaseModel

from quartet_operator.plan import GATEWAY
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.status import AdapterStatus, AliasStatus, ModelStatus
from quartet_server.contract.report import ANSWERABLE, ModelReport, WorkerReport
from quartet_server.contract.roles import Role

GATEWAY_STATUS_PATH = "/status"


class PodView(BaseModel):
    """A worker pod as a gateway sees it."""

    address: str = ""
    report: WorkerReport | None
    """None if the pod does not answer the gateway."""


class ModelView(BaseModel):
    """A model as a gateway sees it, across all the pods that hold its parts."""

    state: str
    error: str | None = None
    notes: list[str] = []
    adapters: dict[str, "ModelView"] = {}


class TargetView(BaseModel):
    """One target of an alias, as a gateway sees it."""

    name: str
    weight: int
    state: str
    error: str | None = None


class GatewayView(BaseModel):
    """The part of a gateway's `/status` that the control plane reads."""

    pods: list[PodView]
    models: dict[str, ModelView]
    aliases: dict[str, list[TargetView]] = {}
    wanted: list[Role] = []
    """The stages for which the gateway has a request. These wake a role that has scaled to zero."""
    open_requests: int | None = None
    """The requests that the gateway is answering or holding. Older images do not say."""

    def sees_a_worker_fail(self, model: str) -> bool:
        """Whether a failure of the model in this view may be a worker's, which the gateway only passes on."""
        reports = [pod.report for pod in self.pods if pod.report and model in pod.report.models]
        return any(report.models[model].state == "failed" for report in reports)


def model_statuses(
    names: Iterable[str], workers: Collection[WorkerReport], gateways: Collection[GatewayView]
) -> list[ModelStatus]:
    """The status of each of the named models."""
    return [
        _model_status(name, workers, gateways).model_copy(
            update={"adapters": _adapter_statuses(name, workers, gateways) or None}
        )
        for name in names
    ]


def load_failures(models: Iterable[ModelStatus]) -> list[str]:
    """A message for each model that failed on some pod. A pending model's message is a wait, not a failure."""
    return [
        f'Model "{model.name}" failed on {model.message}'
        for model in models
        if model.message and model.state != "Pending"
    ]


def adapter_failures(models: Iterable[ModelStatus]) -> list[str]:
    """These never roll a version back, since the models still serve."""
    adapters = (adapter for model in models for adapter in model.adapters or ())
    return [f'Adapter "{adapter.name}" failed on {adapter.message}' for adapter in adapters if adapter.message]


def alias_statuses(spec: Spec, gateways: Collection[GatewayView], key_faults: Mapping[str, str]) -> list[AliasStatus]:
    """An alias is ready if any gateway has a target for it. `key_faults` says why a `keySecret` gives no key."""
    statuses = []
    for alias in spec.aliases:
        views = [target for gateway in gateways for target in gateway.aliases.get(alias.name, ())]
        faults = {fault for name, fault in key_faults.items() if any(target.key_secret == name for target in alias.to)}
        faults |= {view.error or view.name for view in views if view.state == "failed"}
        status = AliasStatus(
            name=alias.name, state="Failed" if faults else "Pending", message=min(faults, default=None)
        )
        is_ready = any(view.weight and view.state in (*ANSWERABLE, "asleep") for view in views)
        statuses.append(status.model_copy(update={"state": "Ready"}) if is_ready else status)
    return statuses


def is_passing_failure(model: ModelReport) -> bool:
    """Whether a worker's next try at a failed model may succeed, as it may after a 429 from the hub."""
    if "error_is_passing" in model.model_fields_set:
        return model.error_is_passing
    # Older images do not say. They have other words for a repository that is missing, gated or not in an offline cache.
    error = model.error or ""
    return "cannot be downloaded" in error and not re.search("not to be asked|offline|ValueError", error, re.IGNORECASE)


def _model_status(name: str, workers: Collection[WorkerReport], gateways: Collection[GatewayView]) -> ModelStatus:
    """A model is ready if any gateway can answer for it. One pod's failure is shown even if other pods make up for it.

    Where there are several messages, `min` picks the same one whatever the pods' order, so the status stays still.
    """
    views = [gateway.models[name] for gateway in gateways if name in gateway.models]
    failures = []
    notes = {f"{GATEWAY}: {note}" for view in views for note in view.notes}
    downloads = set()
    for worker in workers:
        if worker.draining or name not in worker.models:
            continue
        model = worker.models[name]
        if model.state == "failed":
            failures.append(f"{worker.role}: {model.error}")
        notes.update(f"{worker.role}: {note}" for note in model.notes)
        if model.downloaded is not None:
            percent = int(10 * model.downloaded) * 10  # in tenths, since the status is written whenever it changes
            downloads.add(f"{worker.role}: Downloading, {percent}% done.")

    if any(view.state in (*ANSWERABLE, "asleep") for view in views):
        return ModelStatus(
            name=name,
            state="Ready",
            resident=any(view.state == "ready" for view in views),
            message=min(failures, default=None),
            notes=sorted(notes | downloads) or None,
        )
    if not failures:  # there are some that only a gateway can see, such as a broken chat template
        failures = [f"{GATEWAY}: {view.error}" for view in views if view.state == "failed"]
    if failures:
        return ModelStatus(name=name, state="Failed", message=min(failures))
    waiting_for = downloads or {view.error for view in views if view.error}
    return ModelStatus(name=name, state="Pending", message=min(waiting_for, default=None))


def _adapter_statuses(
    model: str, workers: Collection[WorkerReport], gateways: Collection[GatewayView]
) -> list[AdapterStatus]:
    views = [gateway.models[model].adapters for gateway in gateways if model in gateway.models]
    reports = [
        (worker.role, worker.models[model].adapters)
        for worker in workers
        if model in worker.models and not worker.draining
    ]
    statuses = []
    for name in sorted({name for view in views for name in view}):
        is_ready = any(view[name].state in (*ANSWERABLE, "asleep") for view in views if name in view)
        failures = [
            f"{role}: {report[name].error}" for role, report in reports if name in report and report[name].error
        ]
        status = AdapterStatus(
            name=name, state="Failed" if failures else "Pending", message=min(failures, default=None)
        )
        statuses.append(status.model_copy(update={"state": "Ready"}) if is_ready else status)
    return statuses
