"""What the client returns, and how each is read from a reply."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str
    logprob: float
    special: bool
    top: list["Token"]  # the likeliest tokens at this position, with `top_n_tokens`


@dataclass(frozen=True, slots=True)
class PromptToken:
    id: int
    text: str
    logprob: float | None  # None for the first token


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    generated_tokens: int


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    usage: Usage
    seed: int | None  # None for greedy decoding
    tokens: list[Token] = field(repr=False)
    prompt: list[PromptToken] = field(repr=False)  # filled if `prompt_logprobs` is set


@dataclass(frozen=True, slots=True)
class Chunk:
    """One token of a stream. Only the last has `finish_reason`, `usage` and `seed`."""

    text: str  # the text that this token adds, which is empty for a special token
    token: Token
    finish_reason: Literal["length", "eos_token", "stop_sequence"] | None = None
    usage: Usage | None = None
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class ChatAnswer:
    text: str
    finish_reason: Literal["length", "stop"]
    usage: Usage

    @property
    def message(self) -> dict[str, str]:
        """The answer as a message, to append to the conversation."""
        return {"role": "assistant", "content": self.text}


@dataclass(frozen=True, slots=True)
class ChatChunk:
    """One piece of a streamed chat answer. Only the last has `finish_reason` and `usage`."""

    text: str
    finish_reason: Literal["length", "stop"] | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """A token, and the characters `start:stop` that it stands for."""

    id: int
    text: str
    piece: str  # as the vocabulary spells it
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    id: str
    source: Literal["local", "hub", "s3"]
    version: str
    blend: str | None
    tier: Literal["device", "host", "disk"]
    rank: int
    size_bytes: int
    changes: list[str]
    labels: list[str]  # the labels of its classification head, if it has one
    running: int
    requests: int
    last_used: int | None  # Unix time
    pinned: bool = False
    merged_adapters: dict[str, Any] | None = None  # a blend's ids, weights and strategy
    frozen: bool = False


@dataclass(frozen=True, slots=True)
class UploadedAdapter:
    id: str
    version: str
    files: list[str]  # the names of those that were stored


@dataclass(frozen=True, slots=True)
class AvailableAdapters:
    ids: list[str]
    truncated: bool  # whether the roots may hold more


@dataclass(frozen=True, slots=True)
class ServerInfo:
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    quantize: str | None  # as in "int8" or "int4 from gptq"
    kernels: str
    version: str
    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    max_client_batch_size: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int


def read(kind: type[T], reply: Any) -> T:
    """Fill a dataclass from the reply's fields of the same names, ignoring those that it lacks."""
    # A field with a default is one that an older server doesn't send.
    sent = [each.name for each in fields(kind) if each.default is MISSING or each.name in reply]  # type: ignore[arg-type]
    return kind(**{name: reply[name] for name in sent})


def read_all(kind: type[T], replies: Any) -> list[T]:
    return [read(kind, reply) for reply in replies]


def read_answer(reply: Any) -> Answer:
    details = reply["details"]
    tops = details.get("top_tokens") or [[]] * len(details["tokens"])
    return Answer(
        reply["generated_text"],
        details["finish_reason"],
        read(Usage, details),
        details["seed"],
        [_token(token, top) for token, top in zip(details["tokens"], tops, strict=True)],
        read_all(PromptToken, details["prefill"]),
    )


def read_chunk(event: Any) -> Chunk:
    token = _token(event["token"], event.get("top_tokens", []))
    text = "" if token.special else token.text
    if (details := event["details"]) is None:
        return Chunk(text, token)
    return Chunk(text, token, details["finish_reason"], read(Usage, details), details["seed"])


def read_chat_answer(reply: Any) -> ChatAnswer:
    (choice,) = reply["choices"]
    return ChatAnswer(choice["message"]["content"] or "", choice["finish_reason"], _chat_usage(reply))


class ChatChunkReader:
    """Parses a chat stream, and merges the usage event at its end into the last token's chunk."""

    def __init__(self) -> None:
        self._last = ChatChunk("")

    def __call__(self, event: Any) -> ChatChunk | None:
        if not event["choices"]:
            return ChatChunk(self._last.text, self._last.finish_reason, _chat_usage(event))
        (choice,) = event["choices"]
        self._last = ChatChunk(choice["delta"].get("content") or "", choice["finish_reason"])
        return None if self._last.finish_reason else self._last


def _token(token: Any, top: Any) -> Token:
    others = [_token(other, []) for other in top]
    return Token(token["id"], token["text"], token["logprob"], token["special"], others)


def _chat_usage(reply: Any) -> Usage:
    return Usage(reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"])
