"""What the scheduler asks of a shard, and what it tells the requests. shard.proto has the same shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorikeet_router.engine.interface import AdapterRef, Constraint, Job, Pooling, SampledToken
from lorikeet_router.errors import GenerationError, RequestError
from lorikeet_router.scheduling.rotary import RotaryRule


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    block_size: int
    block_count: int
    adapter_memory: int  # bytes
    batch_size: int  # sequences that hold blocks at once
    step_tokens: int  # a step's prefill, counted in tokens at the start of a prompt
    keys_per_token: int  # attending to this many keys doubles a token's cost
    attention_span: int  # the most keys that a token attends to
    rotary: RotaryRule
    prefix_caching: bool = True
    head_cost: float = 0.0  # what a prompt token's logprob adds to its cost
    speculate: int = 0  # the most drafts of one sequence in a step
    step_costs: tuple[float, ...] = ()  # of decoding 1, 2, 3... rows; drafts fill a step only up to the last
    self_drafts: bool = False  # whether the shard has a 4-bit copy of the model to draft with
    window: int = 0  # of the layers that have a pool of blocks of their own; see cache/groups.py
    window_block_count: int = 0  # 0 if there is no such pool
    slot_count: int = 0  # of recurrent state; 0 if the model has none


@dataclass(slots=True)
class Start:
    """A sequence that is new to the shard, or resumes after a preemption."""

    sequence: int
    job: Job
    tokens: tuple[int, ...]  # the prompt and, after a preemption, what was generated before it
    adapter: int | None
    cached_tokens: int
    rotary_length: int
    adapter_from: int
    score_from: int | None
    pooling: Pooling | None


@dataclass(slots=True)
class Work:
    """One sequence's part of a step: `count` tokens from `position` on."""

    sequence: int
    position: int
    count: int
    new_blocks: list[int]
    sample: bool
    drafts: Sequence[int] = ()
    masks: Sequence[bytes] = ()
    new_window_blocks: Sequence[int] = ()
    slot: int = 0
    state_writes: Sequence[tuple[int, int]] = ()  # (count, slot)
    alone: bool = False
    guess: int = 0  # in a draft step: the most tokens to draft


@dataclass(slots=True)
class SchedulerOutput:
    """One step, as the changes since the step before. `releases` are sequences for the shard to forget."""

    releases: list[int]
    starts: list[Start]
    work: list[Work]
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class AdapterLoad:
    adapter: int
    ref: AdapterRef


@dataclass(frozen=True, slots=True)
class AdapterUnload:
    """Frees an adapter. It must finish before any later load starts, which may need its memory."""

    adapter: int


@dataclass(frozen=True, slots=True)
class MaskRequest:
    """Asks a grammar to advance past the tokens `taken`, and for the masks of the next token and drafts."""

    sequence: int
    constraint: Constraint
    taken: tuple[int, ...]
    drafts: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The next chunk of a prompt's tokens, with their logprobs."""

    tokens: tuple[SampledToken, ...]


@dataclass(frozen=True, slots=True)
class PoolingOutput:
    vector: list[float]


class StateLostError(GenerationError):
    """A failed step may have overwritten a sequence's recurrent state. The scheduler then recomputes it."""


Output = PromptLogprobs | SampledToken | PoolingOutput | RequestError  # the last two end a sequence
Outcome = tuple[int, Output]
