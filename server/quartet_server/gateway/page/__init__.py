"""The page at `/`, which needs nothing from outside the gateway."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("chat", "api", "elements", "pods", "sound")},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; media-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_routes(app: FastAPI) -> None:
    async def serve(request: Request) -> Response:
        name, media_type = _FILES[request.scope["path"]]
        return Response((files(__name__) / name).read_bytes(), media_type=media_type, headers=_HEADERS)

    for path in _FILES:
        app.add_route(path, serve, ["GET"])
