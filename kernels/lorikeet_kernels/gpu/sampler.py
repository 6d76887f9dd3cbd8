"""The host's side of the fused sampler: one copy to the device, one launch, and one copy back.

Settings that last for a sequence stay on the device, and are sent again only where they change.
"""

from array import array
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.gpu.device import Device
from lorikeet_kernels.gpu.kernels.sampling import HEADER_WORDS, SETTINGS, sample
from lorikeet_kernels.gpu.persistent import SyncedTable
from lorikeet_kernels.interface import PendingSamples, SamplerOutput, SamplingMetadata
from lorikeet_kernels.reference import saturated

_FLOAT32 = np.finfo(np.float32)
_settings_of = attrgetter(*SETTINGS)


class GpuSampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._settings = SyncedTable(device)

    def enqueue(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> PendingSamples:
        """Sample each row behind the work so far, without waiting for the device."""
        if not metadata:  # an answered step is still a finished one, whose blocks may be reused
            wait = self._device.record_event()
            return PendingSamples(logits.new_empty(0, dtype=torch.int64), lambda: wait() or [])
        counts = [min(params.top_n, logits.shape[1]) for params in metadata]
        settings, data = self._settings.update(_settings(metadata)), self._device.send(_step_data(metadata))
        tokens, results = sample(logits, settings, data, max(counts))
        received = self._device.receive(results)

        def read() -> list[SamplerOutput]:
            return [
                SamplerOutput(int(ids[0]), logprobs[0], [*map(int, ids[1 : 1 + n])], logprobs[1 : 1 + n])
                for (ids, logprobs), n in zip(received().tolist(), counts, strict=True)
            ]

        return PendingSamples(tokens, read)


def _float32(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """A plain cast could give 0 or infinity, and then NaN scores."""
    return values.clip(np.where(values > 0, _FLOAT32.tiny, _FLOAT32.min), _FLOAT32.max).astype(np.float32)


def _settings(metadata: Sequence[SamplingMetadata]) -> NDArray[np.float32]:
    return _float32(np.array([*map(_settings_of, metadata)], np.float64))


def _step_data(metadata: Sequence[SamplingMetadata]) -> NDArray[np.int32]:
    """What changes with every token, in the layout that kernels/sampling.py describes."""
    headers = np.zeros((len(metadata), HEADER_WORDS), np.int32)
    headers[:, 0] = np.array([params.draw for params in metadata], np.float32).view(np.int32)
    pieces, start = [headers.reshape(-1)], headers.size
    for row, params in enumerate(metadata):
        parts = (
            None if params.mask is None else _words(params.mask),
            None if params.green_list is None else _words(params.green_list),
            _pairs(np.array(params.biased_ids), np.array(params.biases)) if params.biased_ids else None,
            _penalties(params) if params.history else None,
        )
        for at, part in enumerate(parts):
            if part is not None:
                headers[row, 1 + 2 * at : 3 + 2 * at] = start, len(part)
                pieces.append(part)
                start += len(part)
    return np.concatenate(pieces)


def _words(tokens: bytes) -> NDArray[np.int32]:
    return np.frombuffer(tokens + bytes(-len(tokens) % 4), np.int32)


def _pairs(ids: NDArray[np.integer], values: NDArray[np.float64]) -> NDArray[np.int32]:
    return np.stack([ids.astype(np.int32), _float32(values).view(np.int32)], axis=1).reshape(-1)


def _penalties(params: SamplingMetadata) -> NDArray[np.int32]:
    """Each token of the history, with what its frequency and presence penalties add to its score."""
    tokens, which = np.unique(np.frombuffer(array("i", params.history), np.int32), return_inverse=True)
    counts = np.bincount(which[params.counted_from :], minlength=len(tokens))
    losses = counts * saturated(params.frequency_penalty) + (counts > 0) * saturated(params.presence_penalty)
    return _pairs(tokens, -losses)
