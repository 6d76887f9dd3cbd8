"""What a model family is made of. docs/internals/development.md says how to add one to `families/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from lorikeet_kernels.interface import MOST_TAPS
from lorikeet_server.checkpoint.fields import Count, Fraction, Index, Length, Limit, Positive
from lorikeet_server.model import weight_names as names
from lorikeet_server.model.weight_names import WeightNames

if TYPE_CHECKING:
    from lorikeet_server.model.spec import LayerSpec, ModelSpec

SLIDING, FULL = "sliding_attention", "full_attention"
Taps = Annotated[int, Limit(f"from 2 to {MOST_TAPS}", lambda value: 2 <= value <= MOST_TAPS)]


@dataclass(frozen=True)
class CommonConfig:
    """The fields of config.json that every family reads."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count | None
    num_hidden_layers: Annotated[int, Limit("from 1 to 4096", lambda value: 1 <= value <= 4096)]
    num_attention_heads: Count
    max_position_embeddings: Length
    original_max_position_embeddings: Length | None = None
    hidden_act: Literal["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    tie_word_embeddings: bool | None = False
    # No family has a default: transformers' 2 for Phi and Llama is "#" in Phi-2's and Llama 3's vocabularies.
    eos_token_id: Index | tuple[Index, ...] | None = None
    pad_token_id: int | None = None  # some configs have -1


@dataclass(frozen=True)
class ModelConfig(CommonConfig):
    """Adds the fields that only some families read. With these defaults they change nothing.

    A family with further fields declares them in a subclass, with transformers' defaults.
    """

    default_rope: ClassVar[Mapping[str, object]] = {}  # the rotary scaling if config.json gives none
    states_rotary_magnitude: ClassVar[bool] = False  # in `short_mscale` and `long_mscale`, as Phi-MoE does
    scales_queries: ClassVar[bool] = False  # by their position, as `llama_4_scaling_beta` says

    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    partial_rotary_factor: Fraction | None = None
    rotary_dim: Count | None = None
    rope_local_base_freq: Positive | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: Index = 0
    sliding_window_pattern: Count | None = None
    layer_types: tuple[str, ...] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_layernorm: bool = False
    query_pre_attn_scalar: Positive | None = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None

    @property
    def activation(self) -> Literal["silu", "gelu"]:
        return "gelu" if self.hidden_act.startswith("gelu") else "silu"

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> str:
        """A layer's type if config.json has no `layer_types`."""
        pattern = self.sliding_window_pattern
        return FULL if index < self.max_window_layers or (pattern and (index + 1) % pattern == 0) else SLIDING

    def biased(self) -> tuple[str, ...]:
        """The linear layers to which config.json gives a bias."""
        return ("q", "k", "v", "o") * self.attention_bias + ("gate", "up", "down") * self.mlp_bias

    def kv_heads(self, layer_type: str) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def head_size(self, layer_type: str) -> int:
        return self.head_dim or max(1, self.hidden_size // self.num_attention_heads)


@dataclass(frozen=True)
class Family:
    weight_names: tuple[WeightNames, ...]  # those that its checkpoints use
    # transformers' defaults for config.json. Of ModelConfig's own fields, only those listed here are read.
    defaults: Mapping[str, object]
    fixed: Mapping[str, object] = field(default_factory=dict)  # fields that config.json can't change
    # A field's names in config.json, if it has others. The first that is present counts.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    adapter_names: tuple[WeightNames, ...] = (names.LLAMA, names.PHI_3)  # of other families whose LoRAs fit
    config: type[ModelConfig] = ModelConfig  # every field that a subclass adds is read
    layer_types: tuple[str, ...] = (SLIDING, FULL)  # the values that config.json's `layer_types` may have
    # Makes a layer's spec from the parsed config, the layer's index, and the usual layer: attention and an
    # MLP as ModelConfig describes them. It may raise RefusalError.
    layer: Callable[[Any, int, "LayerSpec"], "LayerSpec"] = lambda config, index, usual: usual
    model: Callable[[Any, "ModelSpec"], "ModelSpec"] = lambda config, usual: usual  # likewise for the rest
    # A layer's norms: "attention" and "mlp" before those parts, "after_attention" and "after_mlp" after them.
    # A part whose norm isn't listed reads the residual stream as it is.
    norms: tuple[str, ...] = ("attention", "mlp")
    parallel: bool = False  # see LayerSpec
    gated_mlp: bool = True
    biased: tuple[str, ...] = ()  # the linear layers that have a bias, whatever config.json says
    learned_positions: bool = False  # a table that is added to the embedding, in place of RoPE
    layer_norm: bool = False  # in place of RMSNorm
    norm_offset: float = 0.0  # added to the norms' stored weights
    scales_embedding: bool = False  # by the square root of the hidden size


def sizes(
    vocab: int, hidden: int, inner: int | None, layers: int, heads: int, context: int
) -> dict[str, object]:
    """The defaults that every family has."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }


# With these defaults, a family reads the two fields of grouped-query attention.
GROUPED = {"num_key_value_heads": None, "head_dim": None}
