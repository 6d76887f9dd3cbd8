"""The tensor-parallel partition: which slice of each linear layer one rank holds.

As in Megatron, a mixer is split by head and the MLP by inner feature, so a layer needs two all-reduces:
after `o` and after `down`. Each expert is split as an MLP is, so the ranks have equal work however the
tokens are routed. The embedding and the head are split by token.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from lorikeet_kernels import mxfp4
from lorikeet_kernels.interface import CacheShape, StateShape
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import KvSpec, LinearSpec, ModelSpec, RecurrentSpec

_VOCAB_ROUNDING = 64  # cuBLAS is slower on other widths


@dataclass(frozen=True)
class Partition:
    spec: ModelSpec
    rank: int = 0
    world_size: int = 1
    added_tokens: int = 0  # spare rows of the embedding and the head, for adapters that grow the vocabulary
    int8_cache: bool = False

    def __post_init__(self) -> None:
        counts = {(each.heads, each.kv_heads) for each in self.spec.attentions}
        mixers = {layer.mixer.heads for layer in self.spec.layers}

        def fits(size: int) -> bool:
            return math.gcd(*mixers) % size == 0 and all(kv % size == 0 or size % kv == 0 for _, kv in counts)

        if not fits(self.world_size):
            (heads, kv_heads), sizes = min(counts), ", ".join(map(str, filter(fits, range(1, 1025))))
            raise RefusalError(
                f"{self.world_size} shards can't share the model's {heads} heads and {kv_heads} key-value "
                f"heads; give --num-shard one of {sizes}"
            )

    def window(self, linear: LinearSpec) -> tuple[slice, slice]:
        """This rank's outputs and inputs of a linear layer. For a LoRA, they slice B and A."""
        if linear.split == "none":
            return slice(0, linear.out_features), slice(None)
        if linear.layer is None:
            own = slice(self.tokens.start, self.tokens.stop)
        elif linear.heads:
            own = self.head_outputs(linear)
        else:
            size = linear.out_features if linear.split == "column" else linear.in_features
            # Where it can, a split of experts leaves MXFP4's blocks whole.
            in_blocks = linear.experts and size % mxfp4.BLOCK == 0 and size >= mxfp4.BLOCK * self.world_size
            unit = mxfp4.BLOCK if in_blocks else 1
            own = slice(
                *(size // unit * rank // self.world_size * unit for rank in (self.rank, self.rank + 1))
            )
        return (own, slice(None)) if linear.split == "column" else (slice(0, linear.out_features), own)

    def head_outputs(self, linear: LinearSpec) -> slice:
        """The outputs that belong to this rank's heads."""
        heads, size = self.heads(linear.heads), linear.out_features // linear.heads
        return slice(heads.start * size, heads.stop * size)

    def shape(self, linear: LinearSpec) -> tuple[int, int]:
        """This rank's out_features and in_features of a linear layer, as the back end holds it."""
        if linear.layer is None:
            hidden = self.spec.hidden_size
            return (self.padded_vocab, hidden) if linear.split == "column" else (hidden, self.padded_vocab)
        outputs, inputs = self.window(linear)
        return len(range(linear.out_features)[outputs]), len(range(linear.in_features)[inputs])

    def size(self, linear: LinearSpec) -> int:
        """How many of a linear layer's weights this rank holds."""
        outputs, inputs = self.shape(linear)
        return (linear.experts or 1) * outputs * inputs

    def slice_outputs(self, linear: LinearSpec, tensor: Tensor) -> Tensor:
        """This rank's rows of an adapter's B, gain or shift."""
        rows = tensor[self.window(linear)[0]]
        return self.pad_vocab(rows) if linear is self.spec.head else rows

    def slice_inputs(self, linear: LinearSpec, a: Tensor) -> Tensor:
        """This rank's columns of an adapter's A."""
        columns = a[:, self.window(linear)[1]]
        return self.pad_vocab(columns.T).T if linear is self.spec.embedding else columns

    def adds_bias(self, linear: LinearSpec) -> bool:
        """An all-reduce would count a bias once for each rank, so before one only rank 0 adds it."""
        return self.rank == 0 or linear.split != "row"

    def cache_groups(self) -> list[tuple[CacheShape, list[int]]]:
        """This rank's KV caches, each with its layers. Layers share one if their heads and pool do."""
        groups: dict[tuple[KvSpec, bool], list[int]] = {}
        for index, layer in enumerate(self.spec.layers):
            if layer.cache:
                groups.setdefault((layer.cache, index in self.spec.windowed_layers), []).append(index)
        return [
            (CacheShape(len(layers), len(self.heads(kv.heads)), kv.head_size, self.int8_cache), layers)
            for (kv, _), layers in groups.items()
        ]

    def state_shapes(self) -> dict[tuple[int, str], StateShape]:
        """What one slot of this rank's recurrent state holds, by layer and name."""
        return {
            (index, name): shape
            for index, layer in enumerate(self.spec.layers)
            if isinstance(layer.mixer, RecurrentSpec)
            for name, shape in layer.mixer.states(self.world_size).items()
        }

    @property
    def max_vocab_size(self) -> int:
        return self.spec.vocab_size + self.added_tokens

    @property
    def tokens_per_rank(self) -> int:
        return -(-self.max_vocab_size // self.world_size)

    @property
    def tokens(self) -> range:
        """The ids whose rows of the embedding and the head this rank holds."""
        return range(self.max_vocab_size)[self.rank * self.tokens_per_rank :][: self.tokens_per_rank]

    @property
    def padded_vocab(self) -> int:
        """The rows in a rank's tables. Spare rows are 0, and the last stands for other ranks' tokens."""
        if self.world_size > 1:
            return (self.tokens_per_rank // _VOCAB_ROUNDING + 1) * _VOCAB_ROUNDING
        rounding = _VOCAB_ROUNDING if self.added_tokens else 1
        return -(-self.max_vocab_size // rounding) * rounding

    def pad_vocab(self, rows: Tensor) -> Tensor:
        """Pad this rank's rows of a table with zeros, to `padded_vocab`."""
        if len(rows) == self.padded_vocab:
            return rows
        table = rows.new_empty(self.padded_vocab, *rows.shape[1:])
        table[: len(rows)], table[len(rows) :] = rows, 0
        return table

    def heads(self, count: int) -> range:
        """This rank's heads. If there are fewer heads than ranks, several ranks hold the same one."""
        first = self.rank * count // self.world_size
        return range(first, first + max(1, count // self.world_size))
