"""ASGI middleware that checks keys and drains the server. Neither costs a stream anything per token."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lorikeet_router.api.http.errors import NO_KEY, Failure
from lorikeet_router.api.http.exchange import CALLER, DIALECT, Exchange
from lorikeet_router.api.http.routes import dialect_at, routes_of
from lorikeet_router.api.state import AppState
from lorikeet_router.errors import UnauthorizedError
from lorikeet_router.utils.fair_share import current_tenant

_OPEN_WHILE_DRAINING = ("/live", "/startup", "/metrics")
_DRAINING = Failure(503, "overloaded", "the server is stopping; send the request again")


class AuthMiddleware:
    """Finds a request's dialect and caller. It runs before routing, so unknown paths need a key too."""

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._state = state
        self._open_paths = {route.path for route in routes_of(state.config) if not route.needs_key}
        self._open_prefixes = tuple(path.partition("{")[0] for path in self._open_paths if "{" in path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            dialect = scope[DIALECT] = dialect_at(path := scope["path"], self._state.config)
            is_open = path in self._open_paths or path.startswith(self._open_prefixes)
            if not (is_open and scope["method"] in ("GET", "HEAD")):
                if (caller := self._state.keys.caller(dialect.authorization(Headers(scope=scope)))) is None:
                    refusal = Exchange(self._state, scope, receive, send).refusal(UnauthorizedError(NO_KEY))
                    await refusal(scope, receive, send)
                    return
                scope[CALLER] = caller
                current_tenant.set(caller.tenant_name)
        await self._app(scope, receive, send)


class DrainMiddleware:
    """Counts the open requests. While the server drains, it answers new ones with 503."""

    def __init__(self, app: ASGIApp) -> None:
        self.open_requests = 0
        self._app = app
        self._closed = False
        self._drained = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._closed and scope["path"] not in _OPEN_WHILE_DRAINING:
            refusal = dialect_at(scope["path"]).response(_DRAINING)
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
