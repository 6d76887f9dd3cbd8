"""Builds the ASGI app from the route table."""

from functools import cache

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from lorikeet_router.api.http.errors import Failure
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.middleware import AuthMiddleware
from lorikeet_router.api.http.openapi import openapi_document
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.http.routes import routes_of
from lorikeet_router.api.state import AppState
from lorikeet_router.errors import RequestError


def create_app(state: AppState) -> Starlette:
    by_path: dict[str, dict[str, Route]] = {}
    for route in routes_of(state.config):
        by_path.setdefault(route.path, {})[route.method] = route
    app = Starlette(
        routes=[routing.Route(path, _Endpoint(state, routes)) for path, routes in by_path.items()]
    )
    app.router.default = _Endpoint(state, {})
    app.state.server = state
    app.state.openapi = cache(lambda: openapi_document(state.config))
    app.add_middleware(AuthMiddleware, state=state)
    # Added last, it runs first: a browser's preflight brings no key, and a page must be able to read a 401.
    if (cors := state.config.cors).cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.cors_allow_origin,
            allow_methods=[method.upper() for method in cors.cors_allow_method],
            allow_headers=["authorization", "content-type", *cors.cors_allow_header],
            expose_headers=cors.cors_expose_header,
            allow_credentials=cors.cors_allow_credentials,
        )
    return app


class _Endpoint:
    """The ASGI app of one path, with a route for each of its methods. Without any, it answers 404."""

    def __init__(self, state: AppState, routes: dict[str, Route]) -> None:
        self._state = state
        self._routes = routes | ({"HEAD": routes["GET"]} if "GET" in routes else {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange, route = Exchange(self._state, scope, receive, send), self._routes.get(scope["method"])
        if route is not None and route.method != "GET":
            await exchange.post(route)
            return
        try:
            if route is None:
                raise HTTPException(405 if self._routes else 404)
            with exchange.by_query():
                response = await route.handler(exchange)
        except RequestError as error:
            response = exchange.refusal(error)
        except HTTPException as error:  # LoRAX's and TGI's clients can't read Starlette's own reply
            kind = "not_found" if error.status_code == 404 else "method_not_allowed"
            message = f"{error.detail}: {scope['method']} {scope['path'][:200]}"
            response = exchange.refusal(RequestError(error.detail), Failure(error.status_code, kind, message))
            if error.status_code == 405:
                response.headers["allow"] = ", ".join(sorted(self._routes))
        assert response is not None
        await response(scope, receive, send)
