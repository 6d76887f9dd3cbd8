"""GET /ui: the playground's static files. They hold no secret, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from fastapi.responses import RedirectResponse, Response
from starlette.exceptions import HTTPException

# Not `mimetypes`, which goes by the system's tables: a browser refuses a module of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no string can become markup, even by a slip of ours
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # or an upgrade could mix old files with new ones
}


def playground_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    contents = {
        file.name: file.read_bytes()
        for file in (files("lorikeet_router.api.http") / "ui").iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    @routes.api_route("/ui", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await asset("index.html")

    @routes.api_route("/ui/", methods=["GET", "HEAD"])
    @routes.api_route("/ui/index.html", methods=["GET", "HEAD"])
    async def elsewhere() -> Response:
        # Every address in and of the page is relative, since a proxy may have put a prefix before it.
        return RedirectResponse("../ui")

    @routes.api_route("/ui/{name}", methods=["GET", "HEAD"])
    async def asset(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    return routes
