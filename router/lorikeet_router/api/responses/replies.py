"""The shapes of the Responses API's replies."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from lorikeet_router.api.openai.replies import ChatLogprob

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[None]
    logprobs: list[ChatLogprob]


class _Item(TypedDict):
    id: str
    status: Status


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[None]
    content: list[ReasoningText]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: str


OutputItem = ReasoningItem | MessageItem | FunctionCallItem


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseReply(TypedDict):
    """The fields from `instructions` on repeat the request."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: Literal[False]
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    temperature: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_p: float


class ResponseEvent(TypedDict):
    """The event's name is its `type`, which decides what other fields it has."""

    type: str
    sequence_number: int
    response: NotRequired[ResponseReply]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[ReasoningText | OutputText]
    delta: NotRequired[str]
    text: NotRequired[str]
    arguments: NotRequired[str]
    logprobs: NotRequired[list[ChatLogprob]]
