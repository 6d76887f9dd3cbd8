"""The probes, and the door that closes while the server drains."""

import asyncio
from contextlib import closing

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lorikeet_router.api.http.errors import Failure
from lorikeet_router.engine.interface import Job, TokenEngine
from lorikeet_router.errors import RequestError

_UNHEALTHY = Failure(503, "healthcheck", "unhealthy")
_DRAINING = Failure(503, "overloaded", "the server is stopping; send the request again")
_STARTUP_SECONDS = 25  # far above one step, and below the timeout of the chart's probe
_OPEN_WHILE_DRAINING = ("/live", "/startup", "/metrics")
# A tenant of its own, so that no flood of the base model's requests keeps it waiting.
_FIRST_TOKEN = Job((0,), max_new_tokens=1, tenant="\0startup")


def health_routes(engine: TokenEngine) -> APIRouter:
    routes = APIRouter()

    async def live() -> Response:
        """The server restarts a shard by itself, and killing it meanwhile would end the open streams."""
        return Response() if engine.healthy else _refusal(_UNHEALTHY, "/live")

    async def ready() -> Response:
        return Response() if engine.healthy and engine.progressing else _refusal(_UNHEALTHY, "/ready")

    routes.add_api_route("/live", live, methods=["GET", "HEAD"])
    for path in ("/ready", "/", "/health", "/ping"):
        routes.add_api_route(path, ready, methods=["GET", "HEAD"])

    @routes.get("/startup")
    async def startup() -> Response:
        """Any request's token counts, so this neither waits in a full queue nor lets anyone cause work."""
        try:
            if not engine.has_generated:
                with closing(engine.submit(_FIRST_TOKEN)) as stream:
                    await asyncio.wait_for(anext(stream), _STARTUP_SECONDS)
        except TimeoutError:
            return _refusal(_UNHEALTHY, "/startup")
        except RequestError as error:
            return _refusal(
                Failure(500, "generation", f"Request failed during generation: {error}"), "/startup"
            )
        return Response()

    return routes


class DrainMiddleware:
    """Counts the open requests. Once closed it refuses new ones, which a shut port couldn't explain."""

    def __init__(self, app: ASGIApp) -> None:
        self.open_requests = 0
        self._app = app
        self._closed = False
        self._drained = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._closed and scope["path"] not in _OPEN_WHILE_DRAINING:
            refusal = _refusal(_DRAINING, scope["path"])
            refusal.headers.update({"connection": "close", "retry-after": "1"})
            await refusal(scope, receive, send)
            return
        self.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
            if self._closed and not self.open_requests:
                self._drained.set()

    async def drain(self) -> None:
        self._closed = True
        if self.open_requests:
            await self._drained.wait()


def _refusal(failure: Failure, path: str) -> Response:
    return JSONResponse(failure.body(path), failure.status)
