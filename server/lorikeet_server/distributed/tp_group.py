"""The other shards of a model, through torch.distributed: NCCL between GPUs, gloo between CPU processes."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import Tensor

from lorikeet_kernels.interface import Chunk, CompiledForward
from lorikeet_server.distributed.partition import Partition


class TpGroup:
    def __init__(self, share: Partition, device: str, meeting_folder: Path) -> None:
        """Returns once all have come."""
        self._share = share
        # Shards are on one machine, and neither library checks who connects.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
        # In a graph NCCL would register each buffer as one allocation, which an expandable segment is not.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        distributed.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=distributed.FileStore(str(meeting_folder / "peers"), share.count),  # type: ignore[attr-defined]
            rank=share.rank,
            world_size=share.count,
            device_id=torch.device("cuda", share.rank) if device == "cuda" else None,
        )

    def sum(self, partial: Tensor) -> None:
        """Replace this shard's part by the sum of all."""
        if len(partial) == 0:
            return
        if partial.is_cuda:
            distributed.all_reduce(partial)
            return
        # gloo's all_reduce adds in an order that depends on the size, and so on the batch.
        first, *others = self._gather(partial).float()
        for other in others:
            first += other
        partial.copy_(first)

    def on_own_tokens(self, step: CompiledForward) -> CompiledForward:
        """From a step that reads this shard's part of the vocabulary, one that reads all of it."""
        mine, other = self._share.tokens, self._share.table_rows - 1
        return lambda chunks: step(
            [
                chunk._replace(tokens=[at - mine.start if at in mine else other for at in chunk.tokens])
                for chunk in chunks
            ]
        )

    def whole(self, step: CompiledForward) -> CompiledForward:
        """Likewise, and it returns the logits of all."""
        share, step = self._share, self.on_own_tokens(step)

        def run(chunks: Sequence[Chunk]) -> Tensor:
            parts = self._gather(step(chunks)[:, : share.tokens_each])
            return parts.transpose(0, 1).flatten(1)[:, : share.vocab_room].contiguous()

        return run

    def _gather(self, part: Tensor) -> Tensor:
        """[shards, *part.shape]"""
        parts = part.new_empty(self._share.count, *part.shape)
        if len(part):
            distributed.all_gather(list(parts), part.contiguous())
        return parts
