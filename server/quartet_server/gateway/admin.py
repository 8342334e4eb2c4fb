"""`POST /admin/profile`: `torch.profiler`'s traces from every rank of a role, as one zip file."""

import io
import ipaddress
import zipfile

from starlette.requests import Request
from starlette.responses import Response

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.routing.discovery import Fleet
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Profile, Traces

MOST_SECONDS = 60


async def profile(request: Request, token: str, fleet: Fleet, client: WorkerClient) -> Response:
    if not (request.client and is_loopback(request.client.host)):
        raise ServingError(403, "This route is not served through the Service. Use kubectl port-forward.")
    if not has_bearer_token(request.headers, [token]):
        raise ServingError(401, "This route needs the deployment's token.", code="invalid_token")
    role, seconds = _arguments(request)
    pods = {pod.address: pod.report.pod for pod in fleet.pods if pod.report and role in pod.report.stages}
    if not pods:
        raise ServingError(503, f"No pod runs the {role} stage.", code="model_not_ready")

    async def trace(address: str) -> Traces:
        async with client.call(address, Profile(seconds)) as replies:
            return await replies.next(Traces)

    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        for number, (pod, traces) in enumerate(zip(pods.values(), await together(map(trace, pods)), strict=True)):
            for name, data in traces.files.items():
                files.writestr(f"{role}{number}-{pod}-{name}.json.gz", data)
    return Response(archive.getvalue(), media_type="application/zip")


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _arguments(request: Request) -> tuple[Role, float]:
    query = request.query_params
    if unknown := sorted(query.keys() - {"role", "seconds"}):
        raise ServingError(
            400, "The parameters are `role` and `seconds`.", code="unsupported_parameter", param=unknown[0]
        )
    if query.get("role") not in list(Role):
        raise ServingError(400, f"`role` must be one of {', '.join(Role)}.", code="invalid_value", param="role")
    try:
        if 0 < (seconds := float(query.get("seconds", 5))) <= MOST_SECONDS:
            return Role(query["role"]), seconds
    except ValueError:
        pass
    raise ServingError(
        400, f"`seconds` must be above 0 and at most {MOST_SECONDS}.", code="invalid_value", param="seconds"
    )
