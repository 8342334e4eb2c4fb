"""`quartet status`: shows a gateway's `/status` as tables."""

import urllib.request
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from quartet_operator.health import GATEWAY_STATUS_PATH, GatewayView
from quartet_server.contract.eviction import size_text
from quartet_server.contract.report import ModelReport


def read_status(url: str, api_key: str | None = None) -> GatewayView:
    """Fetches a gateway's status. `url` may end in `/v1`, as an OpenAI client's does. Raises OSError or ValueError."""
    if "://" not in url:
        url = f"http://{url}"
    base_url = url.strip().rstrip("/").removesuffix("/v1")
    if not base_url.startswith(("http://", "https://")):
        raise ValueError("it must begin with http:// or https://")
    request = urllib.request.Request(base_url + GATEWAY_STATUS_PATH)
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    with urllib.request.urlopen(request, timeout=10) as response:
        return GatewayView.model_validate_json(response.read())


def status_tables(view: GatewayView) -> Iterator[Table | Text]:
    """What the command prints: tables of the pods, the models and any aliases, with their errors."""
    yield _pod_table(view)
    yield Text()
    yield _model_table(view)
    for name, model in view.models.items():
        if model.error:
            yield Text(f"{name}: {model.error}")
        else:
            yield from (Text(f"{adapter}: {each.error}") for adapter, each in model.adapters.items() if each.error)
    if view.aliases:
        yield Text()
        yield _alias_table(view)


def _pod_table(view: GatewayView) -> Table:
    table = Table("POD", "ROLE", "DEVICE", "USED", "BUDGET", "", "RUNNING", "WAITING", box=None)
    for pod in view.pods:
        report = pod.report
        if report is None:
            table.add_row(Text(pod.address), "silent")
            continue
        device = report.device
        table.add_row(
            Text(pod.address),
            report.role + (" (follower)" if report.follower else "") + (" (draining)" if report.draining else ""),
            device.name,
            size_text(device.used_bytes),
            size_text(device.budget_bytes),
            f"{device.share:.0%}",
            str(sum(model.running for model in report.models.values())),
            str(sum(model.waiting for model in report.models.values())),
        )
    return table


def _model_table(view: GatewayView) -> Table:
    table = Table("MODEL", "STATE", "RESIDENT ON", "WEIGHTS", "RELEASABLE", "IDLE", "LOADS", "PRIORITY", box=None)
    reports = [pod.report for pod in view.pods if pod.report]
    for name, model in view.models.items():
        with_a_part = [report for report in reports if name in report.models and report.models[name].parts]
        resident_roles = dict.fromkeys(report.role for report in with_a_part if report.models[name].resident)
        figures = _model_figures([report.models[name] for report in with_a_part])
        table.add_row(Text(name), model.state, ", ".join(resident_roles) or "-", *figures)
    return table


def _alias_table(view: GatewayView) -> Table:
    table = Table("ALIAS", "TARGET", "SHARE", "STATE", "", box=None)
    for alias, targets in view.aliases.items():
        total = sum(target.weight for target in targets)
        for target in targets:
            share = f"{target.weight / total:.0%}"
            table.add_row(Text(alias), Text(target.name), share, target.state, Text(target.error or ""))
    return table


def _model_figures(parts: list[ModelReport]) -> list[str]:
    """The cells from WEIGHTS on, for a model that has these parts on the pods."""
    if not parts:
        return []
    return [
        size_text(sum(part.weight_bytes for part in parts)),
        size_text(sum(part.releasable_bytes for part in parts)),
        f"{min(part.idle_seconds for part in parts):.0f} s",
        str(max(part.loads for part in parts)),
        "pinned" if parts[0].pinned else str(parts[0].priority),
    ]
