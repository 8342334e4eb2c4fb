"""Which other sites' pages may call the gateway from a browser."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from quartet_server.gateway import quotas
from quartet_server.runtime import logs


def allowing_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """This goes outside the key check, since a preflight has no key, and a page must be able to read its 401."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],  # each SDK sends headers of its own
        expose_headers=[logs.REQUEST_ID_HEADER, "retry-after", *quotas.HEADERS],
    )
