"""Anthropic's shape for errors, and its header for the key."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from typing_extensions import TypedDict

from lorikeet_router.api.http.errors import Failure
from lorikeet_router.api.openai.dialect import OpenAiDialect
from lorikeet_router.errors import ContextOverflowError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicErrorDetails(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetails


class AnthropicDialect(OpenAiDialect):
    prefix = "/v1/messages"
    error_schema = AnthropicError
    error_event = "error"

    def authorization(self, headers: Mapping[str, str]) -> str:
        return headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"

    def error_body(self, failure: Failure) -> AnthropicError:
        kind = _TYPES.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    def _classify(self, error: RequestError) -> Failure:
        if isinstance(error, ContextOverflowError):
            # Coding agents and LiteLLM recognise an overflow by these words of Anthropic's.
            return Failure(400, "validation", f"prompt is too long: {error}")
        failure = super()._classify(error)
        return replace(failure, status=400) if failure.status == 422 else failure
