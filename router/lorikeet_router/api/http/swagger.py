"""Serves the document, and Swagger UI from an installed package, so that /docs works without a network."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from lorikeet_router.api.http.openapi import openapi_document
from lorikeet_router.config import RouterConfig

_FILES = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "favicon-32x32.png": "image/png",
}


def openapi_routes(config: RouterConfig) -> APIRouter:
    routes = APIRouter()
    made_once = cache(lambda: openapi_document(config))

    @routes.get("/api-doc/openapi.json")
    @routes.get("/openapi.json")
    async def document() -> Response:
        return JSONResponse(made_once())

    @routes.get("/docs")
    async def page() -> Response:
        script, style, icon = (f"docs/{name}" for name in _FILES)
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="Lorikeet's API",
            swagger_js_url=script,
            swagger_css_url=style,
            swagger_favicon_url=icon,
            swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        )

    @routes.get("/docs/{name}")
    def file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return Response((files("fastapi_swagger.resources") / name).read_bytes(), media_type=_FILES[name])

    return routes
