"""The rotary fields of config.json, under transformers 4's keys and 5's."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lorikeet_server.checkpoint.fields import (
    FLAG,
    FRACTION,
    NULL,
    NUMBER,
    POSITIVE,
    POSITIVES,
    Schema,
    parse_fields,
    whole,
)
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.errors import RefusalError

_LONGEST_DYNAMIC = 1 << 20  # each length has its own row of frequencies


class RopeOverride(NamedTuple):
    """--rope-scaling and --rope-factor."""

    kind: str
    factor: float


@dataclass(frozen=True)
class RotarySpec:
    kind: str  # a key of _FIELDS
    size: int  # the dimensions of a head that are rotated
    theta: float
    original_length: int  # the context before scaling
    factor: float = 1.0
    magnitude: float = 1.0  # of the cosines and sines
    # llama3 and yarn: a frequency with fewer turns in the original length is scaled, one with more is not.
    turns: tuple[float, float] = (0, 0)
    truncate: bool = True  # yarn
    divisors: tuple[tuple[float, ...], ...] = ()  # longrope: of the frequencies, when short and when long

    @property
    def switch(self) -> int:
        """The length past which the frequencies change, or 0 if they never do."""
        return self.original_length if self.kind in ("longrope", "dynamic") else 0

    @property
    def stretched_length(self) -> int:
        """The context that the scaling is meant for; 0 if `max_position_embeddings` always says it."""
        if self.kind not in ("linear", "dynamic", "yarn"):
            return 0
        longest = _LONGEST_DYNAMIC if self.kind == "dynamic" else 2**31 - 1
        return int(min(self.original_length * self.factor, longest))

    def overridden(self, override: RopeOverride) -> "RotarySpec":
        return _checked(replace(self, kind=override.kind, factor=override.factor))


_REQUIRED, _OPTIONAL = (POSITIVE, None), (POSITIVE | NULL, None)
_FIELDS: dict[str, Schema] = {
    "default": {},
    "linear": {"factor": _REQUIRED},
    "dynamic": {"factor": _REQUIRED},
    "llama3": dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), _REQUIRED),
    "yarn": {
        **dict.fromkeys(("factor", "attention_factor", "beta_slow", "beta_fast"), _OPTIONAL),
        **dict.fromkeys(("mscale", "mscale_all_dim"), (NUMBER | NULL, None)),
        "truncate": (FLAG, True),
    },
    "longrope": {
        **dict.fromkeys(("factor", "attention_factor"), _OPTIONAL),
        **dict.fromkeys(("short_factor", "long_factor"), (POSITIVES, None)),
    },
}


def read_rotary(block: object, config: Any, theta: float, head_size: int) -> RotarySpec:
    """`block` is `rope_scaling` or `rope_parameters`. `config` has the parsed fields beside it."""
    kind, context = _kind_of(block), config.max_position_embeddings
    assert isinstance(block, dict)
    shared: Schema = {
        "rope_theta": (POSITIVE, theta),
        "partial_rotary_factor": (FRACTION | NULL, config.partial_rotary_factor),
        "original_max_position_embeddings": (whole(2) | NULL, None),
    }
    fields = parse_fields({**shared, **_FIELDS[kind]}, block, "config.json's rotary scaling")
    share = fields["partial_rotary_factor"] if config.partial_rotary_factor else None
    size = min(config.rotary_dim or int(head_size * (share or 1)), head_size)
    original = context
    if kind in ("llama3", "yarn", "longrope"):  # as in transformers, the field beside the block wins
        original = (
            config.original_max_position_embeddings or fields["original_max_position_embeddings"] or context
        )
    factor = fields.get("factor") or context / original
    rotary = RotarySpec(kind, size, float(fields["rope_theta"]), original, factor)
    if kind == "llama3":
        rotary = replace(rotary, turns=(fields["low_freq_factor"], fields["high_freq_factor"]))
    elif kind == "yarn":
        turns = fields["beta_slow"] or 1, fields["beta_fast"] or 32
        magnitude = fields["attention_factor"] or _yarn_magnitude(factor, fields)
        rotary = replace(rotary, turns=turns, truncate=fields["truncate"], magnitude=magnitude)
    elif kind == "longrope":
        divisors = tuple(fields["short_factor"]), tuple(fields["long_factor"])
        magnitude = fields["attention_factor"] or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        rotary = replace(rotary, divisors=divisors, magnitude=magnitude)
    return _checked(rotary)


def _kind_of(block: object) -> str:
    kind = block
    if isinstance(block, dict):
        plain = set(block) <= {"rope_theta", "partial_rotary_factor"}
        kind = block.get("rope_type") or block.get("type") or ("default" if plain else block)
        # Phi-3's first code had both these names for LongRoPE. Its `yarn` is not that of other models.
        if kind == "su" or (kind == "yarn" and "short_factor" in block):
            return "longrope"
        if isinstance(kind, str) and kind in _FIELDS:
            return kind
    raise RefusalError(
        f"config.json's rotary scaling is {brief(kind)}, which isn't supported; "
        f"choose a model whose `rope_type` is one of {', '.join(_FIELDS)}"
    )


def _yarn_magnitude(factor: float, fields: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if fields["mscale"] and fields["mscale_all_dim"]:
        return float((1 + growth * fields["mscale"]) / (1 + growth * fields["mscale_all_dim"]))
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
