"""What the native routes answer: the fields of both LoRAX and TGI, so that either's client reads them."""

from typing import NotRequired

from typing_extensions import TypedDict  # pydantic, which describes these, needs it before Python 3.12

from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import FinishReason, Token
from lorikeet_router.text.tokenizer import Tokenizer


class TopToken(TypedDict):
    """One of the likeliest tokens at a position."""

    id: int
    text: str
    logprob: float
    special: bool


class GeneratedToken(TopToken):
    """The `text` of those that aren't `special` joins to the answer."""

    skipped: bool
    alternative_tokens: NotRequired[list[TopToken]]


class PrefillToken(TypedDict):
    """A token of the prompt. The first has no logprob."""

    id: int
    text: str
    logprob: float | None


class Ending(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None


class TokenDetails(Ending):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[list[list[TopToken]]]


class BestOfSequence(TokenDetails):
    """An answer that lost."""

    generated_text: str


class Details(TokenDetails):
    """`seed` is null if the answer is greedy."""

    prompt_tokens: int
    skipped_tokens: int
    best_of_sequences: NotRequired[list[BestOfSequence]]


class Result(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(Ending):
    """`prompt_tokens` and `input_length` are the same number."""

    prompt_tokens: int
    input_length: int


class StreamEvent(TypedDict):
    """`index` counts from 1. `generated_text` and `details` are null before the last event."""

    index: int
    token: GeneratedToken
    top_tokens: NotRequired[list[TopToken]]
    generated_text: str | None
    details: StreamDetails | None


def generated_token(tokenizer: Tokenizer, token: Token, alternatives: int) -> GeneratedToken:
    shown: GeneratedToken = {
        "id": token.id,
        "text": tokenizer.label(token.id) if token.special else token.text,
        "logprob": token.logprob,
        "special": token.special,
        "skipped": False,
    }
    if alternatives:
        shown["alternative_tokens"] = top_tokens(tokenizer, token, alternatives)
    return shown


def top_tokens(tokenizer: Tokenizer, token: Token, count: int) -> list[TopToken]:
    return [
        {
            "id": token_id,
            "text": tokenizer.label(token_id),
            "logprob": logprob,
            "special": tokenizer.is_special(token_id),
        }
        for token_id, logprob in token.top[:count]
    ]


def prefill_tokens(generation: Generation) -> list[PrefillToken]:
    logprobs = [None, *(each.logprob for each in generation.prompt_logprobs)]
    return [
        {"id": token_id, "text": generation.tokenizer.label(token_id), "logprob": logprob}
        for token_id, logprob in zip(generation.prompt, logprobs, strict=True)
    ]


def ending(generation: Generation) -> Ending:
    assert generation.finish is not None
    return {
        "finish_reason": generation.finish,
        "generated_tokens": generation.generated_tokens,
        "seed": generation.seed,
    }
