"""Which slice of the model one shard of several holds.

Heads and the MLP's inner columns are shared out, so a block needs two sums over the shards: after `o` and
after `down`. The embedding and the head are shared out by token.
"""

from dataclasses import dataclass

from lorikeet_server.errors import RefusalError
from lorikeet_server.files import ALL
from lorikeet_server.model.spec import ModelSpec

_SUMMED_PARTS = ("o", "down")
_TABLE_ROUNDING = 64  # cuBLAS is slower on other widths


@dataclass(frozen=True)
class Share:
    spec: ModelSpec
    rank: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        heads = self.spec.kv_heads
        if heads % self.count:
            counts = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
            raise RefusalError(
                f"{self.count} shards don't divide the model's {heads} key-value heads; "
                f"give --num-shard one of {counts}"
            )

    @property
    def kv_heads(self) -> int:
        return self.spec.kv_heads // self.count

    def of(self, part: str) -> tuple[slice, slice]:
        """This shard's columns and inputs of a part. Of an adapter, they are the slices of B and of A."""
        columns, inputs = self.spec.shape(part)
        return (ALL, self._slice(inputs)) if part in _SUMMED_PARTS else (self._slice(columns), ALL)

    def adds_bias(self, part: str) -> bool:
        return self.rank == 0 or part not in _SUMMED_PARTS

    @property
    def tokens_each(self) -> int:
        return -(-self.spec.vocab_size // self.count)

    @property
    def tokens(self) -> range:
        return range(self.spec.vocab_size)[self.rank * self.tokens_each : (self.rank + 1) * self.tokens_each]

    @property
    def table_rows(self) -> int:
        """The same on every shard. Rows past its tokens are zeros, and the last stands for all others."""
        if self.count == 1:
            return self.spec.vocab_size
        return (self.tokens_each // _TABLE_ROUNDING + 1) * _TABLE_ROUNDING

    def _slice(self, size: int) -> slice:
        return slice(size * self.rank // self.count, size * (self.rank + 1) // self.count)
