"""A generation's media, from one attempt to the next.

A generation does not hold its files. It refers to their embeddings, which an encoder pod keeps only
while the gateway's call to it stays open. That call is a lease. A later attempt cannot count on old references, since
the lease has been given up or the encoder has died, so it has the files encoded again. The encoders' caches make that
cheap, and the prompt stays as it is.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Protocol

from quartet_server.gateway.concurrency import together
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.routing.dispatch import Dispatcher, EncodeCall
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.messages import Encode, MediaRef, Prepared


class GenerationMedia(Protocol):
    """What failover asks of a generation's media, once each for every attempt."""

    async def acquire(self) -> list[MediaRef]:
        """Returns references to embeddings that can be pulled now."""

    async def end_leases(self) -> None:
        """Ends the attempt's use of the embeddings: a pod has pulled them, or the attempt has failed."""


class PromptMedia:
    """The files that a prompt has placeholders for, if any. Each attempt leases them up to its first reply."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        context: RequestContext,
        model: ServedModel,
        files: Sequence[Encode] = (),
        warm_decoder: bool = False,
    ) -> None:
        """`warm_decoder` has an evicted decoder loaded from the start of each attempt."""
        self._dispatcher = dispatcher
        self._context = context
        self._model = model
        self._files = files
        self._warm_decoder = warm_decoder
        self._leases = AsyncExitStack()
        self._calls: list[EncodeCall] | None = None
        """The calls that `open` has made for the coming attempt."""
        self._references: list[MediaRef] = []
        self._borrowed = False
        """The coming attempt may use `_references` as they are, because another generation's leases keep them."""
        self.keep_leases_on: AsyncExitStack | None = None
        """While this is set, `end_leases` moves the leases onto it instead of ending them, for `borrow`."""

    async def open(self) -> list[Prepared]:
        """Sends the files to the encoders, and returns as soon as their placeholders are known.

        A pipeline calls this before the first attempt, and makes the prompt while the encoders are still at work.
        """
        if self._warm_decoder:
            self._leases.enter_context(self._dispatcher.warming(self._model))
        encodes = (self._dispatcher.encode(self._context, self._model, file) for file in self._files)
        self._calls = await together(self._leases.enter_async_context(encode) for encode in encodes)
        return [call.prepared for call in self._calls]

    async def acquire(self) -> list[MediaRef]:
        if self._borrowed:
            return self._references
        if self._calls is None:
            await self.open()
        calls = self._calls or []
        await together(call.wait_until_encoded() for call in calls)
        self._references = [reference for call in calls for reference in call.media]
        return self._references

    async def end_leases(self) -> None:
        self._calls = None
        self._borrowed = False
        if self.keep_leases_on is None:
            await self._leases.aclose()
        else:
            self.keep_leases_on.push_async_exit(self._leases.pop_all())

    def borrow(self) -> "PromptMedia":
        """Returns the same files for another generation, whose first attempt uses the embeddings that were kept."""
        other = PromptMedia(self._dispatcher, self._context, self._model, self._files, self._warm_decoder)
        other._references = self._references
        other._borrowed = True
        return other


class Clip:
    """A stretch of a recording, whose windows are decoded apart but share one encoding."""

    def __init__(
        self, dispatcher: Dispatcher, context: RequestContext, model: ServedModel, file: Encode, leases: AsyncExitStack
    ) -> None:
        """Every encoding of the clip is kept until `leases` is closed."""
        self.model = model
        self.spans: list[tuple[float, float]] = []
        """The first and last second of each window, as the first encoding has them."""
        self._dispatcher = dispatcher
        self._context = context
        self._file = file
        self._leases = leases
        self._lock = asyncio.Lock()
        self._current: EncodeCall | None = None

    async def encoded(self, stale: EncodeCall | None = None) -> EncodeCall:
        """Returns an encoding other than `stale`. All the windows that lost the same one share its replacement."""
        async with self._lock:
            if self._current is None or self._current is stale:
                encode = self._dispatcher.encode(self._context, self.model, self._file)
                call = await self._leases.enter_async_context(encode)
                await call.wait_until_encoded()
                if self._current is None:
                    self.spans = call.prepared.spans
                self._current = call
            return self._current


class WindowDroppedError(Exception):
    """The clip has been encoded again, by a pod of another release, which finds no speech in this window."""


class WindowMedia:
    """The one window of a clip that a transcription's generation cross-attends to."""

    def __init__(self, clip: Clip, number: int) -> None:
        self._clip = clip
        self._number = number
        self._used: EncodeCall | None = None

    async def acquire(self) -> list[MediaRef]:
        self._used = await self._clip.encoded(stale=self._used)
        spans = self._used.prepared.spans
        if spans == self._clip.spans:
            return [self._used.media[self._number]]
        span = self._clip.spans[self._number]
        if span not in spans:
            raise WindowDroppedError
        return [self._used.media[spans.index(span)]]

    async def end_leases(self) -> None:
        """Does nothing, since the clip's other windows still need its embeddings."""
