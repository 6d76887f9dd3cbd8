"""How a failure looks over HTTP: a status, and a body in the dialect's shape."""

import math
from dataclasses import dataclass, replace

from typing_extensions import TypedDict

from lorikeet_router.errors import (
    AdapterNotFoundError,
    ContextOverflowError,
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
    retry_after: float | None = None  # seconds

    @classmethod
    def of(cls, error: RequestError, path: str) -> "Failure":
        # An error that puts another into its own words passes by itself just as that one does.
        cause: BaseException | None = error
        while isinstance(cause, RequestError) and cause.retry_after is None:
            cause = cause.__cause__
        return replace(cls._of(error, path), retry_after=getattr(cause, "retry_after", None))

    @classmethod
    def _of(cls, error: RequestError, path: str) -> "Failure":
        if isinstance(error, StatusError):
            return error.failure
        if isinstance(error, TemplateError):
            kind = (
                "missing_template_variable" if isinstance(error, MissingVariableError) else "template_error"
            )
            return cls(422, kind, f"Template error: {error}")
        if isinstance(error, ToolError):
            return cls(422, "tool_error", f"Tool error: {error}")
        if isinstance(error, ContextOverflowError) and is_openai(path):
            # LiteLLM and other clients recognise an overflow by these words of OpenAI's.
            phrase = f"This model's maximum context length is {error.context_length} tokens."
            return cls(422, "validation", f"Input validation error: {error}. {phrase}")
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
        return {} if self.retry_after is None else {"retry-after": str(max(1, math.ceil(self.retry_after)))}

    def body(self, path: str) -> NativeError | OpenAiError:
        if is_openai(path):
            error = OpenAiErrorDetails(message=self.message, type=self.kind, param=None, code=self.status)
            return OpenAiError(error=error, error_type=self.kind)
        return NativeError(error=self.message, error_type=self.kind)


UNEXPECTED = Failure(500, "internal", "Internal error; the server's log has the cause")
NO_KEY = "send the server's key as `Authorization: Bearer KEY`"


def is_openai(path: str) -> bool:
    return path.startswith("/v1/")
