"""A sequence's sampling parameters, as the back end's choice for its next token."""

from collections.abc import Callable, Sequence

from lorikeet_kernels.interface import Choice
from lorikeet_proto.shard_pb2 import Sampling

_MASK = 2**64 - 1


def chooser(sampling: Sampling, prompt_length: int, vocab_size: int) -> Callable[[Sequence[int]], Choice]:
    """A function from the sequence's tokens so far to the choice of the next one."""
    seed, penalize_prompt = sampling.seed, sampling.penalize_prompt
    fixed = Choice(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        counted_from=0 if penalize_prompt else prompt_length,
        top_n=min(sampling.top_n, vocab_size),
    )
    penalized = (fixed.repetition_penalty, fixed.frequency_penalty, fixed.presence_penalty) != (1, 0, 0)

    def choose(tokens: Sequence[int]) -> Choice:
        choice = fixed._replace(draw=uniform(seed, len(tokens))) if fixed.temperature > 0 else fixed
        if not penalized:
            return choice
        frequency_penalty = fixed.frequency_penalty / (len(tokens) if penalize_prompt else 1)
        return choice._replace(history=tokens, frequency_penalty=frequency_penalty)

    return choose


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that a recomputed sequence draws the same."""
    # Mixing the seed first keeps the streams of neighbouring seeds apart.
    return (_mix(_mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
