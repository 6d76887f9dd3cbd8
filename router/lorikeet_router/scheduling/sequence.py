"""One job in the scheduler: a count of tokens known, and a count sent to be computed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from lorikeet_router.jobs import Job, Pooling
from lorikeet_router.scheduling.blocks import block_key
from lorikeet_router.scheduling.drafts import Drafter


@dataclass(eq=False, slots=True)
class Flow:
    """The sequences that share one fair part of the batch; see queue.py."""

    members: int = 0
    served_until: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    job: Job
    tokens: list[int]  # the prompt, then what the shard has reported
    adapter_from: int = 0  # the first position that its adapter acts on
    pooling: Pooling | None = None  # it then yields a vector in place of a token
    flow: Flow | None = None  # once its adapter is loaded
    turn: tuple[int, int] = (0, 0)  # its place in the queue; lower comes first
    adapter: int | None = None
    digest: bytes = b""
    rotary_length: int = 0

    scored: int = 0  # the prompt logprobs reported so far
    drafter: Drafter | None = None
    drafts: list[int] = field(default_factory=list)  # guesses of its next tokens
    masks: list[bytes] = field(
        default_factory=list
    )  # under a constraint: for its next token, and each draft's
    punctual: bool = True  # its last mask came in time, so the next is worth waiting for

    unseen: int = 0  # tokens that steps in flight will sample
    steps_in_flight: int = 0
    on_shard: bool = False

    blocks: list[int] = field(default_factory=list)  # empty unless it is running
    sent_tokens: int = 0
    sent_blocks: int = 0
    published_blocks: int = 0
    freed_blocks: int = 0  # its first, which a sliding window has left behind; others may have them now
    _keys: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def due(self) -> int:
        """The tokens to compute before its next one can be sampled; 0 if the last is being sampled."""
        generated = self.length - len(self.job.prompt)
        return self.length - self.sent_tokens if generated < self.job.max_new_tokens else 0

    @property
    def lacks_mask(self) -> bool:
        return self.job.constraint is not None and not self.masks

    @property
    def can_go_on(self) -> bool:
        return self.due > 0 and not self.lacks_mask

    @property
    def score_from(self) -> int | None:
        """The first position whose logits are still wanted for the prompt's logprobs."""
        return self.scored if self.job.prompt_logprobs and self.scored < len(self.job.prompt) - 1 else None

    @property
    def skippable(self) -> int:
        """How many of its first tokens may come from the cache, which holds no position's output."""
        if self.pooling:
            return 0
        return len(self.tokens) - 1 if self.score_from is None else self.score_from

    @property
    def known_keys(self) -> list[bytes]:
        return self._keys

    def drop_blocks(self) -> None:
        self.blocks, self.drafts = [], []
        self.sent_tokens = self.sent_blocks = self.freed_blocks = 0

    def leave_lost_shard(self) -> None:
        self.drop_blocks()
        self.flow, self.adapter, self.on_shard = None, None, False
        self.unseen = self.steps_in_flight = 0

    def set_rotary_length(self, length: int) -> None:
        if length != self.rotary_length:
            self.rotary_length, self._keys = length, []

    def keys(self, first: int, end: int, block_size: int) -> Iterator[bytes]:
        """The keys of these full blocks. Those before `first` must have been asked for already."""
        for index in range(first, end):
            if index == len(self._keys):
                parent = self._keys[-1] if self._keys else self._root_key()
                # Earlier blocks are the base model's, and are shared with it.
                if self.digest and index == self.adapter_from // block_size:
                    parent = block_key(parent + self.digest, [self.adapter_from])
                self._keys.append(
                    block_key(parent, self.tokens[index * block_size : (index + 1) * block_size])
                )
            yield self._keys[index]

    def _root_key(self) -> bytes:
        salt = hashlib.sha256(b"tenant " + self.job.tenant.encode(errors="surrogatepass")).digest()
        return block_key(salt, [self.rotary_length])
