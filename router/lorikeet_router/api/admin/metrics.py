"""GET /metrics, on the main port and on --prometheus-port."""

from starlette import routing
from starlette.applications import Starlette
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.errors import ForbiddenError
from lorikeet_router.monitoring.exposition import MEDIA_TYPE
from lorikeet_router.monitoring.metrics import Metrics


async def report(exchange: Exchange) -> Response:
    if exchange.context.caller.tenant is not None:
        raise ForbiddenError("the metrics tell of every tenant; read them with the server's own key")
    return Response(exchange.state.monitor.metrics.text(), media_type=MEDIA_TYPE)


_FOR_TENANTS = {403: "`forbidden`: the key is a tenant's"}
ROUTES = [Route("/metrics", report, "Report to Prometheus", media_type="text/plain", failures=_FOR_TENANTS)]


def metrics_app(metrics: Metrics) -> Starlette:
    """The app of --prometheus-port, which takes no key and has no other route."""

    async def page(_: HttpRequest) -> Response:
        return Response(metrics.text(), media_type=MEDIA_TYPE)

    return Starlette(routes=[routing.Route("/metrics", page)])
