"""Responses whose work ends when the caller leaves."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send


class LeasedResponse(Response):
    """Runs `respond`, which sends the whole response, and cancels it as soon as the caller disconnects.

    Starlette notices a disconnect only when it next sends, which a request that is still queued does not do.
    The request's body must have been read.
    """

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._respond(send))
        caller_left = asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, caller_left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            caller_left.cancel()
            await asyncio.wait([work, caller_left])
        if not work.cancelled():
            work.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
