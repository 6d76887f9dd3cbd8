"""What every back end offers: packed weights, the ops of a forward pass, and a sampler.

The activations and the packed weights are each back end's own types. Other code only passes them on.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

from lorikeet_kernels.quantized import Quantized

Rows = TypeVar("Rows")  # one vector for each token of a step, in float32
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache")

NO_SITE = 2**31 - 1  # for what no adapter changes


@dataclass(frozen=True)
class Projection(Generic[Matrix]):
    """Linear layers that read the same input, such as q, k and v. Each is a part."""

    site: int  # adapters name the projection by this number
    weights: tuple[Matrix, ...]
    biases: tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm, which first takes the mean off."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    site: int = NO_SITE


@dataclass(frozen=True)
class Activation:
    kind: Literal["silu", "gelu", "cap"]  # GELU is the tanh form; a cap is `limit * tanh(x / limit)`
    limit: float = 1.0


@dataclass(frozen=True)
class Rotary:
    """A token takes row `n - switch` of the frequencies, or the nearest there is.

    n is its position plus 1, or its chunk's `rotary_length` if that is more.
    """

    frequencies: Tensor  # [rows, pairs]
    switch: int = 0
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Attention(Generic[Cache]):
    cache: Cache
    layer: int
    scale: float
    window: int | None  # the keys that a token sees, its own included
    cap: float | None = None  # for the scaled scores, as in Activation


@dataclass(frozen=True)
class LowRank:
    """One term of an adapter: `scale * b[part] @ a @ x` is added to each part in `b`."""

    a: Tensor  # [rank, inputs]
    b: Mapping[int, Tensor]  # part -> [its columns, rank]
    scale: float


@dataclass(frozen=True)
class Update:
    """All that one adapter changes at one site.

    A part of a projection becomes `gain * (W x + terms) + shift + bias`. So does an embedding, for which x is
    one-hot. A norm takes the gain of part 0 for its weight, and the shift for its bias.
    """

    terms: tuple[LowRank, ...] = ()
    gains: Mapping[int, Tensor] = field(default_factory=dict)  # part -> [its columns]; float32 when packed
    shifts: Mapping[int, Tensor] = field(default_factory=dict)

    @property
    def vectors(self) -> list[Tensor]:
        return [*self.gains.values(), *self.shifts.values()]


class Chunk(NamedTuple):
    """One sequence's share of a step. Neighbouring chunks with one adapter form a segment."""

    tokens: Sequence[int]
    position: int  # of the first token
    blocks: Sequence[int]  # the KV blocks of the sequence, from position 0 on
    adapter: Any  # from upload_adapter, or None
    outputs: int  # how many of the last tokens keep_outputs keeps
    rotary_length: int = 0  # see Rotary


class Choice(NamedTuple):
    """How one row's token is chosen: penalties, temperature, top-k, top-p, typical-p, favour, the draw."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; tokens that tie with the last kept one are kept, here and for top-p
    top_p: float = 1.0
    draw: float = 0.0  # in [0, 1): a point on the kept tokens' probabilities, laid out in order of id
    repetition_penalty: float = 1.0  # for each token of the history
    frequency_penalty: float = 0.0  # times its count in history[counted_from:]
    presence_penalty: float = 0.0  # once, if that count isn't 0
    history: Sequence[int] = ()
    counted_from: int = 0
    top_n: int = 0
    typical_p: float = 1.0
    favoured: Tensor | None = None  # ids, in the host's memory
    favour: float = 0.0  # added to their scores last of all, also if the choice is greedy

    @property
    def is_common(self) -> bool:
        return self.typical_p >= 1 and self.favoured is None


class Chosen(NamedTuple):
    """Logprobs are those of the logits as they came, whatever the Choice."""

    token: int  # -1 if the logits weren't finite; the other fields then mean nothing
    logprob: float
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


class Ops(Protocol[Rows, Matrix, Cache]):
    """The ops of one step. Every projection includes each row's own adapter."""

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows: ...

    def given(self, width: int, read: Callable[[], Tensor]) -> Rows:
        """Rows from outside the pass, one for each token. Each step reads them, and may overwrite them."""

    def add_positions(self, x: Rows, table: Matrix) -> Rows:
        """`x` plus the table's row for each token's position. `x` may be overwritten."""

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        """Each run of as many columns as the norm has, such as a head. `x` may be overwritten."""

    def rotary_angles(self, rotary: Rotary) -> Rows:
        """The cosines, then the sines, of each token's position times each frequency."""

    def project(self, x: Rows, norm: Norm, projection: Projection[Matrix]) -> Sequence[Rows]:
        """Each part of the projection of `norm(x)`."""

    def project_activated(
        self, x: Rows, norm: Norm, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        """The activation of the first part of the projection of `norm(x)`, times any second part."""

    def project_onto(
        self, residual: Rows, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        """`residual` plus the projection of `x`, or plus its norm. The residual may be overwritten."""

    def attend(self, q: Rows, k: Rows, v: Rows, angles: Rows | None, attention: Attention[Cache]) -> Rows:
        """Rotate q and k, write k and v to the cache, and attend causally over the cache."""

    def keep_outputs(self, x: Rows) -> Rows:
        """Only the rows that the chunks ask for."""


Forward = Callable[[Ops[Any, Matrix, Cache]], Any]
Step = Callable[[Sequence[Chunk]], Tensor]
SumShards = Callable[[Tensor], None]  # replaces this shard's part of a sum by the whole


class Backend(Protocol[Matrix, Cache]):
    device: str
    block_size: int  # tokens in a KV block
    outgrown_steps: int  # decode steps that fitted no CUDA graph

    @property
    def description(self) -> str:
        """For the log and /info."""

    def pack(self, weight: Tensor) -> Matrix:
        """Take a [columns, inputs] matrix of any float type. No reference to it is kept."""

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        """The same, for the parts of one projection."""

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        """The parts of one projection. Adapters still get its inputs unrounded."""

    def pack_vector(self, values: Tensor) -> Tensor:
        """A norm's weight, a bias or rotary frequencies, in float32 where the ops can read it."""

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        """What pack_adapter will hold. Only shapes are read, so the tensors may be on the meta device."""

    def pack_adapter(self, updates: Mapping[int, Update]) -> Any:
        """Take the update for each site, into the host's memory. May run beside a step."""

    def upload_adapter(self, packed: Any) -> Any:
        """A packed adapter where steps can use it. May run beside a step."""

    def block_bytes(self, shape: CacheShape) -> int: ...

    def make_cache(self, shape: CacheShape, blocks: int) -> Cache: ...

    def compile(
        self, forward: Forward[Matrix, Cache], sum_shards: SumShards | None = None, rare: bool = False
    ) -> Step:
        """A function from a step's chunks to the rows that `forward` returns, valid until its next call.

        `sum_shards` is applied to each embedding, and to each projection before it joins the residual.
        A `rare` pass isn't worth CUDA graphs.
        """

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> list[Chosen]: ...

    def wait(self) -> None:
        """Until the steps so far are done. Raises if the device can run no more of them."""


class HostBackend(ABC, Generic[Matrix]):
    """What is the same for the back ends that compute in the host's memory."""

    device = "cpu"
    outgrown_steps = 0

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix: ...

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        return tuple(map(self.pack, weights))

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.float()

    def upload_adapter(self, packed: Any) -> Any:
        return packed

    def wait(self) -> None:
        """A step is done when it returns."""
