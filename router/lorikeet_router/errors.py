"""The errors of requests and of start-up. Each message names the cause and the remedy; APIs add a status."""


class RequestError(Exception):
    """A failure that concerns one request and is shown to its sender."""

    retry_after: float | None = None  # seconds, for a failure that may pass by itself


class InvalidRequestError(RequestError):
    """A parameter or a length is out of range, or asks for something unsupported."""


class TemplateError(InvalidRequestError):
    """The chat template is missing, or can't render the conversation."""


class ToolError(InvalidRequestError):
    """The tools, or the choice among them, make no sense."""


class MissingVariableError(TemplateError):
    """The chat template needs a value that the request doesn't bring."""


class NameRefusedError(InvalidRequestError):
    """An adapter can't be loaded or unloaded under that name."""


class ConflictError(InvalidRequestError):
    """An adapter can't be uploaded or deleted under that id, because of what the server holds."""


class TooLargeError(InvalidRequestError):
    """An upload is over the server's limit, or the tenant's quota."""


class UnauthorizedError(RequestError):
    """The server has keys, and the request brings none of them."""


class ForbiddenError(RequestError):
    """The caller's key doesn't open what the request asks for."""


class OverloadedError(RequestError):
    """The server already holds as many requests as it may."""

    retry_after = 1.0


class ModelUnavailableError(RequestError):
    """The base model is still loading, has failed for good, or none is running."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ContextOverflowError(InvalidRequestError):
    """The prompt, or the prompt with its answer, has more tokens than a request may."""

    def __init__(self, message: str, context_length: int) -> None:
        super().__init__(message)
        self.context_length = context_length


class AdapterError(RequestError):
    """The adapter could not be fetched, or cannot be applied exactly."""


class AdapterNotFoundError(AdapterError):
    """No source has an adapter of that name."""


class ModelNotFoundError(AdapterNotFoundError):
    """The server has no base model of that name."""


class GenerationError(RequestError):
    """The shard failed while it computed the request."""


class IncompleteError(GenerationError):
    """The engine's tokens ended before one that finishes the answer."""


class LaunchError(Exception):
    """The server can't start or go on. The message is one sentence, with the cause and the remedy."""


class NoRoomError(LaunchError):
    """The model would not fit in the memory that the others leave."""
