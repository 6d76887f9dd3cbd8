"""Turns a sequence's sampling parameters into the metadata from which a back end samples each token.

To add a parameter, give it one name in SamplingParams (the router's and shard.proto's) and SamplingMetadata,
and implement it in the reference, C++ and GPU samplers. tests/server/runner/test_sampling_fields.py fails if
these disagree.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.interface import NOT_FINITE, Backend, SamplerOutput, SamplingMetadata
from lorikeet_proto.shard_pb2 import SamplingParams

SCORED_AT_ONCE = 64  # rows of a prompt's logits; 64 MiB for the largest vocabularies

_WATERMARK_KEY = 15485863  # transformers' default
_LARGEST_BIAS = 1e30  # keeps a score finite
_MASK = 2**64 - 1
_COPIED = [name for name in SamplingMetadata._fields if name in SamplingParams.DESCRIPTOR.fields_by_name]


class Sampler:
    """One sequence's sampling. It depends only on the tokens so far, so drafts and restarts need no care."""

    def __init__(self, sampling: SamplingParams, prompt_length: int, vocab_size: int) -> None:
        self.top_n = min(sampling.top_n, vocab_size)
        self._seed, self._penalize_prompt = sampling.seed, sampling.penalize_prompt
        self._prompt_length, self._vocab_size = prompt_length, vocab_size
        self._gamma = sampling.watermark.gamma if sampling.HasField("watermark") else None
        biases = dict(zip(sampling.biased_ids, sampling.biases, strict=True))
        self._fixed = fixed = SamplingMetadata(
            **{name: getattr(sampling, name) for name in _COPIED}
        )._replace(
            counted_from=0 if sampling.penalize_prompt else prompt_length,
            top_n=self.top_n,
            typical_p=sampling.typical_p if sampling.HasField("typical_p") else 1,
            green_bias=sampling.watermark.delta,
            biased_ids=tuple(biases),
            biases=tuple(min(max(bias, -_LARGEST_BIAS), _LARGEST_BIAS) for bias in biases.values()),
            mask=sampling.mask if sampling.HasField("mask") else None,
        )
        penalties = (fixed.repetition_penalty, fixed.frequency_penalty, fixed.presence_penalty)
        self._penalized = penalties != (1, 0, 0)
        self._min_length, self._stop_token_ids = (
            prompt_length + sampling.min_tokens,
            list(sampling.all_stop_token_ids),
        )
        self._bad_words = defaultdict[int, list[list[int]]](list)  # by their last token but one
        for word in sampling.bad_words:
            self._bad_words[word.tokens[-2]].append(list(word.tokens))

    def metadata(self, tokens: list[int], grammar_mask: bytes | None = None) -> SamplingMetadata:
        """The metadata for the token that follows `tokens`."""
        params = self._fixed
        if params.temperature > 0:
            params = params._replace(draw=uniform(self._seed, len(tokens)))
        if self._gamma is not None:
            params = params._replace(green_list=green_list(tokens[-1], self._vocab_size, self._gamma))
        if (banned := self._banned(tokens)) or grammar_mask is not None:
            params = params._replace(mask=self._mask(grammar_mask, banned))
        if not self._penalized:
            return params
        frequency_penalty = params.frequency_penalty / (len(tokens) if self._penalize_prompt else 1)
        return params._replace(history=tokens, frequency_penalty=frequency_penalty)

    def _banned(self, tokens: list[int]) -> list[int]:
        """The tokens that would end the answer too early, or complete a bad word that began within it."""
        banned = self._stop_token_ids if len(tokens) < self._min_length else []
        if words := self._bad_words.get(tokens[-1]):
            answer = tokens[self._prompt_length :]
            return banned + [word[-1] for word in words if answer[1 - len(word) :] == word[:-1]]
        return banned

    def _mask(self, grammar_mask: bytes | None, banned: list[int]) -> bytes:
        masks = [mask for mask in (self._fixed.mask, grammar_mask) if mask is not None]
        size = min(map(len, masks), default=-(-self._vocab_size // 8))
        allowed = np.full(size, 0xFF, np.uint8)
        for mask in masks:
            allowed &= np.frombuffer(mask, np.uint8, size)
        for token in banned:
            if token // 8 < size:
                allowed[token // 8] &= 0xFF ^ 1 << token % 8
        return allowed.tobytes()


def within_vocabularies(logits: Tensor, sizes: list[int]) -> Tensor:
    """Mask each row past its own vocabulary. The head is padded, and adapters add or drop tokens."""
    logits, first = logits[:, : max(sizes, default=None)], 0
    for size, rows in itertools.groupby(sizes):
        end = first + len(list(rows))
        if size < logits.shape[1]:
            logits[first:end, size:] = -math.inf
        first = end
    return logits


def score(
    backend: Backend[Any, Any], logits: Tensor, tokens: Sequence[int], top_n: int
) -> list[SamplerOutput]:
    """The raw logprob of a given token in each row."""
    greedy = backend.sample(logits, [SamplingMetadata(top_n=top_n)] * len(tokens))
    rows = list(range(len(tokens)))
    # Two tokens' logprobs differ by as much as their logits.
    gaps = logits[rows, list(tokens)] - logits[rows, [each.token for each in greedy]]
    return [
        each if each.token == NOT_FINITE else each._replace(token=token, logprob=each.logprob + gap)
        for each, token, gap in zip(greedy, tokens, gaps.tolist(), strict=True)
    ]


def score_with_ranks(
    backend: Backend[Any, Any], logits: Tensor, tokens: Sequence[int], top_n: int
) -> list[tuple[SamplerOutput, int]]:
    """Like `score`, with each token's rank, which is 1 for the likeliest."""
    own = logits[list(range(len(tokens))), list(tokens)]
    ranks = ((logits > own[:, None]).sum(dim=1) + 1).tolist()
    return list(zip(score(backend, logits, tokens, top_n), ranks, strict=True))


@lru_cache(1024)  # a few common tokens make up most of a text; 32 MiB for the largest vocabularies
def green_list(last_token: int, vocab_size: int, gamma: float) -> bytes:
    """The set that transformers' WatermarkDetector expects after a token, with `lefthash` on a CPU."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * last_token)
    green = np.zeros(vocab_size, bool)
    green[torch.randperm(vocab_size, generator=generator)[: int(vocab_size * gamma)].numpy()] = True
    return np.packbits(green, bitorder="little").tobytes()


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that a recomputed sequence draws the same."""
    # Mixing the seed first keeps the streams of neighbouring seeds apart.
    return (_mix(_mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
