"""A session's responses: when one begins, what ends it early, and which turns still wait for one."""

from collections.abc import Callable

from quartet_server.gateway.realtime.client_events import ResponseOptions
from quartet_server.gateway.realtime.config import SessionConfig
from quartet_server.gateway.realtime.draft import Cause, Draft
from quartet_server.gateway.realtime.hearing import Hearing
from quartet_server.gateway.realtime.history import Item, Items
from quartet_server.gateway.realtime.outbox import Outbox
from quartet_server.gateway.realtime.response import Response
from quartet_server.gateway.realtime.work import SessionContext
from quartet_server.wire.errors import ServingError

MOST_OUT_OF_BAND = 4


class Responder:
    def __init__(
        self,
        context: SessionContext,
        outbox: Outbox,
        hearing: Hearing,
        items: Items,
        config: Callable[[], SessionConfig],
        on_end: Callable[[], None],
    ) -> None:
        self.is_in_turn = False
        self._context = context
        self._outbox = outbox
        self._hearing = hearing
        self._items = items
        self._config = config
        self._on_end = on_end
        self._responses: list[Response] = []
        self._unanswered: list[Cause] = []
        """Turns that ended during a response, and the causes of one that was interrupted before its first word."""

    @property
    def is_busy(self) -> bool:
        return bool(self._responses)

    def start_turn(self) -> None:
        self.is_in_turn = True
        detection = self._config().audio.input.turn_detection
        response = self._in_band
        if response and detection and detection.interrupt_response:
            response.cancel("turn_detected")
            if self._answers_turns and not response.was_heard:  # the new turn may be only a cough
                self._unanswered += response.draft.causes

    def draft_for(self, turn: Item) -> Draft | None:
        """Begins the answer that the turn would get if it ended now."""
        if self._in_band or not self._answers_turns:
            return None
        return Draft(self._context, self._hearing, self._config(), [*self._items, turn], [*self._unanswered, turn])

    def end_turn(self, turn: Item, draft: Draft | None) -> None:
        self.is_in_turn = False
        if draft and (self._in_band or draft.items != list(self._items)):
            draft.work.task.cancel()
            draft = None
        if self._answers_turns:
            self._unanswered.append(turn)
            self._answer_waiting_turns(draft)

    def abandon_turn(self) -> None:
        self.is_in_turn = False
        self._unanswered = []

    def create(self, config: SessionConfig, options: ResponseOptions, given: list[Item]) -> None:
        """`given` has the items of the options' `input`."""
        current = self._in_band
        if options.conversation == "none":
            if len(self._responses) - bool(current) >= MOST_OUT_OF_BAND:
                message = f"A session may have {MOST_OUT_OF_BAND} responses out of band at once."
                raise ServingError(429, message, code="overloaded")
        elif current and current.is_announced:
            message = "The conversation already has a response in progress. Wait for `response.done`, or cancel it."
            raise ServingError(400, message, code="conversation_already_has_active_response")
        else:
            self._unanswered = []
            if current:  # the client has not been told of it, and the new one answers its turn too
                current.cancel("client_cancelled")
        items = list(self._items) if options.input is None else given
        own_bytes = sum(item.size for item in set(given) - set(self._items))
        draft = Draft(self._context, self._hearing, config, items, [None], own_bytes)
        conversation = None if options.conversation == "none" else self._items
        response = Response(self._context, self._outbox, draft, conversation, options.metadata, self._note_end)
        self._responses.append(response)
        response.announce()

    def cancel(self, response_id: str | None) -> None:
        named = (response for response in self._responses if response.id == response_id)
        response = next(named, None) if response_id else self._in_band
        if response is None:
            message = "Cancellation failed: no such response is in progress."
            raise ServingError(400, message, code="response_cancel_not_active")
        response.cancel("client_cancelled")

    def close(self) -> None:
        self.abandon_turn()
        for response in list(self._responses):
            response.cancel("client_cancelled")

    @property
    def _answers_turns(self) -> bool:
        config = self._config()
        detection = config.audio.input.turn_detection
        return config.type == "realtime" and detection is not None and detection.create_response

    @property
    def _in_band(self) -> Response | None:
        """The response that is writing to the conversation."""
        return next((response for response in self._responses if response.conversation is not None), None)

    def _answer_waiting_turns(self, draft: Draft | None = None) -> None:
        if self._unanswered and not (self._in_band or self.is_in_turn):
            draft = draft or Draft(self._context, self._hearing, self._config(), list(self._items), self._unanswered)
            self._unanswered = []
            self._responses.append(Response(self._context, self._outbox, draft, self._items, None, self._note_end))

    def _note_end(self, response: Response) -> None:
        self._responses.remove(response)
        self._on_end()
        if response.was_admitted:
            self._hearing.note_answer()
        if response.has_called and response.conversation is not None:
            self._unanswered = []  # the response that the client asks for after the call answers them
        self._answer_waiting_turns()
