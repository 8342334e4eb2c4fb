"""`quartet status`: a gateway's `/status` as tables."""

import urllib.request
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from quartet_operator.health import GATEWAY_STATUS_PATH, GatewayView
from quartet_server.contract.eviction import size_text
from quartet_server.contract.report import ModelReport


def read_status(url: str, key: str | None = None) -> GatewayView:
    """`url` may be as an OpenAI client has it. Raises OSError or ValueError."""
    base = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    if not base.startswith(("http://", "https://")):
        raise ValueError("it must begin with http:// or https://")
    request = urllib.request.Request(base + GATEWAY_STATUS_PATH)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(request, timeout=10) as response:
        return GatewayView.model_validate_json(response.read())


def tables(view: GatewayView) -> Iterator[Table | Text]:
    pods = Table("POD", "ROLE", "DEVICE", "USED", "BUDGET", "", "RUNNING", "WAITING", box=None)
    for pod in view.pods:
        if (report := pod.report) is None:
            pods.add_row(Text(pod.address), "silent")
            continue
        device, models = report.device, report.models.values()
        pods.add_row(
            Text(pod.address),
            report.role + (" (draining)" if report.draining else ""),
            *(device.device, size_text(device.used_bytes), size_text(device.budget_bytes), f"{device.share:.0%}"),
            *(str(sum(it.running for it in models)), str(sum(it.waiting for it in models))),
        )
    yield pods
    yield Text()
    table = Table("MODEL", "STATE", "RESIDENT ON", "WEIGHTS", "RELEASABLE", "IDLE", "LOADS", "PRIORITY", box=None)
    for name, model in view.models.items():
        parts = [(r.role, r.models[name]) for pod in view.pods if (r := pod.report) and name in r.models]
        own = [part for _, part in parts if part.parts]
        where = ", ".join(dict.fromkeys(role for role, part in parts if part.resident))
        table.add_row(Text(name), model.state, where or "-", *(_figures(own) if own else ()))
    yield table
    yield from (Text(f"{name}: {model.error}") for name, model in view.models.items() if model.error)


def _figures(parts: list[ModelReport]) -> list[str]:
    return [
        size_text(sum(part.weight_bytes for part in parts)),
        size_text(sum(part.releasable_bytes for part in parts)),
        f"{min(part.idle_seconds for part in parts):.0f} s",
        str(max(part.loads for part in parts)),
        "pinned" if parts[0].pinned else str(parts[0].priority),
    ]
