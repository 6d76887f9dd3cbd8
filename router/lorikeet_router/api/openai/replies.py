"""The shapes of OpenAI's replies. The routes build them piece by piece, and a test holds them to these."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str


FinishReason = Literal["length", "stop", "tool_calls", "abort"]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


# For each token of the prompt, the candidates by id, with the actual token first. The first item is null.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


class _Choice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class CompletionLogprobs(TypedDict):
    """With `echo`, the prompt's first token has nulls."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Envelope):
    """A whole reply, or a stream's chunk. A chunk has `usage` only if `stream_options` asks for it."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[Usage | None]


class ChatTopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatLogprob(ChatTopLogprob):
    top_logprobs: list[ChatTopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class _Thoughts(TypedDict):
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]


class AssistantMessage(_Thoughts):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall] | None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: NotRequired[PromptLogprobs]


class CalledFunctionPart(TypedDict):
    name: NotRequired[str | None]
    arguments: str


class ToolCallPart(TypedDict):
    """The first part of a call has its `id` and its name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunctionPart


class Delta(_Thoughts):
    """Only TGI's own client gets a call that isn't in a list."""

    role: NotRequired[Literal["assistant"]]
    content: str | None
    tool_calls: NotRequired[list[ToolCallPart] | ToolCallPart | None]


class ChunkChoice(_Choice):
    delta: Delta
    logprobs: ChatLogprobs | None


class ChatChunk(Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]
    usage: NotRequired[Usage | None]
