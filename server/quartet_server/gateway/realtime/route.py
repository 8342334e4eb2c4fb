"""`/v1/realtime`: the handshake, which finds a session's model or refuses it, and the end of all sessions."""

import asyncio
import os
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlencode

import aiohttp
from starlette.requests import Request
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket

from quartet_server.gateway import pools
from quartet_server.gateway.accounting import CLIENT_LEFT, Ending, account_for
from quartet_server.gateway.http.auth import policy_of
from quartet_server.gateway.http.exchange import HttpServices
from quartet_server.gateway.http.responses import ErrorBody, error_response
from quartet_server.gateway.http.routes import HttpRoute
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.realtime.connection import converse
from quartet_server.gateway.realtime.forwarding import ForwardedSession
from quartet_server.gateway.realtime.hearing import transcribers, transcribes
from quartet_server.gateway.realtime.outbox import Outbox
from quartet_server.gateway.realtime.work import SESSION_BYTES, SessionContext
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.routing.peers import TargetError
from quartet_server.runtime import logs, tracing
from quartet_server.wire.errors import ServingError

if TYPE_CHECKING:
    from quartet_server.gateway.realtime.session import Session

PATH = "/v1/realtime"
SUBPROTOCOL = "realtime"

_NAME = "realtime"


class RealtimeRoute:
    def __init__(
        self, dispatcher: Dispatcher, services: HttpServices, allowed_origins: Collection[str], error_body: ErrorBody
    ) -> None:
        self._dispatcher = dispatcher
        self._services = services
        self._allowed_origins = allowed_origins
        self._error_body = error_body
        self._stopping = asyncio.Event()
        self._open: set[asyncio.Task[Any] | None] = set()
        self.over_http = HttpRoute(["GET"], PATH, _ask_for_an_upgrade, name=_NAME)
        self.websocket = WebSocketRoute(PATH, self._serve)

    async def close(self) -> None:
        """Refuses new sessions, and returns when the open ones have finished their turns and been closed."""
        self._stopping.set()
        if self._open:
            await asyncio.wait(filter(None, self._open))

    async def _serve(self, websocket: WebSocket) -> None:
        logs.adopt_request_id(websocket.headers)
        limiter = self._services.limiter
        context = SessionContext(self._dispatcher, self._services, policy_of(websocket), model="")
        request = context.new_request()
        fields: dict[str, Any] = {}
        status = CLIENT_LEFT
        self._open.add(asyncio.current_task())
        with tracing.serving(_NAME, websocket.headers, fields), limiter.memory.account() as memory:
            try:
                self._admit(websocket, context)
                with limiter.opened(), limiter.admit(), self._services.metrics.sessions.track_inprogress():
                    status = await self._hold(websocket, context, memory)
            except ServingError as error:
                status = error.status
                await websocket.send_denial_response(error_response(error, self._error_body))
            finally:
                self._open.discard(asyncio.current_task())
                ending = Ending(_NAME, context.model, context.alias, status)
                fields |= ending.fields
        account_for(self._services.metrics, request, ending, **fields)

    def _admit(self, websocket: WebSocket, context: SessionContext) -> None:
        """Any site's page can open a WebSocket to any address, so it is for the server to look at where it is from."""
        origin = websocket.headers.get("origin")
        is_own = origin is None or origin.partition("://")[2].lower() == websocket.headers.get("host", "").lower()
        if not (is_own or origin in self._allowed_origins or "*" in self._allowed_origins):
            raise ServingError(403, "This page's origin is not in gateway.allowedOrigins.", code="origin_not_allowed")
        if self._stopping.is_set():
            raise ServingError(503, "The gateway is stopping. Connect again.", code="not_ready")
        context.policy.quota.admit(time.monotonic())

    async def _hold(self, websocket: WebSocket, context: SessionContext, memory: MemoryAccount) -> int:
        """Raises a `ServingError` only before the handshake has been accepted."""
        is_for_transcripts = websocket.query_params.get("intent") == "transcription"
        outbox = Outbox()
        target = await self._find_model(websocket, context, is_for_transcripts)
        if target is not None:
            async with target:
                memory.charge(SESSION_BYTES, "A session")
                forwarded = ForwardedSession(context, outbox, target)
                await _accept(websocket, context)
                status = await converse(websocket, forwarded, outbox, context, self._stopping, forwarded.pass_events_on)
                await forwarded.settle()
                return status

        known = self._dispatcher.catalog.last_known(context.model)
        if known and known.card.task != "transcribe":
            known.require_task("chat")
        transcribes_only = is_for_transcripts or transcribes(context, context.model)
        session = (await pools.audio.run(0, _session_class))(context, outbox, memory, transcribes_only)
        await _accept(websocket, context)
        return await converse(websocket, session, outbox, context, self._stopping)

    async def _find_model(
        self, websocket: WebSocket, context: SessionContext, is_for_transcripts: bool
    ) -> aiohttp.ClientWebSocketResponse[bool] | None:
        """Sets the session's model. If that is in another resource, this returns a connection to its gateway."""
        names = self._services.names
        name = websocket.query_params.get("model") or self._default_model(context, is_for_transcripts)
        if not names.is_alias(name, context.policy):
            names.check(name, context.policy)
            context.model = name
            return None
        context.alias = name
        targets = names.targets(name, conversation=os.urandom(16))
        for target in targets:
            context.model = target.name
            if not target.deployment:
                break
            query = urlencode({**websocket.query_params, "model": target.model})
            try:
                return await names.peers.connect(target, f"{PATH}?{query}", context.policy.salted(""))
            except TargetError:
                if target is targets[-1]:
                    raise
        return None

    def _default_model(self, context: SessionContext, is_for_transcripts: bool) -> str:
        """A transcription session names its model later, if at all. Any other needs none if there is only one."""
        catalog = self._dispatcher.catalog
        chat_models = [
            model.name for model in catalog.served() if model.card.task == "chat" and context.policy.may_use(model.name)
        ]
        candidates = transcribers(context)[:1] if is_for_transcripts else chat_models
        if len(candidates) != 1:
            message = "Name the session's model with `?model=`."
            raise ServingError(400, message, code="missing_required_parameter", param="model")
        return candidates[0]


def _session_class() -> "type[Session]":
    """Loads FFmpeg, numpy and the voice detector, which are memory that most gateways never need."""
    from quartet_server.gateway.realtime.session import Session
    from quartet_server.media.voice_activity import VoiceDetector

    VoiceDetector()
    return Session


async def _accept(websocket: WebSocket, context: SessionContext) -> None:
    headers = {logs.REQUEST_ID_HEADER: logs.request_id.get()} | context.policy.quota.headers(time.monotonic())
    subprotocol = SUBPROTOCOL if SUBPROTOCOL in websocket.scope["subprotocols"] else None
    await websocket.accept(subprotocol, [(name.encode(), value.encode()) for name, value in headers.items()])


async def _ask_for_an_upgrade(_: Request) -> NoReturn:
    raise ServingError(426, "This route is a WebSocket. If there is a proxy, it must pass `Upgrade` on.")
