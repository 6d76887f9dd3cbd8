"""GET /ui: the playground's static files. They hold no secret, so they need no key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route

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


@cache
def _contents() -> dict[str, bytes]:
    folder = files("lorikeet_router.api.http") / "ui"
    return {
        one.name: one.read_bytes() for one in folder.iterdir() if PurePath(one.name).suffix in _MEDIA_TYPES
    }


async def asset(exchange: Exchange) -> Response:
    if (name := exchange.http.path_params.get("name", "index.html")) not in _contents():
        raise HTTPException(404)
    return Response(_contents()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


async def redirect(_: Exchange) -> Response:
    # Every address in and of the page is relative, since a proxy may have put a prefix before it.
    return RedirectResponse("../ui")


ROUTES = [
    Route("/ui", asset, "The playground", needs_key=False, media_type="text/html"),
    Route("/ui/", redirect, needs_key=False),
    Route("/ui/index.html", redirect, needs_key=False),
    Route("/ui/{name}", asset, needs_key=False),
]
