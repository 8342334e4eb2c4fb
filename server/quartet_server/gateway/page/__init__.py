"""The page at `/`, which needs nothing from outside the gateway."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from quartet_server.gateway.http.routes import HttpRoute

_SCRIPTS = ("chat", "api", "elements", "pods", "sound")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; media-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes() -> list[HttpRoute]:
    """Returns a route for each of the page's files. They are public, since the page is where a key is typed in."""
    return [HttpRoute(["GET", "HEAD"], path, _serve_file, access="public") for path in _FILES]


async def _serve_file(request: Request) -> Response:
    name, media_type = _FILES[request.scope["path"]]
    return Response((files(__name__) / name).read_bytes(), media_type=media_type, headers=_HEADERS)
