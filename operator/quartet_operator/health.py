"""From the reports of all pods to the state of each model."""

from collections.abc import Collection, Iterable

from quartet_operator.spec.status import ModelStatus
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role


def model_statuses(
    names: Iterable[str], roles: Collection[Role], reports: Collection[WorkerReport]
) -> list[ModelStatus]:
    return [_model_status(name, roles, [report for report in reports if not report.draining]) for name in names]


def _model_status(name: str, roles: Collection[Role], reports: list[WorkerReport]) -> ModelStatus:
    """A model is ready when some pod of every role has it. A failure is told even if other pods make up for it."""
    known = [(report.role, report.models[name]) for report in reports if report.role in roles and name in report.models]
    waiting_for = set(roles) - {role for role, model in known if model.state == "ready"}
    # A worker that is trying again keeps the error, so the state does not flicker with each attempt.
    failures = {role: model.error for role, model in known if model.state != "ready" and model.error}
    role = next((role for role in roles if role in failures), None)
    message = None if role is None else f"{role}: {failures[role]}"
    if not waiting_for:
        return ModelStatus(name=name, state="Ready", message=message)
    return ModelStatus(name=name, state="Failed" if waiting_for & failures.keys() else "Loading", message=message)
