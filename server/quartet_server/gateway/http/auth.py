"""Who may call the gateway, where it has API keys."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from quartet_server.gateway.callers import CallerPolicy, Callers
from quartet_server.gateway.http.inline_files import from_base64
from quartet_server.gateway.http.keys import ApiKeys
from quartet_server.gateway.http.responses import ErrorBody, error_response
from quartet_server.gateway.http.routes import OTHER_ROUTE, Access, HttpRoute
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing.peers import FORWARDED_HEADER
from quartet_server.runtime import logs
from quartet_server.runtime.bearer import borne_secret
from quartet_server.wire.errors import ServingError

KEY_HEADER = "x-api-key"  # where Anthropic's clients put a key
_KEY_PROTOCOL = "openai-insecure-api-key."
_CODED_KEY_PROTOCOL = "quartet-api-key."  # in base64url, for a key with a character that no subprotocol may have
_MOST_SUBPROTOCOLS = 8
_POLICY = "quartet.caller"
_POLICY_NOW = "quartet.caller.now"


class ApiKeyMiddleware:
    """Refuses a request that has no valid key, before any of its body is read, and notes whose any other is."""

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[HttpRoute],
        key_folder: str | None,
        callers: Callers,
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
        self._keys = ApiKeys(key_folder, callers)
        self._callers = callers
        self._token = token
        self._error_body_at = error_body_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if policy := self._policy(scope):
            scope[_POLICY] = policy
            if scope["type"] == "websocket":
                scope[_POLICY_NOW] = partial(self._policy, scope)
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = ServingError(401, message, code="invalid_api_key")
        response = error_response(refusal, self._error_body_at(scope["path"]))
        response.headers["www-authenticate"] = "Bearer"
        headers = Headers(scope=scope)
        response.headers[logs.REQUEST_ID_HEADER] = logs.adopt_request_id(headers)
        self._record_refusal(scope, had_key="authorization" in headers or bool(_keys_offered(scope)))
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

    def _policy(self, scope: Scope) -> CallerPolicy | None:
        name = self._identify(scope)
        if name is None:
            return None
        policy = self._callers.policy(name)
        forwarded_salt = Headers(scope=scope).get(FORWARDED_HEADER)
        return policy if forwarded_salt is None else replace(policy, forwarded_salt=forwarded_salt)

    def _identify(self, scope: Scope) -> str | None:
        """Returns the caller's name, which is empty unless the key is from the Secret, or None for a refusal."""
        access = self._access.get(_top_folder(scope["path"]), "key")
        if access == "public" or not self._keys.are_required:
            return ""
        caller_by_key = self._keys.caller_by_key()
        if access == "key or token":
            caller_by_key = caller_by_key | {self._token: ""}
        key = borne_secret(Headers(scope=scope), caller_by_key)
        for offered in _keys_offered(scope):
            key = key or borne_secret({"authorization": f"Bearer {offered}"}, caller_by_key)
        return caller_by_key[key] if key else None


def _keys_offered(scope: Scope) -> list[str]:
    """Returns the keys outside `Authorization`. A browser can give a WebSocket no header, but only subprotocols."""
    keys = Headers(scope=scope).getlist(KEY_HEADER)[:1]
    for protocol in scope.get("subprotocols", ())[:_MOST_SUBPROTOCOLS]:
        if protocol.startswith(_KEY_PROTOCOL):
            keys.append(protocol.removeprefix(_KEY_PROTOCOL))
        elif protocol.startswith(_CODED_KEY_PROTOCOL):
            with contextlib.suppress(ValueError):
                keys.append(from_base64(protocol.removeprefix(_CODED_KEY_PROTOCOL)).decode())
    return keys


def _top_folder(path: str) -> str:
    """Returns what decides a path's access: its top folder, such as `/admin/`, or the path itself if it has none."""
    folder_end = path.find("/", 1)
    return path if folder_end < 0 else path[: folder_end + 1]


def policy_of(request: HTTPConnection) -> CallerPolicy:
    """Returns what the caller of a request, which has passed `ApiKeyMiddleware`, may do."""
    policy: CallerPolicy = request.scope[_POLICY]
    return policy


def present_policy_of(websocket: HTTPConnection) -> CallerPolicy | None:
    """Returns what the caller of a WebSocket may do by now, or None if its key has been taken away."""
    policy: CallerPolicy | None = websocket.scope[_POLICY_NOW]()
    return policy
