"""The client's exceptions, and which of them a server's error becomes."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime


class LorikeetError(Exception):
    """A request has failed."""


class ConnectionFailedError(LorikeetError):
    """The server couldn't be reached, or the connection broke."""


class RequestTimeoutError(ConnectionFailedError):
    """The server was silent for longer than the client's `timeout`."""


class StreamCutError(ConnectionFailedError):
    """A stream ended before its last token, and no reason came."""


class UnexpectedReplyError(LorikeetError):
    """Something answered, but not as Lorikeet does."""


class ServerError(LorikeetError):
    """The server, or a proxy before it, answered with an error."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        kind: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status  # None for an error within a stream, whose status was 200
        self.kind = kind  # the body's `error_type`
        self.retry_after = retry_after  # seconds, if the reply had a Retry-After


class ValidationError(ServerError):
    """A parameter, a length or a name was refused."""


class TemplateError(ValidationError):
    """The chat template is missing, or rejected the messages."""


class UnauthorizedError(ServerError):
    """The API key is missing or wrong, or doesn't open the adapter or the route."""


class NotFoundError(ServerError):
    """There is no such adapter, name or route."""


class OverloadedError(ServerError):
    """The server holds as many requests as it may."""


class GenerationError(ServerError):
    """The adapter couldn't be fetched or was refused, or the model failed."""


class IncompleteGenerationError(GenerationError):
    """The server ended the answer early."""


class EmbeddingError(GenerationError):
    """The model failed while it embedded."""


class ClassificationError(GenerationError):
    """The model failed while it classified."""


class UnavailableError(ServerError):
    """The server is stopping, or a proxy can't reach it."""


class InternalError(ServerError):
    """The server failed unexpectedly, or couldn't load an adapter that it was told to."""


_BY_KIND: dict[str | None, type[ServerError]] = {
    "validation": ValidationError,
    "template_error": TemplateError,
    "overloaded": OverloadedError,
    "generation": GenerationError,
    "incomplete_generation": IncompleteGenerationError,
    "embedding_failure": EmbeddingError,
    "classification_failure": ClassificationError,
    "internal": InternalError,
}
# The exception by HTTP status, for generic error types and for a proxy's errors, which have no type.
_BY_STATUS: dict[int | None, type[ServerError]] = {
    **dict.fromkeys((400, 409, 413, 422), ValidationError),
    **dict.fromkeys((401, 403), UnauthorizedError),
    404: NotFoundError,
    429: OverloadedError,
    500: InternalError,
    **dict.fromkeys((502, 503, 504), UnavailableError),
}


def server_error(body: object, status: int | None = None, retry_after: str = "") -> ServerError:
    """Build the exception for an error reply. `body` is its parsed JSON, or its text if it isn't JSON."""
    fields = body if isinstance(body, dict) else {}
    error, kind = fields.get("error"), fields.get("error_type")
    message = error.get("message") if isinstance(error, dict) else error
    if not isinstance(message, str):
        message = f"The server answered {status or 'with an error'}: {str(body)[:200]!r}"
    kind = kind if isinstance(kind, str) else None
    chosen = _BY_KIND.get(kind) or _BY_STATUS.get(status, ServerError)
    return chosen(message, status, kind, _seconds(retry_after))


def _seconds(retry_after: str) -> float | None:
    """Parse a Retry-After header, which holds seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
