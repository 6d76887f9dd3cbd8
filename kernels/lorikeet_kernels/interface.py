"""The interface of a back end: weight packing, the ops of a forward pass, and a sampler.

Activations and packed weights have each back end's own types, which other code only passes on. A *site* is
the number under which an adapter stores its update to one projection or norm; the model's spec assigns them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized

Rows = TypeVar("Rows")  # one vector for each token of a step, in float32
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache")
Weight = Tensor | Quantized | Mxfp4  # before it is packed. Each type has `len`, `[rows]` and `to(device)`.

NO_SITE = 2**31 - 1  # the site of a layer that no adapter can change
# In place of a sampled token: the logits weren't finite, or the mask left no token.
NOT_FINITE, NONE_ALLOWED = -1, -2
MOST_TAPS = 16  # of a convolution


@dataclass(frozen=True)
class Projection(Generic[Matrix]):
    """Linear layers that read the same input and run fused, such as q, k and v. Each is called a part."""

    site: int
    weights: tuple[Matrix, ...]
    biases: tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Norm:
    """RMSNorm or, if it has a bias, LayerNorm."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    site: int = NO_SITE


@dataclass(frozen=True)
class Activation:
    # GELU is the tanh form, and a cap is `limit * tanh(x / limit)`.
    kind: Literal["none", "silu", "gelu", "sigmoid", "cap"]
    limit: float = 1.0


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation, `(u + 1) * g * sigmoid(alpha * g)`. g is at most `limit`, and u within it."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Routing:
    """How a row chooses the `top_k` experts with the highest logits, and weights them.

    A weight is the expert's softmax share `among` all experts, or among the chosen ones, which is the same as
    scaling the weights to sum to 1. With "near" (Phi's sparsemixer), it is the share among the experts that
    are left when its turn comes, without each logit s for which `(its own - s) / max(|s|, its own) > margin`.
    """

    top_k: int
    among: Literal["all", "chosen", "near"]
    margin: float = 0.0
    scales: Tensor | None = None  # [experts], from pack_vector; they multiply the weights


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """A layer's experts. Each computes `down(activation(gate(x)) * up(x))`.

    The weights come from `pack_experts`, and a bias is [experts, out_features], from `pack_vector`.
    """

    routing: Routing
    up: Projection[Matrix]  # its parts are the gate and up
    down: Projection[Matrix]
    activation: Activation | ClampedSwiglu


@dataclass(frozen=True)
class Rotary:
    """RoPE frequencies, with one row for each sequence length at which they differ.

    A token uses row `n - switch`, clamped to the table. n is its position plus 1, or its chunk's
    `rotary_length` if that is more.
    """

    frequencies: Tensor  # [rows, pairs]
    switch: int = 0
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class DiskTable:
    """An embedding that stays in its file, because it is large and a step needs few of its rows."""

    rows: int
    width: int
    read: Callable[[Sequence[int]], Tensor]  # those rows, in any float type


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int
    quantized: bool = False  # whether keys and values are held in 8 bits; see kv_cache.py


@dataclass(frozen=True)
class Attention(Generic[Cache]):
    cache: Cache
    layer: int
    scale: float
    window: int | None  # the sliding window: how many keys a token sees, its own included
    cap: float | None = None  # the soft cap on the scaled scores
    # From pack_vector: a logit for each query head, which joins the softmax unscaled and has no value.
    sinks: Tensor | None = None


class StateShape(NamedTuple):
    """The float32 numbers that one recurrent op keeps for each sequence. The back end sets their order."""

    rows: int
    width: int


