"""Samples one row of logits, applying the parameters in vLLM's order."""

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.interface import NONE_ALLOWED, NOT_FINITE, SamplerOutput, SamplingMetadata

SCORE_LIMIT = 1e38  # an extreme penalty must not make a score infinite
_FLOAT32 = torch.finfo(torch.float32)


def saturated(setting: float, lowest: float = _FLOAT32.min) -> float:
    """Clamp a setting to float32's range. A plain cast could give 0 or infinity, and then NaN scores."""
    return min(max(setting, lowest), _FLOAT32.max)


def _penalize(scores: Tensor, params: SamplingMetadata) -> Tensor:
    history = torch.tensor(params.history, dtype=torch.long)
    present = torch.bincount(history, minlength=len(scores)) > 0
    counts = torch.bincount(history[params.counted_from :], minlength=len(scores))
    penalty = saturated(params.repetition_penalty, _FLOAT32.tiny)
    frequency, presence = saturated(params.frequency_penalty), saturated(params.presence_penalty)
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty).clamp(-SCORE_LIMIT, SCORE_LIMIT)
    penalized -= counts * frequency + (counts > 0) * presence
    masked = scores == -torch.inf
    return torch.where(present & ~masked, penalized.clamp(-SCORE_LIMIT, SCORE_LIMIT), scores)


def _members(tokens: bytes, vocab_size: int) -> Tensor:
    bits = np.unpackbits(np.frombuffer(tokens or b"\0", np.uint8), count=vocab_size, bitorder="little")
    return torch.from_numpy(bits == 1)


def _edited(logits: Tensor, params: SamplingMetadata) -> Tensor:
    scores = logits.clone()
    scores[list(params.biased_ids)] += torch.tensor(params.biases)
    if params.mask is not None:
        scores[~_members(params.mask, len(scores))] = -torch.inf
    return _penalize(scores, params) if params.history else scores


def _keep_share(scores: Tensor, keys: Tensor, share: float) -> Tensor:
    """Keep the tokens with the highest keys, until they have this share of the probability."""
    order = torch.from_numpy(np.argsort(-keys.numpy()))  # several times as fast as torch's
    cumulative = scores[order].exp().cumsum(0)
    last = order[cumulative >= share * cumulative[-1]][0]
    return scores.where(keys >= keys[last], -torch.inf)


def _processed(scores: Tensor, params: SamplingMetadata) -> Tensor:
    """The logits of the distribution that is sampled, in float64. The highest is 0."""
    edited, scores = scores, (scores - scores.max()).double()
    if params.temperature > 0:
        scores /= saturated(params.temperature, _FLOAT32.tiny)
        scores[scores.exp() < params.min_p] = -torch.inf
        if 0 < params.top_k < len(scores):
            scores[edited < edited.topk(params.top_k).values[-1]] = -torch.inf
        if params.top_p < 1:
            scores = _keep_share(scores, scores.exp(), params.top_p)
        if params.typical_p < 1:  # it prefers the tokens whose surprise is nearest the entropy
            logprobs, shares = scores.log_softmax(0), scores.softmax(0)
            scores = _keep_share(scores, -(logprobs - shares.xlogy(shares).sum()).abs(), params.typical_p)
    if params.green_list is not None:
        scores[_members(params.green_list, len(scores))] += saturated(params.green_bias)
    return scores - scores.max()


def sample_row(logits: Tensor, params: SamplingMetadata) -> SamplerOutput:
    logprobs = logits.log_softmax(dim=0)
    if logprobs.isnan().any():
        return SamplerOutput(NOT_FINITE, 0.0, (), ())
    if (scores := _edited(logits, params)).max() == -torch.inf:
        return SamplerOutput(NONE_ALLOWED, 0.0, (), ())
    scores = _processed(scores, params)
    if params.temperature > 0:
        cumulative = scores.exp().cumsum(0)
        token = int((cumulative <= params.draw * cumulative[-1]).sum())
    else:
        token = int(scores.argmax())
    if params.processed_logprobs:
        logits, logprobs = scores, scores.log_softmax(dim=0).float()
    top = logits.argsort(descending=True, stable=True)[: params.top_n].tolist() if params.top_n else []
    return SamplerOutput(token, float(logprobs[token]), top, logprobs[top].tolist())
