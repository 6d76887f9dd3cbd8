"""The liveness, readiness and start-up probes."""

import asyncio
from contextlib import closing

from starlette.responses import Response

from lorikeet_router.api.http.errors import NATIVE, Failure
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.engine.interface import Job
from lorikeet_router.errors import RequestError

_UNHEALTHY = Failure(503, "healthcheck", "unhealthy")
_STARTUP_SECONDS = 25  # far above one step, and below the timeout of the chart's probe
# It has a tenant of its own, so that a queue of the base model's requests doesn't delay it.
_FIRST_TOKEN = Job((0,), max_new_tokens=1, tenant="\0startup", is_probe=True)


async def live(exchange: Exchange) -> Response:
    """Pass while a shard restarts: killing the server meanwhile would end the open streams."""
    return Response() if exchange.state.models.are_live else NATIVE.response(_UNHEALTHY)


async def ready(exchange: Exchange) -> Response:
    """Pass while any model makes progress, or with `?model=`, while that one does."""
    is_ready = exchange.state.models.are_ready
    if "model" in exchange.http.query_params:
        is_ready = exchange.runtime.engine.healthy and exchange.runtime.engine.progressing
    return Response() if is_ready else NATIVE.response(_UNHEALTHY)


async def startup(exchange: Exchange) -> Response:
    """Pass once each model has given a token, so that later probes neither queue nor cause work."""
    try:
        async with asyncio.timeout(_STARTUP_SECONDS):
            for runtime in exchange.state.models:
                if not (runtime.engine.has_generated or runtime.failure):
                    with closing(runtime.engine.submit(_FIRST_TOKEN)) as stream:
                        await anext(stream)
    except TimeoutError:
        return NATIVE.response(_UNHEALTHY)
    except RequestError as error:
        return NATIVE.response(Failure(500, "generation", f"Request failed during generation: {error}"))
    return Response()


_NOT_READY = {503: "`healthcheck`: the shard is stalled or restarting, or the server is stopping"}
_NOT_LIVE = {503: "`healthcheck`: it has given up"}
_NOT_STARTED = {500: "`generation`: it failed"}
ROUTES = [
    *(
        Route(path, ready, "Check that requests make progress", needs_key=False, failures=_NOT_READY)
        for path in ("/ready", "/health", "/ping", "/")
    ),
    Route("/live", live, "Check that the router runs", needs_key=False, failures=_NOT_LIVE),
    Route("/startup", startup, "Check that a token was generated", needs_key=False, failures=_NOT_STARTED),
]