@dataclass(frozen=True)
class Convolution:
    """A causal convolution over tokens, with each channel on its own."""

    state: Tensor  # [slots, taps - 1, channels]: the last inputs
    weight: Tensor  # [channels, taps]; the last tap multiplies the token itself
    bias: Tensor | None = None
    silu: bool = False  # applied to the result


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, a linear attention. Each value head has a state S of [key size, value size].

    q and k are scaled to length 1, and q then by 1 / sqrt(key size). For each token, in this order:
    S *= exp(-exp(log_rate) * softplus(a + bias)); S += k (sigmoid(b) * (v - k S)); the output is q S.
    """

    state: Tensor  # [slots, value heads * key size, value size]
    log_rate: Tensor  # [value heads]
    bias: Tensor  # [value heads]


@dataclass(frozen=True)
class LowRank:
    """One low-rank term of an adapter: `scale * b[part] @ a @ x` is added to each part in `b`.

    At a site of `Experts`, the term names the experts that it changes, and each matrix has a leading
    dimension: one entry for each of them, or a single one that they share. Such a site has only terms.
    """

    a: Tensor  # [rank, in_features]
    b: Mapping[int, Tensor]  # part -> [its out_features, rank]
    scale: float
    experts: tuple[int, ...] = ()
    # Only where a back end has rounded the matrices to int8: [rank], in float32. They multiply `a @ x`.
    rank_scales: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def of_expert(self, index: int) -> "LowRank":
        """The term of `experts[index]`, whose matrices are views."""
        b = {part: b[index % len(b)] for part, b in self.b.items()}
        scales = None if self.rank_scales is None else self.rank_scales[index % len(self.rank_scales)]
        return LowRank(self.a[index % len(self.a)], b, self.scale, rank_scales=scales)


@dataclass(frozen=True)
class Update:
    """All that one adapter changes at one site.

    A part of a projection becomes `gain * (W x + terms) + shift + bias`. So does an embedding, for which x is
    one-hot. At a norm's site, the gain of part 0 replaces the norm's weight, and the shift its bias.
    """

    terms: tuple[LowRank, ...] = ()
    gains: Mapping[int, Tensor] = field(
        default_factory=dict
    )  # part -> [its out_features]; float32 when packed
    shifts: Mapping[int, Tensor] = field(default_factory=dict)

    @property
    def vectors(self) -> list[Tensor]:
        return [*self.gains.values(), *self.shifts.values()]


class Chunk(NamedTuple):
    """One sequence's tokens in a step. Consecutive chunks with the same adapter form a segment."""

    tokens: Sequence[int]  # the last may be `~row`, which stands for that row of the step's `sampled` tokens
    position: int  # of the first token
    blocks: Sequence[int]  # the block table, from position 0 on; a list that comes again may only have grown
    adapter: Any  # from upload_adapter, or None
    outputs: int  # how many of the last tokens keep_outputs keeps
    rotary_length: int = 0  # see Rotary
    # The slot of recurrent state to start from. At position 0 the state is zero, and no slot is read.
    state_slot: int = 0
    # (count, slot) in the order of the counts, which start at 1: the state after that many of the tokens is
    # written to that slot. It may be the chunk's own `state_slot`, but none that another chunk uses.
    state_writes: Sequence[tuple[int, int]] = ()
    # If given, layers with a sliding window use this block table in place of `blocks`. In either table, the
    # blocks that lie wholly behind a layer's window may belong to other sequences.
    window_blocks: Sequence[int] = ()


class SamplingMetadata(NamedTuple):
    """How one row's token is sampled. Each default turns its step off.

    The order is vLLM's: bias, mask, penalties, temperature, min-p, top-k, top-p. Typical-p and the watermark
    follow, as in transformers. A set of tokens has a bit for each id, the lowest bit first, and holds no id
    past its end. The C++ sampler reads the fields by position.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # tokens that tie with the last kept one are kept too, here and for top-p
    top_p: float = 1.0
    draw: float = 0.0  # in [0, 1): a point on the kept tokens' cumulative probability, in the order of ids
    repetition_penalty: float = 1.0  # for each token of the history
    frequency_penalty: float = 0.0  # times the token's count in history[counted_from:]
    presence_penalty: float = 0.0  # once, if that count isn't 0
    history: Sequence[int] = ()
    counted_from: int = 0
    top_n: int = 0  # how many of the likeliest tokens to report
    typical_p: float = 1.0
    green_list: bytes | None = None  # the set of tokens that the watermark favours
    green_bias: float = 0.0  # added to their scores last of all, also when sampling is greedy
    min_p: float = 0.0  # drops the tokens whose probability is below this share of the likeliest's
    biased_ids: Sequence[int] = ()  # no id twice
    biases: Sequence[float] = ()  # added to their logits
    mask: bytes | None = None  # the set of tokens that may be sampled
    # Report the logprobs of the sampled distribution. If greedy, that has a temperature of 1 and no cuts.
    processed_logprobs: bool = False


class SamplerOutput(NamedTuple):
    """One row's token. The logprobs are those of the raw logits, unless processed ones were asked for."""

    token: int  # or NOT_FINITE or NONE_ALLOWED; the other fields then mean nothing
    logprob: float
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


