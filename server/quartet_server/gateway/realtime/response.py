"""One response: it turns a draft's events into the protocol's, and its output into items of the conversation."""

import asyncio
import base64
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from quartet_server.gateway.accounting import CLIENT_LEFT
from quartet_server.gateway.pipelines.events import (
    AudioDelta,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    SpokenText,
    TextDelta,
    ToolCallDelta,
)
from quartet_server.gateway.realtime.config import THOUGHTS
from quartet_server.gateway.realtime.draft import Draft
from quartet_server.gateway.realtime.history import ROOT, Clause, Item, Items, Speech, Status, new_id
from quartet_server.gateway.realtime.outbox import Outbox, error_object
from quartet_server.gateway.realtime.work import SessionContext
from quartet_server.gateway.text.conversation import Text
from quartet_server.wire.errors import ServingError

DELTA_MS = 500
"""The most sound in one event."""


class Response:
    """It runs from when it is made until `on_end` is called."""

    def __init__(
        self,
        session: SessionContext,
        outbox: Outbox,
        draft: Draft,
        conversation: Items | None,
        metadata: dict[str, str] | None,
        on_end: Callable[["Response"], None],
    ) -> None:
        """Without a `conversation`, the response is out of band, and its output is not kept."""
        self.id = new_id("resp")
        self.conversation = conversation
        self._earlier = list(conversation or ())
        self._session = session
        self._outbox = outbox
        self.draft = draft
        self._config = draft.config
        self._metadata = metadata
        self._on_end = on_end
        self._began_at = time.monotonic()
        self.is_announced = False
        self.was_admitted = False
        self._is_over = False
        self._output: list[Item] = []
        self._message: Item | None = None
        """The message that is being written."""
        self._speech = Speech()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCallDelta] = []
        """They are given out after the message, once the answer is whole."""
        self._was_cut = False
        self._plays_until = 0.0
        """When a client that plays the sound as it comes will have played all that it has been sent."""
        self._task = session.spawn(self._run())

    @property
    def was_heard(self) -> bool:
        return bool(self._texts or self._speech.text)

    @property
    def has_called(self) -> bool:
        return any(item.type == "function_call" for item in self._output)

    def announce(self) -> None:
        """Tells the client of the response, and counts it against the caller's limits."""
        if self.is_announced:
            return
        self.is_announced = True
        self._outbox.emit("response.created", response=self._to_wire("in_progress"))
        quota = self._session.policy.quota
        try:
            quota.admit(time.monotonic())
            self.was_admitted = True
        except ServingError as error:
            self.draft.work.context.usage.waive()
            self._fail(error)
        if allowances := quota.allowances(time.monotonic()):
            self._outbox.emit("rate_limits.updated", rate_limits=[allowance._asdict() for allowance in allowances])

    def cancel(self, reason: str) -> None:
        """Ends the work in every pod. The conversation keeps what the client will have played so far."""
        if self._is_over:
            return
        unplayed_ms = max(0, 1000 * (self._plays_until - time.monotonic()))
        self._speech.heard_ms = min(self._speech.heard_ms, self._speech.length_ms - unplayed_ms)
        self._end("cancelled", {"reason": reason}, CLIENT_LEFT)

    async def _run(self) -> None:
        try:
            async with aclosing(self.draft.batches()) as batches:
                async for events in batches:
                    self.announce()
                    await self._outbox.room()
                    if self._is_over:
                        return
                    for event in events:
                        self._take(event)
            result = self.draft.work.task.result()
            if isinstance(result, ServingError):
                self.announce()
                self._fail(result)
            elif self._was_cut:
                self._end("incomplete", {"reason": "max_output_tokens"}, 200)
            else:
                self._close_message("completed")
                for call in self._calls:
                    self._give_call(call)
                self._end("completed", None, 200)
        except ServingError as error:
            self._fail(error)

    def _take(self, event: ChoiceEvent) -> None:
        match event:
            case TextDelta(text) if text.strip() or (text and self._message):
                self._open_message()
                self._texts.append(text)
                self._emit_for_part("response.output_text.delta", delta=text)
            case SpokenText(text) if text.strip() or self._message:
                self._open_message()
                self._speech.clauses.append(Clause(self._speech.length_ms, text))
                self._emit_for_part("response.output_audio_transcript.delta", delta=text)
            case AudioDelta(data) if self._message:
                self._send_sound(data)
            case ReasoningDelta(text):
                self._thoughts.append(text)
                if THOUGHTS in self._config.include:
                    self._outbox.emit(f"{THOUGHTS}.delta", response_id=self.id, delta=text)
            case ToolCallDelta():
                self._calls.append(event)
            case Finish(reason):
                self._was_cut = reason == "length"

    def _send_sound(self, data: bytes) -> None:
        bytes_per_ms = self._config.audio.output.format.bytes_per_ms
        self._speech.length_ms += len(data) / bytes_per_ms
        self._plays_until = max(self._plays_until, time.monotonic()) + len(data) / bytes_per_ms / 1000
        size = DELTA_MS * bytes_per_ms
        for start in range(0, len(data), size):
            delta = base64.b64encode(data[start : start + size]).decode()
            self._emit_for_part("response.output_audio.delta", delta=delta)

    def _open_message(self) -> None:
        if self._message:
            return
        self._session.services.metrics.turn_wait.labels(self._session.model).observe(time.monotonic() - self._began_at)
        message = Item("message", status="in_progress", role="assistant")
        self._add(message)
        self._message = message
        message.parts = [self._speech] if self._config.speaks else []
        self._emit_for_part("response.content_part.added", part=self._part_to_wire(""))

    def _close_message(self, status: Status) -> None:
        """The events that end a message have all that was sent, and its item has what was heard."""
        message = self._message
        if message is None:
            return
        if self._config.speaks:
            text = "".join(clause.text for clause in self._speech.clauses)
            self._emit_for_part("response.output_audio.done")
            self._emit_for_part("response.output_audio_transcript.done", transcript=text)
        else:
            text = "".join(self._texts)
            message.parts = [Text(text)]
            self._emit_for_part("response.output_text.done", text=text)
        self._emit_for_part("response.content_part.done", part=self._part_to_wire(text))
        self._message = None
        self._finish(message, status)

    def _give_call(self, call: ToolCallDelta) -> None:
        item = Item("function_call", status="in_progress", role="assistant", call_id=call.id, name=call.name)
        self._add(item)
        item.text = call.arguments
        place = {"response_id": self.id, "item_id": item.id, "output_index": len(self._output) - 1, "call_id": call.id}
        self._outbox.emit("response.function_call_arguments.delta", **place, delta=item.text)
        self._outbox.emit("response.function_call_arguments.done", **place, name=call.name, arguments=item.text)
        self._finish(item, "completed")

    def _add(self, item: Item) -> None:
        if self.conversation is not None:
            # What has been added since the response began is yet to be answered, so it stays behind the output.
            present = set(self.conversation)
            before = (each.id for each in reversed([*self._earlier, *self._output]) if each in present)
            self.conversation.insert(item, next(before, ROOT))
        item.thought = "".join(self._thoughts)
        self._thoughts = []
        self._output.append(item)
        self._emit_for_item("added", item)

    def _finish(self, item: Item, status: Status) -> None:
        item.status = status
        self._emit_for_item("done", item)

    def _fail(self, error: ServingError) -> None:
        self._end("failed", {"error": error_object(error)}, error.status)

    def _end(self, status: str, details: dict[str, Any] | None, http_status: int) -> None:
        if self._is_over:
            return
        self._is_over = True
        work = self.draft.work
        if self.is_announced:
            self._close_message("incomplete")
            self.draft.mend_items(may_forget=self.conversation is not None)
            tokens = work.context.usage.tokens_so_far()
            usage = {
                "total_tokens": tokens["prompt"] + tokens["completion"],
                "input_tokens": tokens["prompt"],
                "output_tokens": tokens["completion"],
                "input_token_details": {"text_tokens": tokens["prompt"], "cached_tokens": tokens["cached"]},
                "output_token_details": {"text_tokens": tokens["completion"]},
            }
            fields = {"status_details": details and {"type": status, **details}, "usage": usage}
            self._outbox.emit("response.done", response=self._to_wire(status) | fields)
            work.count(http_status, response_id=self.id)
        work.task.cancel()
        if self._task is not asyncio.current_task():
            self._task.cancel()
        self._on_end(self)

    def _emit_for_item(self, moment: str, item: Item) -> None:
        wire = item.to_wire()
        index = self._output.index(item)
        self._outbox.emit(f"response.output_item.{moment}", response_id=self.id, output_index=index, item=wire)
        if self.conversation is not None and item in self.conversation:
            previous_id = self.conversation.previous_id(item)
            self._outbox.emit(f"conversation.item.{moment}", previous_item_id=previous_id, item=wire)

    def _emit_for_part(self, kind: str, **fields: object) -> None:
        assert self._message is not None
        self._outbox.emit(
            kind, response_id=self.id, item_id=self._message.id, output_index=0, content_index=0, **fields
        )

    def _part_to_wire(self, text: str) -> dict[str, str]:
        return {"type": "audio", "transcript": text} if self._config.speaks else {"type": "text", "text": text}

    def _to_wire(self, status: str) -> dict[str, Any]:
        config = self._config
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.to_wire() for item in self._output],
            "output_modalities": ["audio" if config.speaks else "text"],
            "max_output_tokens": config.max_output_tokens or "inf",
            "audio": {"output": config.audio.output.model_dump(exclude_none=True, exclude={"speed"})},
            "metadata": self._metadata,
            "usage": None,
        }
