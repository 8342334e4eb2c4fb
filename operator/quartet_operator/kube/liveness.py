"""The operator's liveness probe. kopf has a server for that, but it listens on one address family only."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web

HEALTH_PORT = 8080
STUCK_SECONDS = 300
"""If some resource has ended no pass for this long, the probe fails."""


@contextlib.asynccontextmanager
async def serving_liveness(oldest_pass_age: Callable[[], float], port: int = HEALTH_PORT) -> AsyncIterator[None]:
    """Answers `GET /healthz` for as long as the block lasts."""

    async def answer(_: web.Request) -> web.Response:
        age = oldest_pass_age()
        if age > STUCK_SECONDS:
            return web.Response(status=500, text=f"A resource has had no pass for {age:.0f} s.")
        return web.json_response({"oldestPassSeconds": round(age, 1)})

    app = web.Application()
    app.router.add_get("/healthz", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        # With no host, asyncio opens one socket for each address family that the pod has.
        await web.TCPSite(runner, host=None, port=port).start()
        yield
    finally:
        await runner.cleanup()
