"""Samples a sequence's next token from its logits.

The order is that of transformers: bias, penalties, mask, temperature, top-k, top-p, typical-p, watermark.
The logprobs that are reported are the model's own, before all of these.

To add a parameter, give it one name in SamplingParams (the router's and shard.proto's) and SamplingMetadata,
and implement it in the reference and GPU samplers. The cpu back end uses the reference for it until the C++
sampler lists it too. tests/server/runner/test_sampling_fields.py fails if these disagree.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, SamplerOutput, SamplingMetadata
from lorikeet_proto.shard_pb2 import SamplingParams

SCORED_AT_ONCE = 64  # rows of a prompt's logits; 64 MiB for the largest vocabularies
NOT_FINITE, NONE_ALLOWED = -1, -2  # in place of a token

_WATERMARK_KEY = 15485863  # transformers' default
_LARGEST_BIAS = 1e30  # keeps a score finite
_MASK = 2**64 - 1
_COPIED = [name for name in SamplingMetadata._fields if name in SamplingParams.DESCRIPTOR.fields_by_name]


class LogitsEdit(NamedTuple):
    """A logit bias and a grammar's mask, applied to a copy of a row's logits before it is sampled."""

    bias: tuple[Tensor, Tensor] | None  # ids, and what is added to their logits
    mask: bytes | None


class Sampler:
    """Turns one sequence's sampling parameters into the sampling metadata for each of its tokens."""

    def __init__(self, sampling: SamplingParams, prompt_length: int, vocab_size: int) -> None:
        self.top_n = min(sampling.top_n, vocab_size)
        self._seed, self._penalize_prompt = sampling.seed, sampling.penalize_prompt
        self._vocab_size = vocab_size
        self._gamma = sampling.watermark.gamma if sampling.HasField("watermark") else None
        self._fixed = fixed = SamplingMetadata(
            **{name: getattr(sampling, name) for name in _COPIED}
        )._replace(
            counted_from=0 if sampling.penalize_prompt else prompt_length,
            top_n=self.top_n,
            typical_p=sampling.typical_p if sampling.HasField("typical_p") and sampling.temperature else 1,
            green_bias=sampling.watermark.delta,
        )
        penalties = (fixed.repetition_penalty, fixed.frequency_penalty, fixed.presence_penalty)
        self._penalized = penalties != (1, 0, 0)
        self._bias = None
        if biases := dict(zip(sampling.biased_ids, sampling.biases, strict=True)):
            values = torch.tensor(list(biases.values())).clamp(-_LARGEST_BIAS, _LARGEST_BIAS)
            self._bias = torch.tensor(list(biases)), values
        # The C++ sampler has neither the watermark nor typical-p, but it should still give the logprobs.
        self._one_pass = self._bias is None and self._gamma is None and fixed.typical_p >= 1

    def metadata(self, tokens: Sequence[int]) -> SamplingMetadata:
        """The metadata for the token that follows `tokens`."""
        params = self._fixed
        if params.temperature > 0:
            params = params._replace(draw=uniform(self._seed, len(tokens)))
        if self._gamma is not None:
            params = params._replace(green_list=green_list(tokens[-1], self._vocab_size, self._gamma))
        if not self._penalized:
            return params
        frequency_penalty = params.frequency_penalty / (len(tokens) if self._penalize_prompt else 1)
        return params._replace(history=tokens, frequency_penalty=frequency_penalty)

    def edit(self, mask: bytes | None) -> LogitsEdit | None:
        """The edit for the next token, or None if one pass of the back end's sampler is enough."""
        return None if self._one_pass and mask is None else LogitsEdit(self._bias, mask)


def sample(
    backend: Backend[Any, Any],
    logits: Tensor,
    metadata: Sequence[SamplingMetadata],
    edits: Mapping[int, LogitsEdit],
) -> list[SamplerOutput]:
    """Sample each row. A row in `edits` takes two passes: raw for its logprobs, and edited for its token."""
    if not edits:
        return backend.sample(logits, metadata)
    outputs = backend.sample(
        logits,
        [SamplingMetadata(top_n=each.top_n) if row in edits else each for row, each in enumerate(metadata)],
    )
    rows = list(edits)
    scores = _edited(logits[rows], list(edits.values()))
    tokens = [
        each.token for each in backend.sample(scores, [metadata[row]._replace(top_n=0) for row in rows])
    ]
    for row, each in zip(
        rows, _with_tokens(logits, rows, [outputs[row] for row in rows], tokens), strict=True
    ):
        outputs[row] = each
    return outputs


def score(
    backend: Backend[Any, Any], logits: Tensor, tokens: Sequence[int], top_n: int
) -> list[SamplerOutput]:
    """The logprob of a given token in each row, as if it had been sampled."""
    greedy = backend.sample(logits, [SamplingMetadata(top_n=top_n)] * len(tokens))
    return _with_tokens(logits, range(len(tokens)), greedy, tokens)


def _with_tokens(
    logits: Tensor, rows: Sequence[int], greedy: list[SamplerOutput], tokens: Sequence[int]
) -> list[SamplerOutput]:
    """Swap other tokens into greedy outputs. Two tokens' logprobs differ by as much as their logits."""
    own, best = logits[list(rows), list(tokens)], logits[list(rows), [each.token for each in greedy]]
    return [
        each
        if each.token == NOT_FINITE
        else each._replace(token=NONE_ALLOWED if token < 0 else token, logprob=each.logprob + gap)
        for each, token, gap in zip(greedy, tokens, (own - best).tolist(), strict=True)
    ]


def _edited(scores: Tensor, edits: list[LogitsEdit]) -> Tensor:
    for row, (bias, mask) in zip(scores, edits, strict=True):
        if bias is not None:
            row.index_add_(0, *(each.to(row.device) for each in bias))
        if mask is not None:  # the ids past its end, which no tokenizer has, aren't allowed
            allowed = np.unpackbits(np.frombuffer(mask or b"\0", np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(torch.from_numpy(allowed == 0).to(row.device), -math.inf)
    return scores


def green_list(last_token: int, vocab_size: int, gamma: float) -> Tensor:
    """The ids that transformers' WatermarkDetector expects after a token, with `lefthash` on a CPU."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * last_token)
    return torch.randperm(vocab_size, generator=generator)[: int(vocab_size * gamma)]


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
