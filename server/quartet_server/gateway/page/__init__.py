"""The page at `/`, which needs nothing from outside the gateway."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

from quartet_server.gateway.http.routes import HttpRoute

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_ASSETS = sorted(file.name for file in files(__name__).iterdir() if file.name.endswith((".css", ".js")))
_FILES = {"/": "index.html", **{f"/page/{name}": name for name in _ASSETS}}
_POLICY = (
    "default-src 'self'",  # which covers a WebSocket to the same host
    "img-src 'self' data: blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to read any string as HTML
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes() -> list[HttpRoute]:
    """Returns a route for each of the page's files. They are public, since the page is where a key is typed in."""
    return [HttpRoute(["GET", "HEAD"], path, _serve_file, access="public") for path in _FILES]


async def _serve_file(request: Request) -> Response:
    name = _FILES[request.scope["path"]]
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response((files(__name__) / name).read_bytes(), media_type=media_type, headers=_HEADERS)
