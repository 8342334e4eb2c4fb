"""A session whose model is an alias's target in another resource. Its events are passed on, and read for usage."""

import asyncio
import contextlib
import json
import time
from typing import Any

import aiohttp
import msgspec

from quartet_server.gateway.realtime.connection import Closing
from quartet_server.gateway.realtime.outbox import Outbox
from quartet_server.gateway.realtime.work import SessionContext
from quartet_server.wire.errors import ServingError

SETTLE_SECONDS = 5
ANSWER_SECONDS = 10
"""A turn whose response has not begun after so long is taken to have had no words."""

_BAD_GATEWAY = 1014
_TRY_AGAIN_LATER = 1013
_STATUS_OF_RESPONSE = {"cancelled": 499, "failed": 502}
_TRANSCRIPT = "conversation.item.input_audio_transcription.completed"


class _Event(msgspec.Struct):
    """The little that is read of the other gateway's events."""

    type: str
    session: dict[str, Any] = {}
    response: dict[str, Any] = {}
    usage: dict[str, Any] = {}


class ForwardedSession:
    def __init__(self, context: SessionContext, outbox: Outbox, target: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self.active_at = time.monotonic()
        self._context = context
        self._outbox = outbox
        self._target = target
        self._transcribes_only = False
        self._is_speaking = False
        self._awaits_answer = False
        self._open_responses: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self._is_speaking or bool(self._open_responses)

    @property
    def is_mid_turn(self) -> bool:
        return self.is_busy or (self._awaits_answer and time.monotonic() - self.active_at < ANSWER_SECONDS)

    async def take(self, message: str | bytes) -> None:
        with contextlib.suppress(aiohttp.ClientError, OSError):  # `pass_events_on` will say that it has gone
            await (self._target.send_str(message) if isinstance(message, str) else self._target.send_bytes(message))

    def close(self) -> None:
        """Does nothing, since `settle` has to wait."""

    async def settle(self) -> None:
        """Cancels the responses that the client has left open, and waits for their usage."""
        with contextlib.suppress(TimeoutError, ServingError):
            async with asyncio.timeout(SETTLE_SECONDS):
                for response_id in self._open_responses.copy():
                    await self.take(json.dumps({"type": "response.cancel", "response_id": response_id}))
                while self._open_responses and (message := await self._target.receive()).type is aiohttp.WSMsgType.TEXT:
                    self._follow(msgspec.json.decode(message.data, type=_Event))

    async def pass_events_on(self) -> Closing:
        while (message := await self._target.receive()).type is aiohttp.WSMsgType.TEXT:
            event = msgspec.json.decode(message.data, type=_Event)
            try:
                self._follow(event)
            except ServingError as error:  # a response that has begun there cannot be refused here
                return Closing(_TRY_AGAIN_LATER, error.message, error.code, error.status)
            if "model" in event.session:
                self._outbox.emit(event.type, session=event.session | {"model": self._context.alias})
            else:
                self._outbox.put(message.data)
            await self._outbox.room()
        if message.type is aiohttp.WSMsgType.CLOSE:
            return Closing(message.data, message.extra or "", None)
        return Closing(_BAD_GATEWAY, "The gateway of the alias's target was lost.", "target_failed", 502)

    def _follow(self, event: _Event) -> None:
        context = self._context
        self.active_at = time.monotonic()
        if event.session:
            self._transcribes_only = event.session["type"] == "transcription"
        elif event.type == "input_audio_buffer.committed" and self._transcribes_only:
            context.policy.quota.admit(time.monotonic())
        elif event.type.startswith("input_audio_buffer."):
            self._is_speaking = event.type.endswith("speech_started")
            self._awaits_answer |= event.type.endswith("speech_stopped")
        elif event.type == "response.created":
            context.policy.quota.admit(time.monotonic())
            self._open_responses.add(event.response["id"])
        elif event.type == "response.done":
            self._open_responses.discard(event.response["id"])
            self._awaits_answer = any(item["type"] == "function_call" for item in event.response["output"])
            usage = event.response["usage"]
            request = context.new_request()
            cached = usage["input_token_details"]["cached_tokens"]
            request.usage.add_tokens(usage["input_tokens"], usage["output_tokens"], cached)
            status = _STATUS_OF_RESPONSE.get(event.response["status"], 200)
            context.account_for(request, "realtime_response", context.model, status, response_id=event.response["id"])
        elif event.type == _TRANSCRIPT:
            self._awaits_answer &= not self._transcribes_only
            request = context.new_request()
            request.usage.audio_seconds = event.usage["seconds"]
            context.account_for(request, "realtime_transcription", context.model, 200)
