"""How a failure looks over HTTP: a status, and a body in the dialect's shape."""

from dataclasses import dataclass

from typing_extensions import TypedDict

from lorikeet_router.admission import RETRY_SECONDS
from lorikeet_router.errors import (
    AdapterNotFoundError,
    ForbiddenError,
    IncompleteError,
    InvalidRequestError,
    MissingVariableError,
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


class OpenAiErrorDetails(TypedDict):
    """`code` is the status."""

    message: str
    type: str
    param: None
    code: int


class OpenAiError(TypedDict):
    error: OpenAiErrorDetails
    error_type: str


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    kind: str  # LoRAX's and TGI's clients pick their exception by this
    message: str

    @classmethod
    def of(cls, error: RequestError, path: str) -> "Failure":
        if isinstance(error, StatusError):
            return error.failure
        if isinstance(error, TemplateError):
            kind = (
                "missing_template_variable" if isinstance(error, MissingVariableError) else "template_error"
            )
            return cls(422, kind, f"Template error: {error}")
        if isinstance(error, ToolError):
            return cls(422, "tool_error", f"Tool error: {error}")
        if isinstance(error, InvalidRequestError):
            status = error.status if isinstance(error, UnreadableBodyError) else 422
            return cls(status, "validation", f"Input validation error: {error}")
        if isinstance(error, UnauthorizedError):
            return cls(401, "unauthorized", f"Unauthorized: {error}")
        if isinstance(error, ForbiddenError):
            return cls(403, "forbidden", f"Forbidden: {error}")
        if isinstance(error, OverloadedError):
            return cls(429, "overloaded", f"Model is overloaded: {error}")
        if isinstance(error, IncompleteError):
            return cls(500, "incomplete_generation", f"Incomplete generation: {error}")
        if isinstance(error, AdapterNotFoundError) and is_openai(path):
            return cls(404, "not_found", f"Model not found: {error}")
        return cls(424, "generation", f"Request failed during generation: {error}")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": str(RETRY_SECONDS)} if self.status == 429 else {}

    def body(self, path: str) -> NativeError | OpenAiError:
        if is_openai(path):
            error = OpenAiErrorDetails(message=self.message, type=self.kind, param=None, code=self.status)
            return OpenAiError(error=error, error_type=self.kind)
        return NativeError(error=self.message, error_type=self.kind)


UNEXPECTED = Failure(500, "internal", "Internal error; the server's log has the cause")
NO_KEY = "send the server's key as `Authorization: Bearer KEY`"


def is_openai(path: str) -> bool:
    return path.startswith("/v1/")
