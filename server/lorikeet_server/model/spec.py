"""A model as a list of layer specs, and the table of its linear layers.

Loading, tensor parallelism, adapter placement, memory sizing and the cost of a step follow from that table.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from lorikeet_kernels.interface import Activation, ClampedSwiglu, Routing, StateShape
from lorikeet_server.checkpoint.quantization.config import QuantizationConfig
from lorikeet_server.model.family import Family
from lorikeet_server.model.rotary import RotarySpec


@dataclass(frozen=True)
class LinearSpec:
    """One row of the table of linear layers. The embedding is one too, whose input is a one-hot token."""

    name: str  # as in "q", "down", "embedding" or "head"
    out_features: int
    in_features: int
    # Megatron's terms: "column" splits the outputs between ranks, and "row" the inputs, with an all-reduce.
    # With "none", every rank holds all of it.
    split: Literal["column", "row", "none"]
    heads: int = 0  # if the outputs are a mixer's heads, which no split may cut
    experts: int = 0  # if each of so many experts has a matrix of this shape
    quantizable: bool = True
    # ModelSpec fills these in.
    bias: bool = False
    layer: int | None = None  # None for the embedding and the head, which are split by token
    site: int = 0  # of the projection that it is fused into; see interface.py
    part: int = 0  # its index in that projection

    @property
    def size(self) -> int:
        return (self.experts or 1) * self.out_features * self.in_features


@dataclass(frozen=True)
class NormSpec:
    name: str  # its role in a layer, or "final"
    width: int
    bias: bool  # LayerNorm has one, and RMSNorm has none
    layer: int | None
    site: int
    offset: float  # added to its stored weight


@dataclass(frozen=True)
class TensorSpec:
    """A small tensor in a layer that is no linear layer's or norm's. No adapter can change it."""

    name: str  # its role, as in "sinks"
    shape: tuple[int, ...]
    split: bool = False  # the ranks share its first dimension evenly; otherwise each holds all of it
    runs: tuple[int, ...] = ()  # if that dimension joins runs, such as q, k and v, each is split alone
    scale: float = 1.0  # multiplies it when it is read


ProjectionSpec = tuple[LinearSpec, ...]  # linear layers that read the same input, and run as one matmul


class KvSpec(NamedTuple):
    """The keys, and as many values, that a layer caches for each token."""

    heads: int
    head_size: int


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None  # the sliding window: how many keys a token sees, its own included
    softcap: float | None
    rotary: RotarySpec | None
    qk_norm: bool
    # One more part of "qkv", whose sigmoid multiplies the output. It has q's width, or one for each head.
    gate: Literal["q_gate", "head_gate"] | None = None
    # The norms of q and k span all heads, and not each one. Every rank then computes all of q and k, which
    # saves two collectives in each layer.
    norms_span_heads: bool = False
    v_norm: bool = False  # of each head, with no weight
    k_as_v: bool = False  # there is no v projection, and the values are the keys before their norm
    kv_source: int | None = None  # the layer whose keys and values it reads, if it makes none

    @property
    def parts(self) -> tuple[str, ...]:
        """The linear layers in its projection "qkv"."""
        kv = () if self.kv_source is not None else ("k",) if self.k_as_v else ("k", "v")
        return ("q", *kv, *([self.gate] if self.gate else ()))

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        def linear(name: str) -> LinearSpec:
            heads = self.kv_heads if name in ("k", "v") else self.heads
            is_whole = self.norms_span_heads and name in ("q", "k")
            width = heads if name == "head_gate" else heads * self.head_size
            return LinearSpec(name, width, hidden, "none" if is_whole else "column", heads)

        return {
            "qkv": tuple(map(linear, self.parts)),
            "o": (LinearSpec("o", hidden, self.heads * self.head_size, "row"),),
        }

    @property
    def norm_widths(self) -> dict[str, int]:
        heads = {"q": self.heads} | ({"k": self.kv_heads} if self.kv_source is None else {})
        return {
            name: self.head_size * (count if self.norms_span_heads else 1)
            for name, count in heads.items()
            if self.qk_norm
        }


@dataclass(frozen=True)
class ShortConvolutionSpec:
    """LFM2's mixer: c * convolution(b * x), where b, c and x are projections of the input."""

    heads: int  # a head is one channel
    taps: int
    bias: bool  # of the convolution

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        return {
            "in": tuple(
                LinearSpec(f"conv_{name}", self.heads, hidden, "column", self.heads) for name in "bcx"
            ),
            "o": (LinearSpec("conv_out", hidden, self.heads, "row"),),
        }

    @property
    def norm_widths(self) -> dict[str, int]:
        return {}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        weight = TensorSpec("conv", (self.heads, 1, self.taps), split=True)
        return (weight, TensorSpec("conv_bias", (self.heads,), split=True)) if self.bias else (weight,)

    def states(self, ranks: int) -> dict[str, StateShape]:
        return {"conv": StateShape(self.taps - 1, self.heads // ranks)}


@dataclass(frozen=True)
class DeltaNetSpec:
    """Qwen3.5's gated delta net: convolutions of q, k and v, the delta rule, and a norm that z gates."""

    heads: int  # of q and k
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        keys, values = (self.heads, self.key_size), (self.value_heads, self.value_size)
        return {
            "in": tuple(
                LinearSpec(f"delta_{name}", heads * size, hidden, "column", heads)
                for name, (heads, size) in {"q": keys, "k": keys, "v": values, "z": values}.items()
            ),
            # These are tiny, and an error in a decay would compound from token to token.
            "gates": tuple(
                LinearSpec(name, self.value_heads, hidden, "column", self.value_heads, quantizable=False)
                for name in ("delta_a", "delta_b")
            ),
            "o": (LinearSpec("delta_out", hidden, math.prod(values), "row"),),
        }

    @property
    def norm_widths(self) -> dict[str, int]:
        return {"delta": self.value_size}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        runs = tuple(self.states(1)[name].width for name in "qkv")
        return (
            TensorSpec("conv", (sum(runs), 1, self.taps), split=True, runs=runs),
            *(TensorSpec(name, (self.value_heads,), split=True) for name in ("log_rate", "decay_bias")),
        )

    def states(self, ranks: int) -> dict[str, StateShape]:
        heads = self.value_heads // ranks
        keys = StateShape(self.taps - 1, self.heads // ranks * self.key_size)
        values = StateShape(self.taps - 1, heads * self.value_size)
        delta = StateShape(heads * self.key_size, self.value_size)
        return {"q": keys, "k": keys, "v": values, "delta": delta}


RecurrentSpec = ShortConvolutionSpec | DeltaNetSpec  # the mixers that keep a state in place of a KV cache


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    activation: Literal["silu", "gelu"]
    gated: bool

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        names = ("gate", "up") if self.gated else ("up",)
        return {
            "up": tuple(LinearSpec(name, self.intermediate_size, hidden, "column") for name in names),
            "down": (LinearSpec("down", hidden, self.intermediate_size, "row"),),
        }


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts: a router, and gated MLPs of which it chooses a few for each token."""

    count: int
    intermediate_size: int
    activation: Activation | ClampedSwiglu
    routing: Routing
    shared_size: int = 0  # of one more expert, which every token uses, times the sigmoid of its own logit

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        def mlp(kind: str, size: int, experts: int) -> dict[str, ProjectionSpec]:
            return {
                f"{kind}_{name}": tuple(
                    replace(linear, name=f"{kind}_{linear.name}", experts=experts) for linear in parts
                )
                for name, parts in MlpSpec(size, "silu", gated=True).projections(hidden).items()
            }

        logits = {"router": self.count} | ({"shared_router": 1} if self.shared_size else {})
        # Rounding a router would change which experts it chooses.
        router = tuple(LinearSpec(name, n, hidden, "none", quantizable=False) for name, n in logits.items())
        shared = mlp("shared", self.shared_size, 0) if self.shared_size else {}
        return {"router": router} | mlp("expert", self.intermediate_size, self.count) | shared


@dataclass(frozen=True)
class LayerInputSpec:
    """Gemma 4's per-layer input: a narrow embedding of the token, which the layer gates and adds at its end.

    It is the sum of a table's row and of a projection of the usual embedding. Both hold all layers' inputs
    side by side, and the first layer owns that projection.
    """

    width: int
    activation: Activation
    all_layers_width: int = 0  # only in the first layer

    def projections(self, hidden: int) -> dict[str, ProjectionSpec]:
        shapes = {"input_gate": (self.width, hidden), "input_out": (hidden, self.width)}
        shapes |= {"all_inputs": (self.all_layers_width, hidden)} if self.all_layers_width else {}
        return {name: (LinearSpec(name, *shape, "none"),) for name, shape in shapes.items()}

    def norm_widths(self, hidden: int) -> dict[str, int]:
        return {"after_input": hidden} | ({"all_inputs": self.width} if self.all_layers_width else {})


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | RecurrentSpec  # the part that mixes tokens
    feed_forward: MlpSpec | None
    norms: tuple[str, ...]  # on the residual stream; see Family.norms
    parallel: bool  # the mixer and the feed-forward part read the same normalised input
    tensors: tuple[TensorSpec, ...] = ()
    experts: ExpertsSpec | None = None  # in place of `feed_forward`, or beside it
    own_input: LayerInputSpec | None = None

    @property
    def attention(self) -> AttentionSpec:
        """The mixer of a layer that is known to have attention, such as the usual one that a family gets."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer

    @property
    def cache(self) -> KvSpec | None:
        mixer = self.mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_source is None:
            return KvSpec(mixer.kv_heads, mixer.head_size)
        return None

    @property
    def kv_source(self) -> int | None:
        return self.mixer.kv_source if isinstance(self.mixer, AttentionSpec) else None


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    family: Family
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    biased: frozenset[str]  # the names of the linear layers that have a bias
    embedding_scale: float
    tied_head: bool
    norm_epsilon: float
    logit_softcap: float | None
    context_length: int
    eos_token_ids: frozenset[int]
    pad_token_id: int | None  # only classifiers use it
    quantization: QuantizationConfig | None  # of a checkpoint that comes quantised
    logit_scale: float = 1.0

    @cached_property
    def projections(self) -> dict[tuple[int, str], ProjectionSpec]:
        """The layers' projections, by layer and name. Sites are numbered in the order in which they run."""
        table: dict[tuple[int, str], ProjectionSpec] = {}
        for index, layer in enumerate(self.layers):
            for block in filter(None, (layer.mixer, layer.feed_forward, layer.experts, layer.own_input)):
                for name, parts in block.projections(self.hidden_size).items():
                    table[index, name] = tuple(
                        replace(
                            linear, bias=linear.name in self.biased, layer=index, site=len(table), part=part
                        )
                        for part, linear in enumerate(parts)
                    )
        return table

    @cached_property
    def head(self) -> LinearSpec:
        bias = "head" in self.biased
        return LinearSpec(
            "head", self.vocab_size, self.hidden_size, "column", bias=bias, site=len(self.projections)
        )

    @cached_property
    def embedding(self) -> LinearSpec:
        return LinearSpec("embedding", self.hidden_size, self.vocab_size, "row", site=self.head.site + 1)

    @cached_property
    def linears(self) -> dict[tuple[int | None, str], LinearSpec]:
        """Every linear layer, by layer and name."""
        linears = itertools.chain(*self.projections.values(), (self.head, self.embedding))
        return {(linear.layer, linear.name): linear for linear in linears}

    @cached_property
    def norms(self) -> dict[tuple[int | None, str], NormSpec]:
        """Every norm, by layer and role. Their sites come last, to keep most adapters' tables short."""
        widths: dict[tuple[int | None, str], int] = {(None, "final"): self.hidden_size}
        for index, layer in enumerate(self.layers):
            own = dict.fromkeys(layer.norms, self.hidden_size) | layer.mixer.norm_widths
            own |= layer.own_input.norm_widths(self.hidden_size) if layer.own_input else {}
            widths |= {(index, role): width for role, width in own.items()}
        offset = self.family.norm_offset  # which a delta net's own norm never has
        return {
            (index, role): NormSpec(
                role, width, self.family.layer_norm, index, site, 0 if role == "delta" else offset
            )
            for site, ((index, role), width) in enumerate(widths.items(), self.embedding.site + 1)
        }

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @cached_property
    def windowed_layers(self) -> dict[int, int]:
        """Each layer's sliding window, if other layers have none. They then have a pool of their own."""
        windows = {
            index: layer.mixer.window
            for index, layer in enumerate(self.layers)
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.window
        }
        return windows if len(windows) < len(self.attentions) else {}

    @property
    def rotaries(self) -> list[RotarySpec]:
        return list(dict.fromkeys(each.rotary for each in self.attentions if each.rotary))

    @property
    def input_table_width(self) -> int:
        """The width of the table of per-layer inputs, which has a row for each token. 0 if there is none."""
        return sum(layer.own_input.width for layer in self.layers if layer.own_input)

    @property
    def layer_parameters(self) -> int:
        """The number of weights in all layers' projections."""
        return sum(linear.size for parts in self.projections.values() for linear in parts)

    @property
    def active_parameters(self) -> int:
        """How many of `layer_parameters` one token is multiplied by."""
        idle = sum(
            (each.count - each.routing.top_k) * 3 * each.intermediate_size * self.hidden_size
            for each in (layer.experts for layer in self.layers)
            if each
        )
        return self.layer_parameters - idle

    @property
    def parameters(self) -> int:
        linears = sum(each.size + each.bias * each.size // each.in_features for each in self.linears.values())
        norms = sum(each.width * (1 + each.bias) for each in self.norms.values())
        positions = self.family.learned_positions * self.context_length * self.hidden_size
        tensors = sum(math.prod(each.shape) for layer in self.layers for each in layer.tensors)
        inputs = self.vocab_size * self.input_table_width
        return linears + norms + positions + tensors + inputs - self.tied_head * self.head.size
