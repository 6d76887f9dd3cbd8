"""Measures how large each input of each projection is, so that 4-bit weights are finest where they matter.

It needs no data set. A few input channels are far larger than the rest whatever the text, so random tokens
find them: on SmolLM2 they do almost as well as real text.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_kernels.interface import Chunk
from lorikeet_kernels.quantized import importance_of
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_server.checkpoint.precision import Precision
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner.compiled_model import CompiledModel
from lorikeet_server.startup.hardware import Hardware

_PROMPTS, _TOKENS = 2, 64


class _Unrounded(ReferenceBackend):
    """Keeps the weights as they are stored, so the 4-bit codes don't depend on `--dtype`."""

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.device)


def calibration_prompts(vocab_size: int, context_length: int) -> list[list[int]]:
    """Random ids by Zipf's law, since tokenizers give the commonest tokens the lowest ids."""
    size = _PROMPTS, min(_TOKENS, context_length)
    exponents = torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    prompts: list[list[int]] = (vocab_size**exponents).long().tolist()
    return prompts


def measure_importance(
    checkpoint: Checkpoint, precision: Precision, hardware: Hardware, group: TpGroup | None
) -> dict[int, Tensor]:
    """Each input's importance, by site. The unquantised model runs with one layer in memory at a time."""
    partition, importance = precision.partition, dict[int, Tensor]()
    backend = _Unrounded(
        torch.float32,
        hardware.backend.device,
        observe=lambda site, x: importance.update({site: importance_of(x)}),
    )
    weights = load_weights(
        checkpoint, replace(precision, bits=None, dtype=None), backend, lambda _: None, lazily=True
    )
    chunks, each = [], -(-_TOKENS // backend.block_size)
    for at, tokens in enumerate(
        calibration_prompts(partition.spec.vocab_size, partition.spec.context_length)
    ):
        chunks.append(Chunk(tokens, 0, range(at * each, (at + 1) * each), None, len(tokens)))
    CompiledModel(partition, weights, backend, _PROMPTS * each, group).body(chunks)
    return importance
