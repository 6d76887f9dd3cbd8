"""Checks a request's sampling fields against the vocabulary, and turns them into the engine's parameters."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lorikeet_router.engine.interface import LogprobsMode, SamplingParams
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import Request
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.concurrency import yield_to_loop

_MOST_BAD_TOKENS = 16384  # of all spellings; each sample's sequence carries them to the shard


async def sampling_params(
    request: Request, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int], mode: LogprobsMode
) -> SamplingParams:
    """Build the parameters that all of a request's samples share. `mode` is the server's default."""
    sampling, allowed_ids = request.sampling, request.allowed_token_ids
    check_ids("logit_bias", dict(sampling.logit_bias), vocab_size)
    check_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    check_ids("allowed_token_ids", allowed_ids or (), vocab_size)
    # As in vLLM, `min_tokens` bans the model's end tokens also under `ignore_eos`.
    ends = eos_token_ids | request.stop_token_ids if sampling.min_tokens else ()
    stop_ids = sorted(token for token in ends if token < vocab_size)
    words = [word for word in await _tokenized(request.bad_words, tokenizer) if max(word) < vocab_size]

    banned = [word[0] for word in words if len(word) == 1]
    has_bans = allowed_ids is not None or banned or stop_ids
    return replace(
        sampling,
        top_n=max(sampling.top_n, request.prompt_top_n),
        top_k=min(sampling.top_k, vocab_size),
        all_stop_token_ids=tuple(stop_ids),
        mask=_mask(allowed_ids, banned, stop_ids, vocab_size) if has_bans else None,
        bad_words=tuple(word for word in words if len(word) > 1),
        processed_logprobs=(request.logprobs_mode or mode) == "processed_logprobs",
    )


def _mask(
    allowed_ids: Iterable[int] | None, banned: list[int], stop_ids: list[int], vocab_size: int
) -> bytes | None:
    """The tokens that may be sampled, or None if all may. Some must be left while `stop_ids` are banned."""
    allowed = np.full(vocab_size, allowed_ids is None)
    allowed[list(allowed_ids or ())] = True
    allowed[banned] = False
    if (count := np.count_nonzero(allowed)) == np.count_nonzero(allowed[stop_ids]):
        cause = (
            "`min_tokens` bans the end tokens, which are all that" if count else "`bad_words` bans all that"
        )
        raise InvalidRequestError(f"{cause} `allowed_token_ids` allows; allow more tokens")
    return None if count == vocab_size else np.packbits(allowed, bitorder="little").tobytes()


def check_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    if (highest := max(ids, default=0)) >= vocab_size:
        raise InvalidRequestError(
            f"`{field}` has the token id {highest}, but the model's ids are 0 to {vocab_size - 1}"
        )


async def _tokenized(words: Iterable[str], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Each word's tokens, as it is spelled at the start of a text and after a space."""
    spellings = [space + (word.lstrip(" ") or word) for word in words for space in ("", " ")]
    encoded = {tuple(tokenizer.encode(text, False)) async for text in yield_to_loop(spellings)}
    if (count := sum(map(len, encoded))) > _MOST_BAD_TOKENS:
        raise InvalidRequestError(
            f"`bad_words` may have at most {_MOST_BAD_TOKENS} tokens, with and without their leading spaces, "
            f"and has {count}; send fewer or shorter words"
        )
    return sorted(encoded - {()})
