"""Which slice of the model one shard of several holds.

Heads and the MLP's inner columns are shared out, so a block needs two sums over the shards: after `o` and
after `down`. The embedding and the head are shared out by token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weight_names import Linear

if TYPE_CHECKING:
    from torch import Tensor

ALL = slice(None)
_SUMMED_PARTS = ("o", "down")
_TABLE_ROUNDING = 64  # cuBLAS is slower on other widths


@dataclass(frozen=True)
class Partition:
    spec: ModelSpec
    rank: int = 0
    count: int = 1
    added_tokens: int = 0  # spare rows of the embedding and the head, for adapters that grow the vocabulary

    def __post_init__(self) -> None:
        heads, kv_heads = self.spec.heads, self.spec.kv_heads

        def fits(count: int) -> bool:
            return heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)

        if not fits(self.count):
            counts = ", ".join(map(str, filter(fits, range(1, min(heads, 1024) + 1))))
            raise RefusalError(
                f"{self.count} shards can't share the model's {heads} heads and {kv_heads} key-value heads; "
                f"give --num-shard one of {counts}"
            )

    @property
    def kv_heads(self) -> int:
        """If there are fewer than shards, several shards hold the same one."""
        return max(1, self.spec.kv_heads // self.count)

    def of(self, part: str) -> tuple[slice, slice]:
        """This shard's columns and inputs of a part. Of an adapter, they are the slices of B and of A."""
        columns, inputs = self.spec.shape(part)
        if part in ("k", "v"):
            first = self.rank * self.spec.kv_heads // self.count
            return slice(first * self.spec.head_size, (first + self.kv_heads) * self.spec.head_size), ALL
        return (
            (slice(0, columns), self._slice(inputs)) if part in _SUMMED_PARTS else (self._slice(columns), ALL)
        )

    def take(self, linear: Linear, part: str, read: "Callable[[slice], Tensor]") -> "Tensor":
        """This shard's columns of a part. `read` gives rows of the module's weight, its bias or its B."""
        mine, index, count = self.of(part)[0], linear.parts.index(part), len(linear.parts)
        if linear.interleaved:
            heads = read(slice(count * mine.start, count * mine.stop))
            return heads.reshape(-1, count, self.spec.head_size, *heads.shape[1:])[:, index].flatten(0, 1)
        first = sum(self.spec.shape(earlier)[0] for earlier in linear.parts[:index])
        return read(slice(first + mine.start, first + mine.stop))

    def columns_of(self, part: str, tensor: "Tensor") -> "Tensor":
        """This shard's rows of an adapter's B, gain or shift for one part."""
        if part == "head":
            return self.table_of(tensor[self.tokens.start : self.tokens.stop])
        return tensor if part == "embedding" else tensor[self.of(part)[0]]

    def inputs_of(self, part: str, a: "Tensor") -> "Tensor":
        """This shard's columns of an adapter's A."""
        if part == "embedding":
            return self.columns_of("head", a.T).T
        return a if part == "head" else a[:, self.of(part)[1]]

    def table_of(self, rows: "Tensor") -> "Tensor":
        """From the rows of as many of this shard's tokens as there are."""
        if len(rows) == self.table_rows:
            return rows
        table = rows.new_zeros(self.table_rows, *rows.shape[1:])
        table[: len(rows)] = rows
        return table

    def adds_bias(self, part: str) -> bool:
        return self.rank == 0 or part not in _SUMMED_PARTS

    @property
    def vocab_room(self) -> int:
        return self.spec.vocab_size + self.added_tokens

    @property
    def tokens_each(self) -> int:
        return -(-self.vocab_room // self.count)

    @property
    def tokens(self) -> range:
        return range(self.vocab_room)[self.rank * self.tokens_each : (self.rank + 1) * self.tokens_each]

    @property
    def table_rows(self) -> int:
        """The same on every shard. Rows past its tokens are zeros, and the last stands for all others."""
        if self.count == 1:
            return (
                -(-self.vocab_room // _TABLE_ROUNDING) * _TABLE_ROUNDING
                if self.added_tokens
                else self.vocab_room
            )
        return (self.tokens_each // _TABLE_ROUNDING + 1) * _TABLE_ROUNDING

    def _slice(self, size: int) -> slice:
        return slice(size * self.rank // self.count, size * (self.rank + 1) // self.count)
