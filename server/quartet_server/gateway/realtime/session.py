"""One session: what each of the client's events does, and what the turns in its sound do."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, assert_never

import msgspec

from quartet_server.contract.roles import Role
from quartet_server.gateway import pools
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.gateway.realtime import client_events as events
from quartet_server.gateway.realtime import input_buffer
from quartet_server.gateway.realtime.abilities import check_config, check_hears, check_item, initial_settings
from quartet_server.gateway.realtime.config import SessionConfig, merged
from quartet_server.gateway.realtime.draft import Draft
from quartet_server.gateway.realtime.hearing import Hearing
from quartet_server.gateway.realtime.history import Item, Items, Speech, Utterance, new_id
from quartet_server.gateway.realtime.input_buffer import InputBuffer
from quartet_server.gateway.realtime.new_items import item_of
from quartet_server.gateway.realtime.outbox import Outbox, error_object
from quartet_server.gateway.realtime.responder import Responder
from quartet_server.gateway.realtime.work import SESSION_BYTES, SessionContext
from quartet_server.wire.errors import ServingError

STALLED_TURN_SECONDS = 5
"""A client that has sent nothing for so long in the middle of a turn, as when it is muted, is not waited for."""
INLINE_SOUND_BYTES = 16 << 10  # so little is decoded and judged sooner than a thread is woken


@dataclass
class _Pause:
    """The work that has begun in a pause, on the guess that the turn is over."""

    turn: Item
    config: SessionConfig
    draft: Draft | None


class Session:
    """`take` is awaited for one event at a time. All else that changes the session does so without awaiting."""

    def __init__(self, context: SessionContext, outbox: Outbox, memory: MemoryAccount, transcribes_only: bool) -> None:
        self.id = new_id("sess")
        self.active_at = time.monotonic()
        """When there was last any speech, answer or event, other than silence."""
        self._context = context
        self._limits = context.services.limiter.limits
        self._expires_at = int(time.time()) + self._limits.session_seconds
        self._outbox = outbox
        self._memory = memory
        self._settings = initial_settings(context, transcribes_only)
        self._config = SessionConfig.parse(self._settings)
        self._items = Items()
        self._settings_bytes = self._kept_bytes = 0
        self._buffer = InputBuffer(self._limits.audio_seconds)
        self._hearing = Hearing(context, outbox)
        self._turn_id = new_id("item")
        self._pause: _Pause | None = None
        self._responder = Responder(context, outbox, self._hearing, self._items, lambda: self._config, self._note_end)
        self._charge()
        self._tell_config("session.created")
        self._wake()

    @property
    def is_busy(self) -> bool:
        return self._hearing.is_busy or self._responder.is_busy

    @property
    def is_mid_turn(self) -> bool:
        """Whether the user, having begun to speak, has yet to get the whole answer."""
        is_speaking = self._responder.is_in_turn and time.monotonic() - self.active_at < STALLED_TURN_SECONDS
        return is_speaking or self.is_busy or self._items.awaits_an_answer_to_a_call

    def close(self) -> None:
        self._drop_pause()
        self._responder.close()

    async def take(self, message: str | bytes) -> None:
        """A wrong event changes nothing, and gets an `error` event."""
        event_id = None
        try:
            with self._context.services.limiter.memory.account() as memory:
                values = await events.decode(message, self._limits, memory)
                event_id = values.get("event_id")
                await self._handle(await events.parse(values, len(message), self._limits))
        except ServingError as error:
            named = event_id[:512] if isinstance(event_id, str) else None
            self._outbox.emit("error", error=error_object(error) | {"event_id": named})

    async def _handle(self, event: events.ClientEvent) -> None:
        if (
            self._responder.is_in_turn
            or not isinstance(event, events.Append)
            or not self._config.audio.input.turn_detection
        ):
            self.active_at = time.monotonic()
        match event:
            case events.Append():
                await self._append(event.audio)
            case events.Commit():
                await self._hearing.room()
                recording = self._buffer.commit()
                self._abandon_turn()
                self._commit(self._new_turn(recording))
            case events.Clear():
                self._buffer.clear()
                self._abandon_turn()
                self._outbox.emit("input_audio_buffer.cleared")
            case events.SessionUpdate():
                self._update(event.session)
            case events.CreateItem():
                await self._hearing.room()
                self._create(await self._item_of(event.item), event.previous_item_id)
            case events.RetrieveItem():
                item = self._items.find(event.item_id, code="item_retrieve_invalid_item_id")
                self._outbox.emit("conversation.item.retrieved", item=item.to_wire())
            case events.DeleteItem():
                self._items.remove(self._items.find(event.item_id, code="item_delete_invalid_item_id"))
                self._recount()
                self._outbox.emit("conversation.item.deleted", item_id=event.item_id)
            case events.TruncateItem():
                self._truncate(event)
            case events.CreateResponse():
                await self._create_response(event.settings)
            case events.CancelResponse():
                self._responder.cancel(event.response_id)
            case _:
                assert_never(event)

    # Settings and items

    def _update(self, update: dict[str, Any]) -> None:
        config = self._parsed(merged(self._settings, update), "session")
        settings = config.model_dump(exclude_unset=True)
        size = len(msgspec.json.encode(settings))
        self._charge(extra=size)
        self._settings, self._settings_bytes, self._config = settings, size, config
        if config.audio.input.turn_detection is None:
            self._buffer.stop_detecting()
            self._abandon_turn()
        self._recount()
        self._tell_config("session.updated")

    def _parsed(self, settings: dict[str, Any], field: str) -> SessionConfig:
        try:
            config = check_config(self._context, SessionConfig.parse(settings, self._limits))
            self._hearing.check(config)
            return config
        except ServingError as error:
            raise _within(field, error) from None

    def _tell_config(self, kind: str) -> None:
        self._outbox.emit(kind, session=self._config.echo() | {"id": self.id, "expires_at": self._expires_at})

    async def _item_of(self, given: events.ClientItem) -> Item:
        size = sum(len(part.audio) for part in given.content)
        item = await pools.audio.run(size, item_of, given, self._config.audio.input.format, self._limits.audio_seconds)
        check_item(self._context, item)
        return item

    def _create(self, item: Item, after: str | None) -> None:
        self._charge(extra=item.size)
        self._items.insert(item, after)
        self._recount()
        self._tell_item(item)

    def _tell_item(self, item: Item) -> None:
        for kind in ("conversation.item.added", "conversation.item.done"):
            self._outbox.emit(kind, previous_item_id=self._items.previous_id(item), item=item.to_wire())
        self._hearing.keep(item, self._config)

    def _truncate(self, event: events.TruncateItem) -> None:
        """A client's clock may run a little past the sound's end, so that is no error."""
        item = self._items.find(event.item_id, code="item_truncate_invalid_item_id")
        speech = item.parts[event.content_index] if event.content_index < len(item.parts) else None
        if not isinstance(speech, Speech):
            message = "Only the sound of an assistant's message can be truncated."
            raise ServingError(400, message, code="unsupported_content_type", param="content_index")
        before = speech.text
        speech.heard_ms = event.audio_end_ms
        if self._pause and self._pause.draft and speech.text != before:
            self._pause.draft.work.task.cancel()
            self._pause.draft = None
        self._outbox.emit("conversation.item.truncated", **event.model_dump())

    def _recount(self) -> None:
        self._kept_bytes = self._settings_bytes + sum(item.size for item in self._items)
        with contextlib.suppress(ServingError):  # it is held by now, and the next event that adds to it is refused
            self._charge()

    def _charge(self, extra: int = 0) -> None:
        change = SESSION_BYTES + self._kept_bytes + self._buffer.nbytes + extra - self._memory.held
        if change > 0:
            self._memory.charge(change, "This")
        else:
            self._memory.release(-change)

    # Turns

    async def _append(self, sound: bytes) -> None:
        config = self._config.audio.input
        if not self._buffer.nbytes:
            check_hears(self._context)
        self._charge(extra=input_buffer.decoded_bytes(len(sound), config.format))
        if len(sound) <= INLINE_SOUND_BYTES:
            changes = self._buffer.append(sound, config)
        else:
            changes = await pools.audio.run(len(sound), self._buffer.append, sound, config)
        for change in changes:
            self.active_at = time.monotonic()
            match change:
                case input_buffer.SpeechStarted(start_ms):
                    self._start_turn(start_ms)
                case input_buffer.SpeechPaused(recording):
                    self._work_ahead(self._new_turn(recording))
                case input_buffer.SpeechResumed():
                    self._drop_pause()
                case input_buffer.SpeechStopped(end_ms, recording):
                    await self._hearing.room()
                    self._end_turn(end_ms, recording)

    def _new_turn(self, recording: bytes) -> Item:
        return Item("message", self._turn_id, parts=[Utterance(recording)])

    def _start_turn(self, start_ms: int) -> None:
        self._outbox.emit("input_audio_buffer.speech_started", audio_start_ms=start_ms, item_id=self._turn_id)
        self._responder.start_turn()
        self._wake()

    def _wake(self) -> None:
        self._context.dispatcher.wake(Role.AUDIO, Role.DECODE, *[Role.PREFILL] * (self._config.type == "realtime"))

    def _work_ahead(self, turn: Item) -> None:
        if not self._context.policy.quota.has_room(time.monotonic()):
            return
        self._hearing.begin(turn.utterances[0], self._config)
        self._pause = _Pause(turn, self._config, self._responder.draft_for(turn))

    def _drop_pause(self) -> None:
        pause = self._pause
        self._pause = None
        if pause:
            self._context.services.metrics.pauses.labels(self._context.model, "dropped").inc()
            self._hearing.drop(pause.turn.utterances[0])
            if pause.draft:
                pause.draft.work.task.cancel()

    def _abandon_turn(self) -> None:
        self._responder.abandon_turn()
        self._drop_pause()

    def _end_turn(self, end_ms: int, recording: bytes) -> None:
        self._outbox.emit("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=self._turn_id)
        if self._pause and self._pause.config != self._config:
            self._drop_pause()
        pause = self._pause or _Pause(self._new_turn(recording), self._config, None)
        try:
            self._commit(pause.turn)
        except ServingError:
            self._abandon_turn()
            raise
        if self._pause:
            self._context.services.metrics.pauses.labels(self._context.model, "kept").inc()
            self._pause = None
        self._responder.end_turn(pause.turn, pause.draft)

    def _commit(self, turn: Item) -> None:
        self._turn_id = new_id("item")
        self._items.insert(turn)
        self._recount()
        self._outbox.emit(
            "input_audio_buffer.committed", previous_item_id=self._items.previous_id(turn), item_id=turn.id
        )
        self._tell_item(turn)

    # Responses

    async def _create_response(self, settings: dict[str, Any]) -> None:
        if self._config.type == "transcription":
            raise ServingError(400, "A transcription session has no responses.", code="unsupported_operation")
        try:
            options = events.ResponseOptions.parse(settings)
        except ServingError as error:
            raise _within("response", error) from None
        config = self._parsed(
            merged(self._settings, {name: value for name, value in settings.items() if value is not None}), "response"
        )
        given = [
            self._items.find(str(each.id), "response.input")
            if each.type == "item_reference"
            else await self._item_of(each)
            for each in options.input or ()
        ]
        self._responder.create(config, options, given)

    def _note_end(self) -> None:
        self.active_at = time.monotonic()
        self._recount()


def _within(field: str, error: ServingError) -> ServingError:
    """Makes an error's field one of this object of the event."""
    param = f"{field}.{error.param}" if error.param else field
    return ServingError(
        error.status, error.message.replace(f"`{error.param}`", f"`{param}`", 1), code=error.code, param=param
    )