class PendingSamples(NamedTuple):
    """Samples that a device may still be computing."""

    tokens: Tensor  # on the device, for the next step; a valid id even in a row that has failed
    read: Callable[[], list[SamplerOutput]]  # waits for the step; any thread may call it, and more than once


class Ops(Protocol[Rows, Matrix, Cache]):
    """The ops of one step. Every linear op also applies each row's own adapter."""

    attends_outputs: bool  # whether `attend`, without k and v, takes q and angles from `keep_outputs`

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows: ...

    def look_up(self, table: DiskTable) -> Rows:
        """Each token's row of the table, summed over the ranks. No adapter changes it."""

    def external_input(self, width: int, read: Callable[[], Tensor]) -> Rows:
        """Rows that come from outside the pass, one for each token. Each step may overwrite them."""

    def embed_positions(self, table: Matrix) -> Rows:
        """The table's row for each token's position."""

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        """Normalize each group of the norm's width in a row, such as each head. `x` may be overwritten."""

    def add(self, x: Rows, y: Rows) -> Rows:
        """`x + y`. `x` may be overwritten."""

    def scale(self, x: Rows, factor: float) -> Rows:
        """`x * factor`. `x` may be overwritten."""

    def multiply(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        """`x * activation(gate)`. A narrower gate has a column for each group. `x` may be overwritten."""

    def columns(self, x: Rows, first: int = 0, count: int | None = None) -> Rows:
        """A copy of some columns of `x`, or of all."""

    def rotary_angles(self, rotary: Rotary) -> Rows:
        """The cosines, then the sines, of each token's position times each frequency."""

    def linear(self, x: Rows, norm: Norm | None, projection: Projection[Matrix]) -> Sequence[Rows]:
        """The output of each part of the projection, for the input `norm(x)`, or `x` if there is no norm."""

    def linear_activation(
        self, x: Rows, norm: Norm | None, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        """Like `linear`, but returns activation(first part), times the second part if there is one."""

    def linear_residual(
        self, residual: Rows | None, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        """`residual + post_norm(projection(x))`, summed over the ranks. A residual may be overwritten."""

    def mix_experts(self, x: Rows, norm: Norm, logits: Rows, experts: Experts[Matrix]) -> Rows:
        """The weighted sum of each row's chosen experts on `norm(x)`, all-reduced. Lower experts win ties."""

    def attend(
        self, q: Rows, k: Rows | None, v: Rows | None, angles: Rows | None, attention: Attention[Cache]
    ) -> Rows:
        """Rotate q and k, write k and v to the cache, and attend causally over the cache.

        Without k and v nothing is written, and the queries read what an earlier op of the step has cached.
        """

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        """Like `delta_rule`, it reads each chunk's `state_slot` and makes its `state_writes`."""

    def delta_rule(self, q: Rows, k: Rows, v: Rows, a: Rows, b: Rows, rule: DeltaRule) -> Rows:
        """q, k and v come from `convolve`. a and b are parts of one projection, with a column for each head.

        If there are more value heads than key heads, neighbouring ones share a head of q and k.
        """

    def keep_outputs(self, x: Rows) -> Rows:
        """Drop all rows but each chunk's last `outputs`."""


Forward = Callable[[Ops[Any, Matrix, Cache]], Any]
AllReduce = Callable[[Tensor], None]  # sums a tensor over the tensor-parallel ranks, in place


class CompiledForward(Protocol):
    def __call__(self, chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
        """Run a step. `sampled` is the last step's PendingSamples.tokens, if a chunk refers to it."""


class Backend(Protocol[Matrix, Cache]):
    device: str
    block_size: int  # tokens in a KV block
    int8_adapters: bool  # whether pack_adapter rounds A and B; see int8_adapters.py
    eager_fallbacks: int  # steps that ran eagerly because they fitted no CUDA graph

    @property
    def description(self) -> str:
        """The kernels and the hardware in use, for the log and /info."""

    def pack(self, weight: Tensor) -> Matrix:
        """Pack an [out_features, in_features] matrix of any float type. No reference to it is kept."""

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        """Pack the weight of each part of one projection."""

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        """Pack the quantised parts of one projection. Adapters on it still get unrounded inputs."""

    def pack_experts(self, weights: Sequence[Weight], experts: int) -> tuple[Matrix, ...]:
        """Pack the parts of one projection of all experts. Each is [experts * out_features, in_features]."""

    def pack_vector(self, values: Tensor) -> Tensor:
        """Put a norm's weight, a bias or rotary frequencies on the device, in float32."""

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        """The size of the packed adapter. Only shapes are read, so tensors may be on the meta device."""

    def pin_host_memory(self, size: int) -> None:
        """Pin at most this many bytes, once, to hold the results of `pack_adapter`."""

    def pack_adapter(self, updates: Mapping[int, Update]) -> Any:
        """Pack an adapter's updates, given by site, into host memory. Safe to call during a step."""

    def upload_adapter(self, packed: Any) -> Any:
        """Move a packed adapter to the device. Safe to call, and its result to drop, during a step."""

    def block_bytes(self, shape: CacheShape) -> int: ...

    def make_cache(self, shape: CacheShape, blocks: int) -> Cache: ...

    def make_states(self, shapes: Sequence[StateShape], slots: int) -> list[Tensor]:
        """The pool of recurrent state, as [slots, rows, width] for each shape. A slot takes `slot_bytes`."""

    def compile(
        self,
        forward: Forward[Matrix, Cache],
        all_reduce: AllReduce | None = None,
        step_tokens: int | None = 0,
    ) -> CompiledForward:
        """A function from a step's chunks to the rows that `forward` returns, valid until its next call.

        `all_reduce` is applied to the embedding, and to each projection before it joins the residual.
        CUDA graphs are captured for decode steps and for up to `step_tokens` prompt tokens; with None, none.
        """

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]: ...

    def enqueue_sampling(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> PendingSamples | None:
        """Like `sample`, but without waiting. A back end that computes on the host returns None."""

    def wait(self) -> None:
        """Wait for the steps so far. Raises if the device has failed for good."""


def slot_bytes(shapes: Iterable[StateShape]) -> int:
    """The size of one slot of recurrent state, on any back end."""
    return 4 * sum(map(_aligned_size, shapes))


def state_views(pool: Tensor, shapes: Sequence[StateShape]) -> list[Tensor]:
    """Divide a float32 pool of [slots, slot_bytes / 4]. Slots are contiguous, so unused ones cost nothing."""
    parts = pool.split_with_sizes(list(map(_aligned_size, shapes)), dim=1) if shapes else ()
    return [
        part[:, : shape.rows * shape.width].view(len(pool), *shape)
        for part, shape in zip(parts, shapes, strict=True)
    ]


def _aligned_size(shape: StateShape) -> int:
    return -(-shape.rows * shape.width // 16) * 16  # whole cache lines


class HostBackend(ABC, Generic[Matrix]):
    """The base of the back ends that compute in host memory."""

    device = "cpu"
    eager_fallbacks = 0

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix: ...

    def pack_parts(self, weights: Sequence[Tensor]) -> tuple[Matrix, ...]:
        return tuple(map(self.pack, weights))

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.float()

    def pin_host_memory(self, size: int) -> None:
        """Adapters are used where they are packed."""

    def upload_adapter(self, packed: Any) -> Any:
        return packed

    def enqueue_sampling(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
        """Nothing runs beside the host."""

    def wait(self) -> None:
        """A step is done when it returns."""
