"""OpenAI's shape for errors, which every path under /v1/ has."""

from collections.abc import Mapping

from typing_extensions import TypedDict

from lorikeet_router.api.http.errors import Dialect, Failure
from lorikeet_router.api.http.route import GENERATION_FAILURES
from lorikeet_router.errors import AdapterNotFoundError, ContextOverflowError, RequestError

OPENAI_FAILURES = {404: "`not_found`: no such adapter", **GENERATION_FAILURES}


class OpenAiErrorDetails(TypedDict):
    """`code` is the status."""

    message: str
    type: str
    param: None
    code: int


class OpenAiError(TypedDict):
    error: OpenAiErrorDetails
    error_type: str


class OpenAiDialect(Dialect):
    prefix = "/v1/"
    error_schema: type = OpenAiError

    def error_body(self, failure: Failure) -> Mapping[str, object]:
        error = OpenAiErrorDetails(
            message=failure.message, type=failure.kind, param=None, code=failure.status
        )
        return OpenAiError(error=error, error_type=failure.kind)

    def _classify(self, error: RequestError) -> Failure:
        if isinstance(error, ContextOverflowError):
            # LiteLLM and other clients recognise an overflow by these words of OpenAI's.
            phrase = f"This model's maximum context length is {error.context_length} tokens."
            return Failure(422, "validation", f"Input validation error: {error}. {phrase}")
        if isinstance(error, AdapterNotFoundError):
            return Failure(404, "not_found", f"Model not found: {error}")
        return super()._classify(error)
