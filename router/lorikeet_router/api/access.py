"""Who may call: the API key, a caller's hub token, and the sites whose pages a browser lets through."""

import hmac
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lorikeet_router.api.errors import NO_KEY
from lorikeet_router.config import RouterConfig

_OPEN_METHODS = ("GET", "HEAD")  # as in TGI, probes and /info need no key


def guard(app: FastAPI, config: RouterConfig) -> None:
    if config.api_key is not None:
        app.add_middleware(_KeyCheck, key=config.api_key)
    # Added last, it runs first: a browser's preflight brings no key, and a page must be able to read a 401.
    if (cors := config.cors) is not None:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.origins,
            allow_methods=[method.upper() for method in cors.methods],
            allow_headers=["authorization", "content-type", *cors.headers],
            expose_headers=cors.exposed_headers,
            allow_credentials=cors.credentials,
        )


def needs_key(method: str, path: str) -> bool:
    return method not in _OPEN_METHODS or path == "/adapters"


class _KeyCheck:
    """Plain ASGI, so that it costs a stream nothing after its start."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and needs_key(scope["method"], scope["path"])
        if not is_guarded or is_key(bearer(scope), self._key):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse(NO_KEY.body(scope["path"]), NO_KEY.status, {"www-authenticate": "Bearer"})
            await refusal(scope, receive, send)


def is_key(token: str, key: str) -> bool:
    return hmac.compare_digest(token.encode(), key.encode())


def adopt_bearer(body: dict[str, Any], token: str) -> None:
    """Let the bearer stand in for a missing `api_token`, as in LoRAX. Never where it is the server's key."""
    if not token:
        return
    fields = body.get("parameters") if "inputs" in body else body
    if isinstance(fields, dict) and fields.get("api_token") in (None, ""):
        fields["api_token"] = token


def bearer(scope: Scope) -> str:
    return bearer_in(Headers(scope=scope).get("authorization", ""))


def bearer_in(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
