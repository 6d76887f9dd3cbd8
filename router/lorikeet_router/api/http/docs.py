"""Serves the OpenAPI document, and Swagger UI from this package, so that /docs works without a network."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response

from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route

_FOLDER = Path(__file__).with_name("swagger")
_MEDIA_TYPES = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "favicon-32x32.png": "image/png",
}


async def document(exchange: Exchange) -> Response:
    return JSONResponse(exchange.http.app.state.openapi())


async def page(_: Exchange) -> Response:
    return FileResponse(_FOLDER / "index.html", media_type="text/html")


async def asset(exchange: Exchange) -> Response:
    if (name := exchange.http.path_params["name"]) not in _MEDIA_TYPES:
        raise HTTPException(404)
    return FileResponse(_FOLDER / name, media_type=_MEDIA_TYPES[name])


ROUTES = [
    Route("/api-doc/openapi.json", document, "This document", reply=dict[str, object]),
    Route("/openapi.json", document, "This document", reply=dict[str, object]),
    Route("/docs", page, "This document's page", media_type="text/html"),
    Route("/docs/{name}", asset),
]
