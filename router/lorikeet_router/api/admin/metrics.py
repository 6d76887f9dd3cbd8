"""GET /metrics, on the main port and on --prometheus-port."""

from fastapi import APIRouter
from fastapi.responses import Response
from starlette.applications import Starlette
from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from lorikeet_router.api.http.auth import caller_of
from lorikeet_router.errors import ForbiddenError
from lorikeet_router.monitoring.exposition import MEDIA_TYPE
from lorikeet_router.monitoring.metrics import Metrics


def metrics_routes(metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def page(http: HttpRequest) -> Response:
        if caller_of(http.scope).tenant is not None:
            raise ForbiddenError("the metrics tell of every tenant; read them with the server's own key")
        return Response(metrics.text(), media_type=MEDIA_TYPE)

    return routes


def metrics_app(metrics: Metrics) -> Starlette:
    """It takes no key, and has no other route."""

    async def page(_: HttpRequest) -> Response:
        return Response(metrics.text(), media_type=MEDIA_TYPE)

    return Starlette(routes=[Route("/metrics", page)])
