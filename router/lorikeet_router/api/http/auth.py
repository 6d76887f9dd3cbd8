"""Who may call over HTTP: keys, hub tokens, and the sites whose pages a browser lets through."""

from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lorikeet_router.api.http.errors import NO_KEY, Failure
from lorikeet_router.auth.keys import Caller, Keys
from lorikeet_router.errors import UnauthorizedError
from lorikeet_router.monitoring.monitor import Monitor
from lorikeet_router.pipeline.context import ID_HEADER, RequestContext
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.utils.fair_share import current_tenant

_OPEN_PATHS = ("/", "/health", "/ping", "/live", "/ready", "/startup", "/ui")
_CALLER = "lorikeet.caller"


def guard(app: FastAPI, runtime: ModelRuntime) -> None:
    app.add_middleware(_KeyCheck, keys=runtime.keys, monitor=runtime.monitor)
    # Added last, it runs first: a browser's preflight brings no key, and a page must be able to read a 401.
    if (cors := runtime.config.cors) is not None:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.origins,
            allow_methods=[method.upper() for method in cors.methods],
            allow_headers=["authorization", "content-type", *cors.headers],
            expose_headers=cors.exposed_headers,
            allow_credentials=cors.credentials,
        )


def needs_key(method: str, path: str) -> bool:
    """A new route does, until it is named here."""
    return method not in ("GET", "HEAD") or not (path in _OPEN_PATHS or path.startswith("/ui/"))


def caller_of(scope: Scope) -> Caller:
    """On a route that `needs_key`."""
    caller: Caller = scope[_CALLER]
    return caller


class _KeyCheck:
    """Plain ASGI, so that it costs a stream nothing after its start."""

    def __init__(self, app: ASGIApp, keys: Keys, monitor: Monitor) -> None:
        self._app = app
        self._keys = keys
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and needs_key(scope["method"], scope["path"]):
            headers = Headers(scope=scope)
            if (caller := self._keys.caller(headers.get("authorization", ""))) is None:
                error = UnauthorizedError(NO_KEY)
                refusal = logged_refusal(self._monitor, scope, Failure.of(error, scope["path"]), error)
                await refusal(scope, receive, send)
                return
            scope[_CALLER] = caller
            current_tenant.set(caller.tenant_name)
        await self._app(scope, receive, send)


def logged_refusal(monitor: Monitor, scope: Scope, failure: Failure, error: Exception) -> JSONResponse:
    """The reply to a request that fails outside a POST's handler. It gets its line in the log too."""
    path = scope["path"]
    route = f"{scope['method']} {quote(path[:100], errors='replace')}"
    record = RequestContext.of(route, scope.get(_CALLER), Headers(scope=scope))
    with monitor.watching(record):
        record.failed(failure.status, error)
    return JSONResponse(failure.body(path), failure.status, failure.headers | {ID_HEADER: record.id})


def adopt_bearer(body: dict[str, Any], caller: Caller) -> None:
    """Let a bearer that is no key stand in for a missing `api_token`, as in LoRAX."""
    if not caller.hub_token:
        return
    fields = body.get("parameters") if "inputs" in body else body
    if isinstance(fields, dict) and fields.get("api_token") in (None, ""):
        fields["api_token"] = caller.hub_token
