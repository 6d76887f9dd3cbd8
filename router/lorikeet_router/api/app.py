"""Puts the routes together."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from lorikeet_router.adapters.sources import Sources
from lorikeet_router.adapters.store import AdapterStore
from lorikeet_router.api.access import guard
from lorikeet_router.api.chat import ChatRoute
from lorikeet_router.api.completions import CompletionsRoute
from lorikeet_router.api.errors import Failure
from lorikeet_router.api.exchange import Exchange, Handler
from lorikeet_router.api.native import NativeRoutes
from lorikeet_router.api.status import status_routes
from lorikeet_router.config import RouterConfig
from lorikeet_router.jobs import TokenEngine
from lorikeet_router.pipeline import Pipeline
from lorikeet_router.text.tokenizer import Tokenizer


def create_app(config: RouterConfig, engine: TokenEngine, tokenizer: Tokenizer) -> FastAPI:
    adapters = AdapterStore(Sources(config.sources), engine, tokenizer)
    pipeline = Pipeline(config, engine, tokenizer, adapters)
    native = NativeRoutes(config.model_id, engine.info.device, pipeline, tokenizer)
    completions = CompletionsRoute(config, engine.info.device, pipeline, tokenizer)

    # The routes read their own bodies, so the OpenAPI document that FastAPI derives would be wrong.
    app = FastAPI(title="Lorikeet", version=config.version, openapi_url=None)
    app.exception_handler(HTTPException)(_no_such_route)
    guard(app, config)

    def post(path: str, handler: Handler) -> None:
        async def endpoint() -> Response:
            return Exchange(handler, config.payload_limit)

        app.add_api_route(path, endpoint, methods=["POST"])

    post("/", native.root)
    post("/generate", native.generate)
    post("/generate_stream", native.generate_stream)
    post("/v1/completions", completions.complete)
    post("/v1/chat/completions", ChatRoute(config, engine.info.device, pipeline, tokenizer).complete)
    app.include_router(status_routes(config, engine))
    return app


async def _no_such_route(http: HttpRequest, error: HTTPException) -> Response:
    """Replaces FastAPI's `{"detail": ...}`, which LoRAX's and TGI's clients can't read."""
    path = http.scope["path"]
    kind = "not_found" if error.status_code == 404 else "method_not_allowed"
    failure = Failure(error.status_code, kind, f"{error.detail}: {http.method} {path[:200]}")
    return JSONResponse(failure.body(path), failure.status, error.headers)
