"""One generation, over as many calls as it takes.

A generation is a value, so whatever ends a call early has one remedy: send it again, with what it has generated. That
covers a pod that is full, one that drains, and one that dies.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from msgspec.structs import replace

from quartet_server.gateway.routing.dispatch import AttemptError, Dispatcher
from quartet_server.gateway.text.prompts import ServedModel
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Generation, Tokens

T = TypeVar("T")

ATTEMPTS = 5  # in a row without a token; few, because the request itself may be what kills the pods
RESUME_SECONDS = 600
_PASSING = ("overloaded", "model_not_ready")

Draft = Callable[[ServedModel | None, AsyncExitStack], Awaitable[tuple[ServedModel, Generation]]]
"""Makes the generation, for the version of the model that has begun it, if any. Its media's leases go on the stack."""


class _Attempts:
    def __init__(self, dispatcher: Dispatcher, model: str) -> None:
        self._retries = dispatcher.metrics.retries
        self._model = model
        self.failed = 0

    def fail(self, error: AttemptError) -> None:
        self.failed += 1
        if self.failed == ATTEMPTS:  # as a plain error, or a chat would try its transcriptions all over again
            raise ServingError(503, error.message, code=error.code) from error
        self._retries.labels(self._model).inc()


async def persist(dispatcher: Dispatcher, model: str, attempt: Callable[[], Awaitable[T]]) -> T:
    attempts = _Attempts(dispatcher, model)
    while True:
        try:
            return await attempt()
        except AttemptError as error:
            attempts.fail(error)


async def relay(dispatcher: Dispatcher, name: str, draft: Draft) -> AsyncGenerator[Tokens, None]:
    """Ends after the tokens that have a `finish`. Closing it ends the work in every pod."""
    attempts, moves = _Attempts(dispatcher, name), dispatcher.metrics.moves
    generated: list[int] = []
    latents: list[bytes] = []
    begun, full, progress, paused, split = None, None, time.monotonic(), False, True
    sent = False
    while True:
        try:
            async with AsyncExitStack() as calling:
                async with AsyncExitStack() as leases:
                    model, generation = await draft(begun, leases)
                    generation = replace(generation, generated=list(generated), latents=list(latents), paused=paused)
                    sent = True
                    call = await calling.enter_async_context(dispatcher.generate(model, generation, full, split))
                while isinstance(tokens := await call.next(), Tokens):
                    generated += tokens.ids
                    latents += tokens.latents
                    begun, attempts.failed, progress, paused = model, 0, time.monotonic(), False
                    yield tokens
                    if tokens.finish:
                        return
                    if dispatcher.can_leave(call.pod, model):
                        break
            full, paused = call.pod, not isinstance(tokens, Tokens)
            moves.labels(name, "full" if paused else "draining").inc()
        except AttemptError as error:
            attempts.fail(error)
            if begun and attempts.failed == 1:
                moves.labels(name, "lost").inc()
        except ServingError as error:
            if sent and split and error.code == "context_length_exceeded":
                split = False  # prefill's pool may be smaller than decode's
            elif (begun or paused) and error.code in _PASSING and time.monotonic() - progress < RESUME_SECONDS:
                await asyncio.sleep(1)  # an answer that has begun waits longer than a new request would
            else:
                raise
