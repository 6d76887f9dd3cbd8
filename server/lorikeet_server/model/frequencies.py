"""The rotary frequencies of each kind of scaling.

They are computed in float32, as in training: at position 100,000, a frequency's last bit is 0.006 radians.
"""

import math

import torch
from torch import Tensor

from lorikeet_server.model.rotary import RotarySpec


def frequencies_of(rotary: RotarySpec) -> Tensor:
    """[rows, pairs]; Rotary in interface.py says which row a token takes."""
    exponents = torch.arange(0, rotary.size, 2, dtype=torch.float32) / rotary.size
    periods = (rotary.theta**exponents)[None]  # in positions for one radian
    match rotary.kind:
        case "linear":
            return periods.reciprocal() / rotary.factor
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


def _yarn_ramp(rotary: RotarySpec) -> Tensor:
    """How far each pair is scaled, from 0 to 1."""
    last, first = (
        rotary.size / 2 * math.log(rotary.original_length / (turns * math.tau), rotary.theta)
        for turns in rotary.turns
    )
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.size - 1)
    return ((torch.arange(rotary.size // 2) - first) / (last - first or 0.001)).clamp(0, 1)
