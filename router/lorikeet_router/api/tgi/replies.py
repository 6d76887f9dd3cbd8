"""What the native routes answer: the fields of both LoRAX and TGI, so that either's client reads them."""

from typing import NotRequired

from typing_extensions import TypedDict  # pydantic, which describes these, needs it before Python 3.12

from lorikeet_router.api.tgi.body import Parameters
from lorikeet_router.pipeline.generation import Generation, Output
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


def result(samples: list[Output], parameters: Parameters, prefix: str) -> Result:
    """Describe a prompt's samples, of which the first is the best."""
    best, *losers = samples
    if not parameters.wants_details:
        return {"generated_text": prefix + best.text}
    prefill = prefill_tokens(best.generation) if parameters.decoder_input_details else []
    details: Details = {  # mypy misses that a key is optional
        **_token_details(best, prefill, parameters),  # type: ignore[typeddict-item]
        "prompt_tokens": len(best.generation.prompt),
        "skipped_tokens": 0,
    }
    if losers:
        details["best_of_sequences"] = [
            {"generated_text": prefix + loser.text, **_token_details(loser, prefill, parameters)}
            for loser in losers
        ]
    return {"generated_text": prefix + best.text, "details": details}


class EventWriter:
    """Turns each token of a sequence into a stream's event."""

    def __init__(self, generation: Generation, parameters: Parameters, prefix: str) -> None:
        self._generation = generation
        self._parameters = parameters
        self._pieces = [prefix]

    def write(self, token: Token) -> StreamEvent:
        generation, parameters = self._generation, self._parameters
        self._pieces.append(token.text)
        event: StreamEvent = {
            "index": generation.generated_tokens,
            "token": generated_token(generation.tokenizer, token, parameters.return_k_alternatives),
            "generated_text": None,
            "details": None,
        }
        if parameters.top_n_tokens:
            event["top_tokens"] = top_tokens(generation.tokenizer, token, parameters.top_n_tokens)
        if token.finish is not None:
            event["generated_text"] = "".join(self._pieces)
            if parameters.wants_details:
                count = len(generation.prompt)
                event["details"] = {**ending(generation), "prompt_tokens": count, "input_length": count}
        return event


def _token_details(output: Output, prefill: list[PrefillToken], parameters: Parameters) -> TokenDetails:
    tokenizer, tokens = output.generation.tokenizer, output.tokens
    details: TokenDetails = {  # mypy misses that a key is optional
        **ending(output.generation),  # type: ignore[typeddict-item]
        "prefill": prefill,
        "tokens": [generated_token(tokenizer, token, parameters.return_k_alternatives) for token in tokens],
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = [top_tokens(tokenizer, token, parameters.top_n_tokens) for token in tokens]
    return details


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
