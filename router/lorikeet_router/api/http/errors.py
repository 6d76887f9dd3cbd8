"""How a failure looks over HTTP: a status, and a body in the dialect's shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from lorikeet_router.errors import (
    ForbiddenError,
    IncompleteError,
    InvalidRequestError,
    MissingVariableError,
    ModelNotFoundError,
    ModelUnavailableError,
    OverloadedError,
    RequestError,
    TemplateError,
    ToolError,
    UnauthorizedError,
)


class UnreadableBodyError(InvalidRequestError):
    """The body can't be taken as JSON at all."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StatusError(RequestError):
    """A failure on a route that has statuses and kinds of its own."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(status, kind, message)


class NativeError(TypedDict):
    error: str
    error_type: str


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    kind: str  # LoRAX's and TGI's clients pick their exception by this
    message: str
    retry_after: float | None = None  # seconds

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {} if self.retry_after is None else {"retry-after": str(max(1, math.ceil(self.retry_after)))}


class Dialect:
    """How a family of routes reports errors and takes its key. This base class is LoRAX's and TGI's."""

    prefix = "/"  # a path belongs to the dialect with the longest prefix that fits, even if it has no route
    error_schema: type = NativeError
    error_event = ""  # the name of the server-sent event that carries an error, if events have names

    def authorization(self, headers: Mapping[str, str]) -> str:
        """Return the caller's key, in the form of an Authorization header."""
        return headers.get("authorization", "")

    def error_body(self, failure: Failure) -> Mapping[str, object]:
        return NativeError(error=failure.message, error_type=failure.kind)

    def failure(self, error: RequestError) -> Failure:
        # An error that wraps another may be retried whenever the wrapped one may.
        cause: BaseException | None = error
        while isinstance(cause, RequestError) and cause.retry_after is None:
            cause = cause.__cause__
        return replace(self._classify(error), retry_after=getattr(cause, "retry_after", None))

    def response(self, failure: Failure) -> JSONResponse:
        return JSONResponse(self.error_body(failure), failure.status, failure.headers)

    def _classify(self, error: RequestError) -> Failure:
        if isinstance(error, StatusError):
            return error.failure
        if isinstance(error, TemplateError):
            kind = (
                "missing_template_variable" if isinstance(error, MissingVariableError) else "template_error"
            )
            return Failure(422, kind, f"Template error: {error}")
        if isinstance(error, ToolError):
            return Failure(422, "tool_error", f"Tool error: {error}")
        if isinstance(error, InvalidRequestError):
            status = error.status if isinstance(error, UnreadableBodyError) else 422
            return Failure(status, "validation", f"Input validation error: {error}")
        if isinstance(error, UnauthorizedError):
            return Failure(401, "unauthorized", f"Unauthorized: {error}")
        if isinstance(error, ForbiddenError):
            return Failure(403, "forbidden", f"Forbidden: {error}")
        if isinstance(error, OverloadedError):
            return Failure(429, "overloaded", f"Model is overloaded: {error}")
        if isinstance(error, ModelNotFoundError):
            return Failure(404, "not_found", f"Model not found: {error}")
        if isinstance(error, ModelUnavailableError):
            return Failure(503, "overloaded", f"Model is unavailable: {error}")
        if isinstance(error, IncompleteError):
            return Failure(500, "incomplete_generation", f"Incomplete generation: {error}")
        return Failure(424, "generation", f"Request failed during generation: {error}")


NATIVE = Dialect()
UNEXPECTED = Failure(500, "internal", "Internal error; the server's log has the cause")
NO_KEY = "send the server's key as `Authorization: Bearer KEY`"
