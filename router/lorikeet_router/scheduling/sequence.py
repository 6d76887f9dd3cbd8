"""One job in the scheduler: a count of tokens known, and a count sent to be computed."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lorikeet_router.engine.interface import Job, Pooling
from lorikeet_router.scheduling.cache.blocks import block_hash
from lorikeet_router.scheduling.drafts import NgramProposer


@dataclass(eq=False, slots=True)
class ShareGroup:
    """The fair-queueing state of a tenant or, without tenants, of an adapter. See queue.py."""

    members: int = 0
    last_finish: int = 0
    worst_priority: float = -math.inf  # the highest `Job.priority` that a member has had


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    job: Job
    tokens: list[int]  # the prompt, then what the shard has reported
    max_new_tokens: int  # the job's, unless it was aborted
    adapter_from: int = 0  # the first position that its adapter acts on
    pooling: Pooling | None = None  # it then yields a vector in place of a token
    group: ShareGroup | None = None  # once its adapter is loaded
    virtual_finish: tuple[int, int] = (0, 0)  # its place in the queue; lower comes first
    adapter: int | None = None  # the shard's id for its adapter, while that is loaded
    digest: bytes = b""  # of its adapter's weights
    rotary_length: int = 0
    cache_salt: str | None = None  # None if its blocks stay out of the prefix cache
    prompt_hash: int = 0  # equal for sequences that would compute the same blocks for their prompts

    overdue_at: float = 0.0  # while it waits: from when it may preempt others
    admitted_at: float = 0.0
    protected_until: float = math.inf  # the end of its time slice; infinite until the slice has started
    lost_tokens: int = 0  # the most that a preemption has discarded; up to here it is only recomputing
    losing_adapter: bool = False  # preempted to free its adapter, and not yet released by the shard
    is_frozen: bool = False  # by a pause

    scored: int = 0  # the prompt logprobs reported so far
    proposer: NgramProposer | None = None
    drafts: list[int] = field(default_factory=list)  # guesses of its next tokens
    masks: list[bytes] = field(default_factory=list)  # the grammar's, for its next token and each draft
    mask_on_time: bool = True  # its last mask came in time, so the next is worth waiting for

    tokens_in_flight: int = 0  # tokens that steps in flight will sample
    steps_in_flight: int = 0
    on_shard: bool = False

    blocks: list[int] = field(default_factory=list)  # empty unless it is running
    sent_tokens: int = 0  # cached, computed or in flight
    sent_blocks: int = 0  # how much of its block table the shard has
    published_blocks: int = 0  # how many have been offered to the prefix cache
    freed_blocks: int = 0  # the first blocks, which a sliding window has passed; others may own them now
    capacity: int = 0  # the tokens that all its block tables cover
    _hashes: list[bytes] = field(default_factory=list)

    # Only for models with more than one cache group.
    resume_points: set[int] = field(default_factory=set)
    window_blocks: list[int] = field(default_factory=list)
    sent_window_blocks: int = 0
    freed_window_blocks: int = 0
    slot: int = 0  # its own, while it runs
    snapshots: dict[int, int] = field(default_factory=dict)  # the other slots that it holds, by position
    answer_snapshot: list[bytes] = field(default_factory=list)  # the hash of its latest, if it added that
    alone_until: int = 0  # the end of the Work whose failed step lost its state

    @property
    def length(self) -> int:
        return len(self.tokens) + self.tokens_in_flight

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def uncomputed_tokens(self) -> int:
        """The tokens to compute before its next one can be sampled; 0 if the last is being sampled."""
        length = len(self.tokens) + self.tokens_in_flight
        return length - self.sent_tokens if length - len(self.job.prompt) < self.max_new_tokens else 0

    @property
    def has_started(self) -> bool:
        """Whether it is running, or has begun a time slice since it last got its adapter."""
        return bool(self.blocks) or self.protected_until < math.inf

    @property
    def lacks_mask(self) -> bool:
        return self.job.constraint is not None and not self.masks

    @property
    def is_schedulable(self) -> bool:
        return self.uncomputed_tokens > 0 and not self.lacks_mask

    @property
    def score_from(self) -> int | None:
        """The first position whose logits are still wanted for the prompt's logprobs."""
        return self.scored if self.job.prompt_logprobs and self.scored < len(self.job.prompt) - 1 else None

    @property
    def cacheable_tokens(self) -> int:
        """How many of its first tokens may come from the prefix cache, which holds no outputs."""
        if self.pooling:
            return 0
        return len(self.tokens) - 1 if self.score_from is None else self.score_from

    @property
    def known_hashes(self) -> list[bytes]:
        return self._hashes

    def drop_blocks(self) -> None:
        self.lost_tokens = max(self.lost_tokens, self.sent_tokens)
        self.blocks, self.window_blocks, self.snapshots, self.drafts = [], [], {}, []
        self.sent_tokens = self.sent_blocks = self.sent_window_blocks = self.freed_blocks = self.capacity = 0

    def reset_after_shard_loss(self) -> None:
        self.drop_blocks()
        self.group, self.adapter, self.on_shard = None, None, False
        self.tokens_in_flight = self.steps_in_flight = 0
        self.losing_adapter, self.protected_until = False, math.inf

    def set_rotary_length(self, length: int) -> None:
        if length != self.rotary_length:
            self.rotary_length, self._hashes = length, []

    def block_hashes(self, first: int, end: int, block_size: int) -> Iterator[bytes]:
        """Yield the hashes of these full blocks. Earlier blocks must have been hashed already."""
        for index in range(first, end):
            if index == len(self._hashes):
                parent = self._hashes[-1] if self._hashes else self._root_hash()
                # Earlier blocks are the base model's, and are shared with it.
                if self.digest and index == self.adapter_from // block_size:
                    parent = block_hash(parent + self.digest, [self.adapter_from])
                self._hashes.append(
                    block_hash(parent, self.tokens[index * block_size : (index + 1) * block_size])
                )
            yield self._hashes[index]

    def _root_hash(self) -> bytes:
        salt = hashlib.sha256(ascii((self.job.tenant, self.cache_salt)).encode()).digest()
        return block_hash(salt, [self.rotary_length])
