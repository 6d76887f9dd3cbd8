"""Puts the routes together."""

from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.routing import Match

from lorikeet_router.api.admin.adapters import AdapterRoutes
from lorikeet_router.api.admin.health import health_routes
from lorikeet_router.api.admin.info import status_routes
from lorikeet_router.api.admin.metrics import metrics_routes
from lorikeet_router.api.http.auth import caller_of, guard, logged_refusal
from lorikeet_router.api.http.errors import Failure
from lorikeet_router.api.http.exchange import Exchange, Handler, Reply
from lorikeet_router.api.http.playground import playground_routes
from lorikeet_router.api.http.swagger import openapi_routes
from lorikeet_router.api.openai.chat import ChatRoute
from lorikeet_router.api.openai.completions import CompletionsRoute
from lorikeet_router.api.openai.models import model_routes
from lorikeet_router.api.tgi.generate import NativeRoutes
from lorikeet_router.api.tgi.pooling import PoolingRoutes
from lorikeet_router.api.tgi.tokenize import TokenizeRoutes
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import TokenEngine
from lorikeet_router.errors import RequestError
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.text.tokenizer import Tokenizer


def create_app(
    config: RouterConfig, engine: TokenEngine, tokenizer: Tokenizer, runtime: ModelRuntime | None = None
) -> FastAPI:
    """Once the engine runs, `app.state.catalog.preload()` loads the adapters that the config names."""
    runtime = runtime or ModelRuntime(config, engine, tokenizer)
    catalog, pipeline = runtime.catalog, runtime.pipeline
    native = NativeRoutes(config, engine.info.device, pipeline)
    completions = CompletionsRoute(config, engine.info.device, pipeline)
    chat = ChatRoute(config, engine.info.device, pipeline)
    pooling = PoolingRoutes(config, engine.info.device, pipeline)
    tokenizing = TokenizeRoutes(config, pipeline)
    adapters = AdapterRoutes(config, engine, catalog)

    # The routes read their own bodies, so the OpenAPI document that FastAPI derives would be wrong.
    # Ours is made from openapi/operations.py, where a new route needs a line too.
    app = FastAPI(title="Lorikeet", version=config.version, openapi_url=None)
    app.exception_handler(HTTPException)(_no_such_route)
    app.exception_handler(RequestError)(_request_failed)
    app.state.catalog, app.state.runtime = catalog, runtime
    guard(app, runtime)

    def post(path: str, handler: Handler, takes_a_place: bool = True) -> None:
        async def endpoint() -> Response:
            return Exchange(handler, runtime, takes_a_place)

        app.add_api_route(path, endpoint, methods=["POST"])

    async def invocations(raw: dict[str, Any], reply: Reply) -> None:
        """SageMaker knows this one address, so the body tells which route is meant."""
        by_field = {"inputs": native.root, "messages": chat.complete, "prompt": completions.complete}
        await next((by_field[name] for name in by_field if raw.get(name)), native.root)(raw, reply)

    post("/", native.root)
    post("/invocations", invocations)
    post("/generate", native.generate)
    post("/generate_stream", native.generate_stream)
    post("/v1/completions", completions.complete)
    post("/v1/chat/completions", chat.complete)
    post("/tokenize", tokenizing.tokenize)
    post("/chat_tokenize", tokenizing.chat_tokenize)
    post("/embed", pooling.embed)
    post("/v1/embeddings", pooling.embeddings)
    post("/classify", pooling.classify)
    post("/classify_batch", pooling.classify_batch)
    for prefix in ("/v1", ""):  # vLLM's and SGLang's
        post(f"{prefix}/load_lora_adapter", adapters.load, takes_a_place=False)
        post(f"{prefix}/unload_lora_adapter", adapters.unload, takes_a_place=False)

    @app.get("/adapters")
    async def listing(http: HttpRequest) -> Response:
        return JSONResponse(await adapters.listing(caller_of(http.scope), http.query_params))

    app.include_router(health_routes(engine))
    app.include_router(status_routes(config, engine, tokenizer))
    app.include_router(metrics_routes(runtime.monitor.metrics))
    app.include_router(model_routes(config, catalog))
    app.include_router(playground_routes())
    app.include_router(openapi_routes(config))
    return app


async def _request_failed(http: HttpRequest, error: RequestError) -> Response:
    """For the GET routes; an `Exchange` answers for its own failures."""
    failure = Failure.of(error, http.scope["path"])
    return logged_refusal(http.app.state.runtime.monitor, http.scope, failure, error)


async def _no_such_route(http: HttpRequest, error: HTTPException) -> Response:
    """Replaces FastAPI's `{"detail": ...}`, which LoRAX's and TGI's clients can't read."""
    path = http.scope["path"]
    kind = "not_found" if error.status_code == 404 else "method_not_allowed"
    failure = Failure(error.status_code, kind, f"{error.detail}: {http.method} {path[:200]}")
    response = logged_refusal(http.app.state.runtime.monitor, http.scope, failure, RequestError(error.detail))
    if error.status_code == 405:
        response.headers["allow"] = ", ".join(_methods_at(http))
    return response


def _methods_at(http: HttpRequest) -> list[str]:
    """Starlette would name only those of the path's first route."""
    return [
        method
        for method in ("GET", "HEAD", "POST")
        if any(route.matches({**http.scope, "method": method})[0] is Match.FULL for route in http.app.routes)
    ]
