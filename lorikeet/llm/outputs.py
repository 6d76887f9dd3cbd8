"""What `LLM`'s methods return, with the names and fields of vLLM's classes."""

from dataclasses import dataclass

from lorikeet.llm.inputs import LoRARequest
from lorikeet_router.engine.interface import SampledToken
from lorikeet_router.pipeline.generation import Output
from lorikeet_router.pipeline.request import Token
from lorikeet_router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a generated token beyond the likeliest that were asked for
    decoded_token: str


@dataclass
class CompletionOutput:
    """One answer to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None  # by token id, for each position
    finish_reason: str  # "stop" or "length"
    stop_reason: int | str | None  # the stop string or stop token that ended it
    lora_request: LoRARequest | None

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    """A prompt with its answers."""

    request_id: str
    prompt: str | None  # None if it came as token ids; for a chat, the rendered template
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    lora_request: LoRARequest | None
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    finished: bool = True


@dataclass
class ClassificationOutput:
    probs: list[float]
    labels: list[str]  # in the order of `probs`

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ClassificationRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: ClassificationOutput
    finished: bool = True


def completion_output(
    index: int, output: Output, top: int | None, lora: LoRARequest | None
) -> CompletionOutput:
    generation, tokens = output
    return CompletionOutput(
        index=index,
        text=output.text,
        token_ids=[token.id for token in tokens],
        cumulative_logprob=sum(token.logprob for token in tokens),
        logprobs=None if top is None else [logprobs_at(one, top, generation.tokenizer) for one in tokens],
        finish_reason="length" if generation.finish == "length" else "stop",
        stop_reason=generation.stop_reason,
        lora_request=lora,
    )


def logprobs_at(token: SampledToken | Token, top: int, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """Return one position's logprobs: its own token's first, as in vLLM, and then the `top` likeliest."""
    own_rank = token.rank if isinstance(token, SampledToken) else None
    logprobs = {token.id: Logprob(token.logprob, own_rank, tokenizer.label(token.id))}
    for rank, (token_id, logprob) in enumerate(token.top[:top], start=1):
        logprobs[token_id] = Logprob(logprob, rank, tokenizer.label(token_id))
    return logprobs
