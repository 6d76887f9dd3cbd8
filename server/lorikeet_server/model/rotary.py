"""RoPE: its settings in config.json, under transformers 4's keys and 5's, and the frequencies they give."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lorikeet_server.checkpoint.fields import Fraction, Length, Positive, parse_fields
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.family import ModelConfig

# The kinds of scaling, and the fields that each must have.
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
    "longrope": ("short_factor", "long_factor"),
}
_LONGEST_DYNAMIC = 1 << 20  # each length has its own row of frequencies


class RopeOverride(NamedTuple):
    """The values of --rope-scaling and --rope-factor."""

    kind: str
    factor: float


@dataclass(frozen=True)
class RotarySpec:
    kind: str  # a key of _KINDS
    size: int  # the dimensions of a head that are rotated
    theta: float
    original_length: int  # the context before scaling
    factor: float = 1.0
    magnitude: float = 1.0  # of the cosines and sines
    # llama3 and yarn: a frequency with fewer turns in the original length is scaled, one with more is not.
    turns: tuple[float, float] = (0, 0)
    truncate: bool = True  # yarn
    divisors: tuple[tuple[float, ...], ...] = ()  # longrope: the short factors and the long factors
    turning_pairs: int = 0  # proportional: the pairs after these have a frequency of 0
    # Ministral 3's beta and L: it multiplies the query at position p by 1 + beta ln(1 + p // L).
    query_growth: tuple[float, int] | None = None

    @property
    def switch(self) -> int:
        """The length past which the frequencies change, or 0 if they never do."""
        return self.original_length if self.kind in ("longrope", "dynamic") else 0

    @property
    def stretched_length(self) -> int:
        """The context length that the scaling gives, or 0 if that is just `max_position_embeddings`."""
        if self.kind not in ("linear", "dynamic", "yarn"):
            return 0
        longest = _LONGEST_DYNAMIC if self.kind == "dynamic" else 2**31 - 1
        return int(min(self.original_length * self.factor, longest))

    def overridden(self, override: RopeOverride) -> "RotarySpec":
        return _checked(replace(self, kind=override.kind, factor=override.factor))


@dataclass(frozen=True)
class _RopeParameters:
    rope_theta: Positive | None = None
    partial_rotary_factor: Fraction | None = None
    original_max_position_embeddings: Length | None = None
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    short_mscale: Positive | None = None
    long_mscale: Positive | None = None
    llama_4_scaling_beta: float | None = None


def read_rotary(block: object, config: ModelConfig, theta: float, head_size: int) -> RotarySpec:
    """Parse `block`, the value of `rope_scaling` or `rope_parameters`. `theta` is its default base."""
    kind, context = _kind_of(block), config.max_position_embeddings
    assert isinstance(block, dict)
    rope = parse_fields(_RopeParameters, block, "config.json's rotary scaling")
    for name in _KINDS[kind]:
        if not getattr(rope, name):
            raise RefusalError(f"config.json's rotary scaling is {kind}, and has no `{name}`; add it")
    rotated = (
        (rope.partial_rotary_factor or config.partial_rotary_factor) if config.partial_rotary_factor else 1
    )
    size = min(config.rotary_dim or int(head_size * rotated), head_size)
    original = context
    if kind in ("llama3", "yarn", "longrope"):  # as in transformers, the field beside the block wins
        original = config.original_max_position_embeddings or rope.original_max_position_embeddings or context
    factor = rope.factor or context / original
    rotary = RotarySpec(kind, size, rope.rope_theta or theta, original, factor)
    if kind == "llama3":
        assert rope.low_freq_factor and rope.high_freq_factor
        rotary = replace(rotary, turns=(rope.low_freq_factor, rope.high_freq_factor))
    elif kind == "yarn":
        turns = rope.beta_slow or 1, rope.beta_fast or 32
        magnitude = rope.attention_factor or _yarn_magnitude(factor, rope)
        rotary = replace(rotary, turns=turns, truncate=rope.truncate, magnitude=magnitude)
    elif kind == "longrope":
        magnitude = rope.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        rotary = replace(rotary, divisors=(rope.short_factor, rope.long_factor), magnitude=magnitude)
    elif kind == "proportional":
        pairs = int((rope.partial_rotary_factor or rotated) * head_size // 2)
        rotary = replace(rotary, size=head_size, turning_pairs=pairs)
    if config.scales_queries and rope.llama_4_scaling_beta:
        length = rope.original_max_position_embeddings or context
        rotary = replace(rotary, query_growth=(rope.llama_4_scaling_beta, length))
    if config.states_rotary_magnitude and kind != "default":
        if not rope.short_mscale or rope.short_mscale != rope.long_mscale:
            raise RefusalError(
                f"config.json's rotary scaling has {rope.short_mscale} for `short_mscale` and "
                f"{rope.long_mscale} for `long_mscale`; choose a model that has one number for both"
            )
        rotary = replace(rotary, magnitude=rope.short_mscale)
    return _checked(rotary)


def _kind_of(block: object) -> str:
    kind = block
    if isinstance(block, dict):
        plain = set(block) <= {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
        kind = block.get("rope_type") or block.get("type") or ("default" if plain else block)
        # Phi-3's first code had both these names for LongRoPE. Its `yarn` is not that of other models.
        if kind == "su" or (kind == "yarn" and "short_factor" in block):
            return "longrope"
        if kind == "mrope" and "mrope_section" in block:  # its three positions are equal for text
            return "default"
        if isinstance(kind, str) and kind in _KINDS:
            return kind
    raise RefusalError(
        f"config.json's rotary scaling is {brief(kind)}, which isn't supported; "
        f"choose a model whose `rope_type` is one of {', '.join(_KINDS)}"
    )


def _yarn_magnitude(factor: float, rope: _RopeParameters) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def _checked(rotary: RotarySpec) -> RotarySpec:
    if rotary.size % 2 or rotary.size < (4 if rotary.kind == "dynamic" else 2):
        raise RefusalError(
            f"config.json rotates {rotary.size} dimensions of a head; make that number even, or larger"
        )
    if rotary.theta <= 1:
        raise RefusalError(f"config.json has {rotary.theta} for `rope_theta`; make it a number above 1")
    for name, divisors in zip(("short_factor", "long_factor"), rotary.divisors, strict=False):
        if len(divisors) != rotary.size // 2:
            raise RefusalError(
                f"config.json's `{name}` has {len(divisors)} numbers, and a head has {rotary.size // 2} "
                "rotated pairs; take the config that belongs to the model"
            )
    return rotary


def frequencies_of(rotary: RotarySpec) -> Tensor:
    """The frequencies as [rows, pairs]; Rotary in interface.py says which row a token uses.

    They are computed in float32, as in training: at position 100,000, their last bit is 0.006 radians.
    """
    exponents = torch.arange(0, rotary.size, 2, dtype=torch.float32) / rotary.size
    periods = (rotary.theta**exponents)[None]  # in positions for one radian
    match rotary.kind:
        case "linear":
            return periods.reciprocal() / rotary.factor
        case "proportional":
            return (
                periods.reciprocal() / rotary.factor * (torch.arange(len(exponents)) < rotary.turning_pairs)
            )
        case "dynamic":
            lengths = torch.arange(
                rotary.original_length, max(rotary.original_length, rotary.stretched_length) + 1
            )
            stretch = rotary.factor * lengths[1:, None] / rotary.original_length - (rotary.factor - 1)
            thetas = rotary.theta * stretch ** (rotary.size / (rotary.size - 2))
            periods = torch.cat([periods, thetas**exponents])
        case "longrope":
            periods = torch.tensor(rotary.divisors, dtype=torch.float32) * periods
        case "llama3":
            plain, (few, many) = periods.reciprocal(), rotary.turns
            turns = rotary.original_length / (math.tau / plain)
            kept = ((turns - few) / (many - few)).clamp(0, 1)
            return torch.where(turns > many, plain, (1 - kept) * plain / rotary.factor + kept * plain)
        case "yarn":
            kept = 1 - _yarn_ramp(rotary)
            return (rotary.factor * periods).reciprocal() * (1 - kept) + periods.reciprocal() * kept
    return periods.reciprocal()


def query_scales(growth: float, length: int, positions: int) -> Tensor:
    """What multiplies the query at each position, as [positions, 1]. See RotarySpec.query_growth."""
    return 1 + growth * torch.log1p(torch.arange(positions)[:, None] // length)


def _yarn_ramp(rotary: RotarySpec) -> Tensor:
    """How far YaRN scales each pair, from 0 to 1."""
    last, first = (
        rotary.size / 2 * math.log(rotary.original_length / (turns * math.tau), rotary.theta)
        for turns in rotary.turns
    )
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.size - 1)
    return ((torch.arange(rotary.size // 2) - first) / (last - first or 0.001)).clamp(0, 1)
