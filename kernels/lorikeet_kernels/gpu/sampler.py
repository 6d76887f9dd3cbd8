"""Samples a batch's tokens on the device. Only the result comes back, in one transfer.

The host knows which rows use which parameters, so nothing here waits for the device before that transfer.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.interface import SamplerOutput, SamplingMetadata
from lorikeet_kernels.reference import SCORE_LIMIT, sample_row, saturated

_TINY = torch.finfo(torch.float32).tiny
_ROWS_AT_ONCE = 64  # a draw holds several float64 copies of its rows


def sample(logits: Tensor, metadata: Sequence[SamplingMetadata], device: Device) -> list[SamplerOutput]:
    if not metadata:
        device.wait()  # an answered step is a finished one, whose adapters may be freed
        return []
    logprobs = logits.log_softmax(dim=1)  # all NaN in a row that isn't finite
    scores = _penalized(logits, metadata, device) if any(params.history for params in metadata) else logits
    tokens = scores.argmax(dim=1)
    drawing = [row for row, params in enumerate(metadata) if params.temperature > 0]
    for first in range(0, len(drawing), _ROWS_AT_ONCE):
        rows = drawing[first : first + _ROWS_AT_ONCE]
        index = device.send(np.array(rows))
        tokens[index] = _draw(scores[index], [metadata[row] for row in rows], device)

    top_n = min(max(params.top_n for params in metadata), logits.shape[1])
    ids = torch.cat([tokens[:, None], _likeliest(logits, metadata, top_n, device)], dim=1)
    results = torch.cat([ids.double(), logprobs.gather(1, ids).double()], dim=1).tolist()
    return [
        _output(result, min(params.top_n, top_n))
        if params[11:] == SamplingMetadata()[11:]
        else sample_row(row.cpu(), params)
        for row, result, params in zip(logits, results, metadata, strict=True)
    ]


def _output(result: list[float], top_n: int) -> SamplerOutput:
    ids, logprobs = result[: len(result) // 2], result[len(result) // 2 :]
    if math.isnan(logprobs[0]):
        return SamplerOutput(-1, 0.0, (), ())
    return SamplerOutput(int(ids[0]), logprobs[0], [*map(int, ids[1 : 1 + top_n])], logprobs[1 : 1 + top_n])


def _likeliest(logits: Tensor, metadata: Sequence[SamplingMetadata], count: int, device: Device) -> Tensor:
    ids = logits.new_zeros(len(logits), count, dtype=torch.int64)
    if count:
        index = device.send(np.array([row for row, params in enumerate(metadata) if params.top_n]))
        # topk would be quicker, but 16-bit logits often tie, and it orders ties as it likes.
        ids[index] = logits[index].argsort(dim=1, descending=True, stable=True)[:, :count]
    return ids


def _penalized(logits: Tensor, metadata: Sequence[SamplingMetadata], device: Device) -> Tensor:
    entries = []  # for each token of each history: its place in the logits, its divisor, its penalty
    for row, params in enumerate(metadata):
        if params.history:
            tokens, which = np.unique(np.array(params.history), return_inverse=True)
            counts = np.bincount(which[params.counted_from :], minlength=len(tokens))
            loss = counts * saturated(params.frequency_penalty) + (counts > 0) * saturated(
                params.presence_penalty
            )
            divisor = np.full(len(tokens), saturated(params.repetition_penalty, _TINY))
            entries.append(np.stack([row * logits.shape[1] + tokens, divisor, loss]))
    places, divisors, losses = device.send(np.concatenate(entries, axis=1))
    scores, index = logits.clone(memory_format=torch.contiguous_format), places.long()
    old = scores.view(-1)[index]
    new = torch.where(old < 0, old * divisors.float(), old / divisors.float()).clamp(
        -SCORE_LIMIT, SCORE_LIMIT
    )
    new = (new - losses.float()).clamp(-SCORE_LIMIT, SCORE_LIMIT)
    scores.view(-1)[index] = new.where(old != -math.inf, old)  # a masked token stays masked
    return scores


def _typical(mass: Tensor, wanted: Tensor) -> Tensor:
    shares = mass / mass.sum(dim=1, keepdim=True)
    distances = (shares.log() - shares.xlogy(shares).sum(dim=1, keepdim=True)).abs()
    ascending, order = distances.sort(dim=1)
    last = (shares.gather(1, order).cumsum(dim=1) < wanted).sum(dim=1, keepdim=True)
    return mass * ((distances <= ascending.gather(1, last.clamp(max=mass.shape[1] - 1))) | (wanted >= 1))


def _draw(scores: Tensor, metadata: Sequence[SamplingMetadata], device: Device) -> Tensor:
    vocab = scores.shape[1]
    settings = [
        (saturated(each.temperature, _TINY), min(each.top_k or vocab, vocab), each.top_p, each.draw)
        for each in metadata
    ]
    temperature, top_k, top_p, draw = device.send(np.array(settings, np.float64)).T[..., None]
    mass = ((scores - scores.amax(dim=1, keepdim=True)).double() / temperature).exp()
    if any(0 < params.top_k < vocab or params.top_p < 1 for params in metadata):
        descending, order = scores.sort(dim=1, descending=True)
        mass = mass * (scores >= descending.gather(1, top_k.long() - 1))
        ordered = mass.gather(1, order)
        running = ordered.cumsum(dim=1)
        last = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True).clamp(max=vocab - 1)
        mass = mass * ((mass >= ordered.gather(1, last)) | (top_p >= 1))
    if any(params.typical_p < 1 for params in metadata):
        mass = _typical(mass, device.send(np.array([[each.typical_p] for each in metadata], np.float64)))
    # A parallel sum can step up by a rounding where the mass is 0, so those tokens are masked out.
    running = mass.cumsum(dim=1) * (mass > 0)
    return torch.gt(running, draw * running.amax(dim=1, keepdim=True)).byte().argmax(dim=1)
