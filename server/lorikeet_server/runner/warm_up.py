"""Runs the largest step there can be, so that its memory is known and its kernels are compiled."""

from typing import Any

import torch

from lorikeet_kernels.interface import Backend, Chunk, CompiledForward, LowRank, SamplingMetadata, Update
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.runner.compiled_model import Readout
from lorikeet_server.runner.sampling import SCORED_AT_ONCE, LogitsEdit, sample, score

_RANK = 128  # a larger one's few extra megabytes come out of what the pools leave


def warm_up(
    run: CompiledForward,
    backend: Backend[Any, Any],
    share: Partition,
    batch_size: int,
    step_tokens: int,
    readout: Readout,
) -> None:
    """Writes nonsense to block 0, which does no harm: no sequence reads a slot that it hasn't written."""
    adapter = backend.upload_adapter(backend.pack_adapter(_zero_updates(share)))
    blocks = [0] * (step_tokens // backend.block_size + 2)
    singles = [Chunk([0], 0, blocks[:1], adapter, 1)] * (batch_size - 1)
    costliest = SamplingMetadata(
        temperature=1, top_k=2, top_p=0.5, repetition_penalty=2, history=[0], top_n=1, typical_p=0.5
    )
    for position in (0, 1):  # flash-attn may take the first
        logits = run([*singles, Chunk([0] * (step_tokens + 1), position, blocks, adapter, 1)])
        sample(
            backend,
            logits,
            [costliest] * batch_size,
            dict.fromkeys(range(batch_size), LogitsEdit(None, b"\1")),
        )
    backend.sample(run([Chunk([0], 0, blocks, None, 1)]), [SamplingMetadata()])

    rows = readout.body([*singles, Chunk([0] * (step_tokens + 1), 0, blocks, adapter, step_tokens + 1)])
    for each in (adapter, None):
        readout.hidden_states((rows, each))
        logits = readout.logits([(rows[:SCORED_AT_ONCE], each)])
        score(backend, logits, [0] * len(logits), top_n=1)


def _zero_updates(share: Partition) -> dict[int, Update]:
    """For the tables and the first block, which has every shape that the others have."""
    hidden, tokens, updates = share.spec.hidden_size, share.table_rows, {}
    for table, (columns, inputs) in {"head": (tokens, hidden), "embedding": (hidden, tokens)}.items():
        term = LowRank(torch.zeros(1, inputs), {0: torch.zeros(columns, 1)}, 1.0)
        updates[share.spec.site_of(None, table)[0]] = Update((term,))
    for parts in share.spec.projections:
        mine = [torch.empty(share.spec.shape(part), device="meta")[share.of(part)].shape for part in parts]
        b = {index: torch.zeros(columns, _RANK) for index, (columns, _) in enumerate(mine)}
        updates[share.spec.site_of(0, parts[0])[0]] = Update(
            (LowRank(torch.zeros(_RANK, mine[0][1]), b, 1.0),)
        )
    return updates
