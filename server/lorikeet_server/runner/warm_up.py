"""Runs the largest step there can be, so that its memory is known and its kernels are compiled."""

from typing import Any

import torch

from lorikeet_kernels.interface import Backend, Chunk, LowRank, SamplingMetadata, Update
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.runner.compiled_model import CompiledModel
from lorikeet_server.runner.sampling import SCORED_AT_ONCE, score

_RANK = 128  # a larger rank's few extra megabytes come out of what the pools leave


def warm_up(
    model: CompiledModel, backend: Backend[Any, Any], partition: Partition, batch_size: int, step_tokens: int
) -> None:
    """It writes nonsense to block 0, which does no harm: no sequence reads a slot that it hasn't written."""
    adapter = backend.upload_adapter(backend.pack_adapter(_zero_updates(partition)))
    blocks, prompt = [0] * (step_tokens // backend.block_size + 2), [0] * (step_tokens + 1)
    decodes = [Chunk([0], 0, blocks[:1], adapter, 1)] * (batch_size - 1)
    costliest = SamplingMetadata(
        temperature=1, top_k=2, top_p=0.5, repetition_penalty=2, history=[0], top_n=1, typical_p=0.5
    )
    for position in (0, 1):  # flash-attn may take a prompt that starts at 0
        logits = model.forward([*decodes, Chunk(prompt, position, blocks, adapter, 1)])
        backend.sample(logits, [costliest] * batch_size)
    backend.sample(model.forward([Chunk([0], 0, blocks, adapter, 1)]), [SamplingMetadata()])
    if model.draft:
        model.draft([*decodes, Chunk([0], 0, blocks[:1], adapter, 1)])

    rows = model.body([*decodes, Chunk(prompt, 0, blocks, adapter, len(prompt))])
    for each in (adapter, None):
        model.hidden_states((rows, each))
        logits = model.logits([(rows[:SCORED_AT_ONCE], each)])
        score(backend, logits, [0] * len(logits), top_n=1)
    backend.eager_fallbacks = 0  # only requests' steps count


def _zero_updates(partition: Partition) -> dict[int, Update]:
    """An adapter on the first projection of each shape, which is enough to compile every LoRA kernel."""
    spec, updates, seen = partition.spec, {}, set()
    for parts in (*spec.projections.values(), (spec.head,), (spec.embedding,)):
        shapes, experts = tuple(map(partition.shape, parts)), tuple(range(parts[0].experts))
        if (shapes, experts) not in seen or parts[0].layer is None:
            seen.add((shapes, experts))
            rank = 1 if parts[0].layer is None else _RANK
            stack = [1] if experts else []  # all experts share each factor
            b = {
                part: torch.zeros(*stack, out_features, rank) for part, (out_features, _) in enumerate(shapes)
            }
            updates[parts[0].site] = Update(
                (LowRank(torch.zeros(*stack, rank, shapes[0][1]), b, 1.0, experts),)
            )
    return updates
