"""`POST /admin/profile`: `torch.profiler`'s traces from every rank of a role, as one zip file."""

import io
import ipaddress
import zipfile
from contextlib import suppress
from functools import partial

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from quartet_server.contract.roles import Role
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.http.routes import HttpRoute
from quartet_server.gateway.routing.discovery import PodDirectory
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Profile, Traces

DEFAULT_PROFILE_SECONDS = 5
MAX_PROFILE_SECONDS = 60


def routes(token: str, directory: PodDirectory, client: WorkerClient) -> list[HttpRoute]:
    return [HttpRoute(["POST"], "/admin/profile", partial(_profile, token, directory, client), access="key or token")]


async def _profile(token: str, directory: PodDirectory, client: WorkerClient, request: Request) -> Response:
    """Answers only a forwarded port, and only with the deployment's token: an API key is not enough."""
    if not (request.client and is_loopback(request.client.host)):
        raise ServingError(403, "This route is not served through the Service. Use kubectl port-forward.")
    if not has_bearer_token(request.headers, [token]):
        raise ServingError(401, "This route needs the deployment's token.", code="invalid_token")
    role, seconds = _parse_query(request.query_params)
    pod_names = {pod.address: pod.report.pod for pod in directory.pods if pod.report and role in pod.report.stages}
    if not pod_names:
        raise ServingError(503, f"No pod runs the {role} stage.", code="model_not_ready")

    async def trace(address: str) -> Traces:
        async with client.call(address, Profile(seconds)) as replies:
            return await replies.next(Traces)

    all_traces = await together(map(trace, pod_names))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for number, (pod_name, traces) in enumerate(zip(pod_names.values(), all_traces, strict=True)):
            for rank_name, data in traces.files.items():
                files.writestr(f"{role}{number}-{pod_name}-{rank_name}.json.gz", data)
    return Response(archive.getvalue(), media_type="application/zip")


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _parse_query(query: QueryParams) -> tuple[Role, float]:
    unknown = sorted(query.keys() - {"role", "seconds"})
    if unknown:
        message = "The parameters are `role` and `seconds`."
        raise ServingError(400, message, code="unsupported_parameter", param=unknown[0])
    if query.get("role") not in list(Role):
        raise ServingError(400, f"`role` must be one of {', '.join(Role)}.", code="invalid_value", param="role")
    with suppress(ValueError):
        seconds = float(query.get("seconds", DEFAULT_PROFILE_SECONDS))
        if 0 < seconds <= MAX_PROFILE_SECONDS:
            return Role(query["role"]), seconds
    message = f"`seconds` must be above 0 and at most {MAX_PROFILE_SECONDS}."
    raise ServingError(400, message, code="invalid_value", param="seconds")
