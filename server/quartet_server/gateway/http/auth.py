"""Who may call the gateway, where it has API keys."""

import contextlib
import os
import time
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from quartet_server.contract.settings import API_KEY_VARIABLE
from quartet_server.gateway.http.exchange import error_response
from quartet_server.runtime.bearer import has_bearer_token
from quartet_server.wire.errors import ServingError

READ_SECONDS = 1
_OPEN = ("/", "/healthz", "/readyz", "/metrics", "/openapi.json")


class Guard:
    """It answers before any of a body is read. With a Secret that holds no key, it lets nobody in."""

    def __init__(self, app: ASGIApp, folder: str | None, token: str) -> None:
        self._app, self._folder, self._token = app, folder, token
        self._fixed = os.environ.get(API_KEY_VARIABLE, "").split()
        self._keys: list[str] = []
        self._read_at = -float("inf")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if not (self._folder or self._fixed) or path in _OPEN or path.startswith("/page/"):
            return await self._app(scope, receive, send)
        own = [self._token] if path == "/status" or path.startswith("/admin/") else []
        if has_bearer_token(Headers(scope=scope), [*self._fixed, *self._mounted(), *own]):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        response = error_response(ServingError(401, message, code="invalid_api_key"))
        response.headers["www-authenticate"] = "Bearer"
        return await response(scope, receive, send)

    def _mounted(self) -> list[str]:
        if self._folder and time.monotonic() - self._read_at > READ_SECONDS:
            with contextlib.suppress(OSError):  # the kubelet is swapping the files, so the last keys stand
                files = [it for it in Path(self._folder).iterdir() if it.is_file()]
                self._keys, self._read_at = [key for it in files for key in _keys_in(it)], time.monotonic()
        return self._keys


def _keys_in(file: Path) -> list[str]:
    """One on each line. A comment must not become a key."""
    lines = (line.strip() for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
