"""The tensor-parallel group, through torch.distributed: NCCL between GPUs, gloo between CPU processes."""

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
    def __init__(self, partition: Partition, device: str, rendezvous_folder: Path) -> None:
        """Join the group. Returns once every rank has joined."""
        self._partition = partition
        # Shards are on one machine, and neither library checks who connects.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
        # In a graph NCCL would register each buffer as one allocation, which an expandable segment is not.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        distributed.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=distributed.FileStore(str(rendezvous_folder / "rendezvous"), partition.world_size),  # type: ignore[attr-defined]
            rank=partition.rank,
            world_size=partition.world_size,
            device_id=torch.device("cuda", partition.rank) if device == "cuda" else None,
        )

    def all_reduce(self, partial: Tensor) -> None:
        """Sum a tensor over all ranks, in place."""
        if len(partial) == 0:
            return
        if partial.is_cuda:
            distributed.all_reduce(partial)
            return
        # gloo's all_reduce adds in an order that depends on the size, and so on the batch.
        first, *others = self.all_gather(partial).float()
        for other in others:
            first += other
        partial.copy_(first)

    def with_local_tokens(self, forward: CompiledForward) -> CompiledForward:
        """Wrap a forward pass so that token ids become rows of this rank's slice of the embedding."""
        mine, other = self._partition.tokens, self._partition.padded_vocab - 1

        def local(chunk: Chunk) -> Chunk:
            # A negative id stands for a row of `sampled`.
            tokens = [at - mine.start if at in mine else other if at >= 0 else at for at in chunk.tokens]
            return chunk._replace(tokens=tokens)

        def run(chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
            if sampled is not None:
                sampled = (sampled - mine.start).masked_fill_(
                    (sampled < mine.start) | (sampled >= mine.stop), other
                )
            return forward(list(map(local, chunks)), sampled)

        return run

    def with_gathered_logits(self, forward: CompiledForward) -> CompiledForward:
        """Like with_local_tokens, and also all-gather the logits from every rank."""
        partition, forward = self._partition, self.with_local_tokens(forward)

        def run(chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
            parts = self.all_gather(forward(chunks, sampled)[:, : partition.tokens_per_rank])
            return parts.transpose(0, 1).flatten(1)[:, : partition.max_vocab_size].contiguous()

        return run

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, as [ranks, *part.shape]."""
        parts = part.new_empty(self._partition.world_size, *part.shape)
        if len(part):
            distributed.all_gather(list(parts), part.contiguous())
        return parts
