"""An answer that is being made, and of which the client may not have been told.

One begins in each pause that may end a turn. If the speaker goes on, it is thrown away, and nobody is charged for it.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.pipelines.chat import answer_chat
from quartet_server.gateway.pipelines.events import ChoiceEvent, ChoiceEvents, TextDelta, Usage
from quartet_server.gateway.realtime.config import SessionConfig
from quartet_server.gateway.realtime.hearing import Hearing
from quartet_server.gateway.realtime.history import Item, oldest_turns, to_messages
from quartet_server.gateway.realtime.work import SessionContext, Work
from quartet_server.gateway.text.conversation import Conversation, FieldNames
from quartet_server.wire.errors import ServingError

FULL_SHARE = 0.85
"""Once a prompt and its answer fill this much of the context, old turns are forgotten, so that the next has room."""
MOST_WAITING_BATCHES = 8

_FIELD_NAMES = FieldNames("conversation", "tools", "tool_choice", "tools", "output_modalities")


Cause = Item | None
"""What calls for an answer: a spoken turn, or with None the client's `response.create`."""


class Draft:
    """It changes no item until it is told to, since it may fail or be thrown away."""

    def __init__(
        self,
        session: SessionContext,
        hearing: Hearing,
        config: SessionConfig,
        items: list[Item],
        causes: list[Cause],
        own_bytes: int = 0,
    ) -> None:
        """If all the `causes` are turns without words, there is no answer. `own_bytes` of the items are only here."""
        self.config = config
        self.items = items
        self.causes = causes
        self._session = session
        self._hearing = hearing
        self._own_bytes = own_bytes
        self._shown = items
        self._has_begun = False
        self._met_a_bad_image = False
        self._batches: asyncio.Queue[list[ChoiceEvent]] = asyncio.Queue(MOST_WAITING_BATCHES)
        self.work: Work[Usage | None] = Work(session, "realtime_response", session.model, self._run)

    async def batches(self) -> AsyncGenerator[list[ChoiceEvent], None]:
        """Yields the answer's events, from the first. When they end, `work.task` has its usage or its error."""
        task = self.work.task
        while not (task.done() and self._batches.empty()):
            getting = asyncio.ensure_future(self._batches.get())
            try:
                await asyncio.wait([getting, task], return_when=asyncio.FIRST_COMPLETED)
            finally:
                getting.cancel()
            if getting.done():
                yield getting.result()

    def mend_items(self, may_forget: bool) -> None:
        """Spares later answers what this one has met: a prompt that is too long, or an image that cannot be read."""
        shown = set(self._shown)
        for item in self.items:
            if self._met_a_bad_image and not item.was_read:
                item.drop_images()
            elif self._has_begun and item in shown:
                item.was_read = True
            elif self._has_begun and may_forget:
                item.forget()

    async def _run(self, context: RequestContext) -> Usage | None:
        context.memory.charge(self._own_bytes, "The response's input")
        await self._hearing.settle(self.items)
        if all(cause and cause.has_no_words for cause in self.causes):
            return None
        await self._batches.put([])  # which says that there will be an answer
        while sum(len(item.files) for item in self._shown) > context.limits.media_items:
            if not self._forget_oldest():
                message = f"The conversation has more than the limit of {context.limits.media_items} files."
                raise ServingError(400, message, param=_FIELD_NAMES.messages)
        while True:
            try:
                usage = await self._answer(context)
            except ServingError as error:
                if error.code == "invalid_image":
                    self._met_a_bad_image = True
                    message = (
                        f"{error.message} The images since the last answer have been taken out of the conversation."
                    )
                    raise ServingError(error.status, message, code=error.code, param=error.param) from None
                if error.code != "context_length_exceeded" or context.usage.tokens or not self._forget_oldest():
                    raise
            else:
                model = self._session.dispatcher.catalog.last_known(self._session.model)
                if model and usage.prompt_tokens + usage.completion_tokens > FULL_SHARE * model.card.context:
                    self._forget_oldest()
                return usage

    async def _answer(self, context: RequestContext) -> Usage:
        config = self.config
        conversation = Conversation(
            self._session.model,
            to_messages(config.instructions, self._shown),
            config.generation_options(),
            _FIELD_NAMES,
            tools=config.tool_options(),
            speech=config.speech_output(),
            reasoning=config.reasoning_options(),
        )
        answer = await answer_chat(self._session.dispatcher, context, conversation)
        async with aclosing(answer.events()) as updates:
            async for update in updates:
                self._has_begun = True
                if not isinstance(update, ChoiceEvents):
                    usage = update
                    continue
                events = [event for event in update.events if not (config.speaks and isinstance(event, TextDelta))]
                if events:
                    await self._batches.put(events)
        return usage

    def _forget_oldest(self) -> bool:
        truncation = self.config.truncation
        oldest = set() if truncation.type == "disabled" else set(oldest_turns(self._shown, truncation.retention_ratio))
        self._shown = [item for item in self._shown if item not in oldest]
        return bool(oldest)
