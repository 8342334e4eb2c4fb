"""Who may call the gateway, where it has API keys."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from quartet_server.contract.settings import API_KEY_VARIABLE
from quartet_server.gateway.http.responses import ErrorBody, error_response
from quartet_server.gateway.http.routes import OTHER_ROUTE, Access, HttpRoute
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.runtime import logs
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.wire.errors import ServingError

REREAD_SECONDS = 1
KEY_HEADER = "x-api-key"  # where Anthropic's clients put a key


class ApiKeyMiddleware:
    """Refuses a request that has no valid key, before any of its body is read.

    Keys come from the environment and from a mounted Secret. A Secret that holds no key lets nobody in.
    """

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[HttpRoute],
        key_folder: str | None,
        token: str,
        error_body_at: Callable[[str], ErrorBody],
        metrics: GatewayMetrics,
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._route_names = {route.path: route.name for route in routes}
        self._access: dict[str, Access] = {}
        for route in routes:
            if self._access.setdefault(_top_folder(route.path), route.access) != route.access:
                raise ValueError(f"{route.path} must have the same access as the other routes in its folder.")
        self._key_folder = key_folder
        self._token = token
        self._error_body_at = error_body_at
        self._environment_keys = os.environ.get(API_KEY_VARIABLE, "").split()
        self._mounted_keys: list[str] = []
        self._read_at = -float("inf")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._allows(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = ServingError(401, message, code="invalid_api_key")
        response = error_response(refusal, self._error_body_at(scope["path"]))
        response.headers["www-authenticate"] = "Bearer"
        headers = Headers(scope=scope)
        response.headers[logs.REQUEST_ID_HEADER] = logs.adopt_request_id(headers)
        self._record_refusal(scope, had_key="authorization" in headers or KEY_HEADER in headers)
        await response(scope, receive, send)

    def _record_refusal(self, scope: Scope, had_key: bool) -> None:
        """A missing key is no warning, since the page and browsers ask without one before they know that they must."""
        route_name = self._route_names.get(scope["path"], OTHER_ROUTE)
        self._metrics.requests.labels(route_name, "", 401).inc()
        address, _ = scope.get("client") or (None, None)
        extra = {"fields": {"route": route_name, "status": 401, "client": address}}
        if had_key:
            logs.requests.warning("A request was refused, because its API key is wrong.", extra=extra)
        else:
            logs.requests.info("A request was refused, because it has no API key.", extra=extra)

    def _allows(self, scope: Scope) -> bool:
        if not (self._key_folder or self._environment_keys):
            return True
        access = self._access.get(_top_folder(scope["path"]), "key")
        if access == "public":
            return True
        keys = [*self._environment_keys, *self._current_mounted_keys()]
        if access == "key or token":
            keys.append(self._token)
        headers = Headers(scope=scope)
        as_bearer = {"authorization": f"Bearer {headers[KEY_HEADER]}"} if KEY_HEADER in headers else {}
        return has_bearer_token(headers, keys) or has_bearer_token(as_bearer, keys)

    def _current_mounted_keys(self) -> list[str]:
        if self._key_folder and time.monotonic() - self._read_at > REREAD_SECONDS:
            with contextlib.suppress(OSError):  # the kubelet is swapping the files, so the last keys stand
                files = [path for path in Path(self._key_folder).iterdir() if path.is_file()]
                self._mounted_keys = [key for file in files for key in _keys_in(file)]
                self._read_at = time.monotonic()
        return self._mounted_keys


def _top_folder(path: str) -> str:
    """Returns what decides a path's access: its top folder, such as `/admin/`, or the path itself if it has none."""
    folder_end = path.find("/", 1)
    return path if folder_end < 0 else path[: folder_end + 1]


def _keys_in(file: Path) -> list[str]:
    """Returns a file's keys, one on each line. A comment must not become a key."""
    lines = (line.strip() for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
