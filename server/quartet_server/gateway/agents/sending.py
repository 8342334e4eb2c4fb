"""Sending an answer's blocks, as named events or whole. A whole answer is what its stream adds up to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from quartet_server.gateway.agents.blocks import BlockReader, Change, Grew, Opened
from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.json_pieces import send_json
from quartet_server.gateway.http.responses import named_event
from quartet_server.gateway.pipelines.answer import Answer
from quartet_server.gateway.pipelines.events import Finish, Usage
from quartet_server.wire.errors import ServingError

Json = dict[str, Any]

_FREE_BYTES = 16 << 10  # of what every open request is charged, this much is for its answer
_BLOCK_BYTES = 1 << 10
_CONTENT_COPIES = 8  # the bytes, a text of up to four times their size, a thought's seal, and the JSON of those


class BlockShaper(ABC):
    """Gives one answer a dialect's shape. All but `whole` yield events, each of which has a `type`."""

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[Json]: ...

    @abstractmethod
    def change(self, change: Change) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, finish: Finish, has_broken_call: bool, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: ServingError) -> Iterator[Json]:
        """Ends a stream that has begun."""

    @abstractmethod
    def whole(self) -> Json:
        """Returns the body of an answer that has ended."""


async def send_blocks(exchange: Exchange, shaper: BlockShaper, answer: Answer, stream: bool) -> None:
    """Runs an answer of one choice to its end. Nothing is sent before its first token, so an error keeps its status."""
    exchange.error_events = lambda error: b"".join(map(named_event, shaper.fail(error)))
    reader = BlockReader()
    has_begun = False
    prepaid_bytes = _FREE_BYTES
    async with aclosing(answer.events()) as updates:
        async for update in updates:
            if isinstance(update, Usage):
                usage = update
                continue
            changes = [change for event in update.events for change in reader.push(event)]
            prepaid_bytes -= sum(map(_kept_bytes, changes))
            if prepaid_bytes < 0:
                exchange.context.memory.charge(-prepaid_bytes, "Keeping the answer")
                prepaid_bytes = 0
            events = [] if has_begun else list(shaper.begin(len(answer.prompt_ids or ())))
            has_begun = True
            events += [event for change in changes for event in shaper.change(change)]
            if stream and events:
                await exchange.stream(b"".join(map(named_event, events)))
    events = list(shaper.end(reader.finish, reader.has_broken_call, usage))
    if stream:
        await exchange.end_stream(b"".join(map(named_event, events)))
    else:
        await send_json(exchange, shaper.whole())


def _kept_bytes(change: Change) -> int:
    """A stream keeps its blocks too, since its later events repeat them."""
    if isinstance(change, Grew):
        return _CONTENT_COPIES * len(change.text.encode())
    return _BLOCK_BYTES if isinstance(change, Opened) else 0
