"""The engine's interface, in token ids: the jobs that it takes, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

Strategy = Literal["linear", "ties", "dare_linear", "dare_ties", "cat"]
SignMethod = Literal["total", "frequency"]
# The mean of the final hidden states, the last of them, or the adapter's classification head on the last.
Pooling = Literal["mean", "last", "classify"]
# What a pause does with the open jobs: ends them at their next token, lets them finish, or freezes them.
PauseMode = Literal["abort", "wait", "keep"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


@dataclass(frozen=True, slots=True)
class Watermark:
    """A green-list watermark, as in transformers' WatermarkingConfig, whose other defaults apply."""

    gamma: float  # the share of the vocabulary on the green list
    delta: float  # the bias on the green list's logits


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How the next token is chosen. The defaults are greedy, with no penalty."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    typical_p: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (id, what is added to its logit)
    watermark: Watermark | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # LoRAX and TGI count the prompt's tokens too, and divide the frequency by the sequence's length.
    # OpenAI counts generated tokens only, undivided. The repetition penalty always sees the prompt.
    penalize_prompt: bool = False
    seed: int = 0  # unsigned, 64 bits
    top_n: int = 0  # how many of the likeliest tokens to report beside each chosen one
    min_p: float = 0.0
    min_tokens: int = 0  # until the answer has this many, none of `all_stop_token_ids` is sampled
    # The pipeline fills in the rest, from the request's fields.
    all_stop_token_ids: tuple[int, ...] = ()  # the end tokens and the request's `stop_token_ids`
    mask: bytes | None = None  # the tokens that may be sampled at all, in the form of a Constraint's masks
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of two or more tokens that the answer never completes
    processed_logprobs: bool = False  # report those of the distribution that is sampled, not the model's own


@dataclass(frozen=True, slots=True)
class Blend:
    """Several adapters made into one, by LoRAX's `merged_adapters` or as their exact weighted sum (`cat`)."""

    folders: tuple[Path, ...]
    weights: tuple[float, ...]
    strategy: Strategy
    density: float = 0.0
    sign_method: SignMethod = "total"


@dataclass(frozen=True, slots=True)
class AdapterTraits:
    """What the shard reports of an adapter that has passed validation."""

    size_bytes: int  # in the adapter pool
    rank: int  # the highest of its modules
    vocab_size: int  # with the adapter applied; it may be larger or smaller than the base's
    invocation: tuple[int, ...] = ()  # an aLoRA applies from the last occurrence of these tokens
    changes: tuple[str, ...] = ()  # descriptions, as in "DoRA on q, v"
    labels: tuple[str, ...] = ()  # of its classification head, if it has one; it then generates nothing


@dataclass(frozen=True, slots=True)
class AdapterRef:
    """One version of an adapter on disk, which the shard has checked. Equal refs share their weights."""

    folder: Path
    version: str  # changes whenever the files do
    size_bytes: int  # copied from its AdapterTraits, as is `invocation`
    invocation: tuple[int, ...] = ()
    blend: Blend | None = None  # for a blend, `folder` is the first member's and `version` covers all


class AdapterLocation(NamedTuple):
    tier: Literal["device", "host", "disk"]  # the fastest tier that has its weights
    running: int  # how many jobs use it
    pinned: bool = False


class Constraint(Protocol):
    """A grammar's state within one answer."""

    async def masks(self, taken: Sequence[int], drafts: Sequence[int] = ()) -> list[bytes]:
        """Advance by the tokens `taken` since the last call, and return the mask of allowed next tokens.

        One more mask follows for each leading draft token that is allowed. Drafts don't advance the state.
        A mask has a bit for each id, the lowest bit first. Raises a RequestError if the answer can't go on.
        """


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence for the engine to generate or to pool."""

    prompt: tuple[int, ...]
    max_new_tokens: int  # at least 1; pooling ignores it, like the other fields about generating
    stop_token_ids: frozenset[int] = frozenset()  # the request's, and the end tokens unless it ignores them
    sampling: SamplingParams = SamplingParams()
    adapter: AdapterRef | None = None
    prompt_logprobs: bool = False
    constraint: Constraint | None = None
    tenant: str = ""  # only jobs of the same tenant share prefix cache blocks
    cache_salt: str = ""  # and only if their salts are equal
    sample_group: str = ""  # unique to the samples of one prompt, which share it even without a prefix cache
    priority: int = 0  # lower goes first, among the waiting jobs that share one part of the batch
    is_probe: bool = False  # the server's own check of an adapter or of itself, which runs even while paused


class SampledToken(NamedTuple):
    """One generated token. Its logprobs are the model's own, unless the job asks for processed ones."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first
    finish: Literal["length", "eos_token"] | None = None  # set on a job's last token
    rank: int = 0  # only of a prompt's token; 1 if it was the likeliest


class SelfTestResult(NamedTuple):
    checks: int
    largest_error: float
    seconds: float


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What the shard reports about itself and its model."""

    model_type: str
    dtype: str
    device: str
    kernels: str  # the back end, as in "cpu (avx512, 2 threads)"
    vocab_size: int  # the model's, which may exceed the tokenizer's
    eos_token_ids: frozenset[int]  # those of config.json; the tokenizer's files may add more
    context_length: int
    block_size: int
    block_count: int
    adapter_memory: int  # bytes
    quantize: str = ""  # as in "int4 from gptq"
    kv_cache_dtype: str = ""
    adapter_dtype: str = ""
    self_test: SelfTestResult | None = None  # None if it was skipped
    window_block_count: int = 0  # for the layers with a window, if others have none
    slot_count: int = 0  # of recurrent state
    slot_bytes: int = 0


class TokenStream(Protocol):
    """A running job's tokens. Iteration ends after the one with `finish`, or raises a RequestError."""

    cached_tokens: int  # prompt tokens taken from the prefix cache; known from the first token on
    queue_seconds: float  # from submission to its first step; known from the first token on

    @property
    def prompt_logprobs(self) -> Sequence[SampledToken]:
        """The logprobs of the prompt's tokens after the first, if requested. Set with the first token."""

    @property
    def has_more(self) -> bool:
        """Whether the next token can be read without waiting."""

    def __aiter__(self) -> "TokenStream": ...

    async def __anext__(self) -> SampledToken: ...

    def close(self) -> None:
        """Stop the job if it still runs, and free what it holds. May be called more than once."""


class Occupancy(NamedTuple):
    """A snapshot of the engine's jobs, KV cache and adapter pool."""

    waiting: int  # jobs that wait for a place in the batch, or for their adapter
    running: int
    used_blocks: int
    running_adapters: frozenset[AdapterRef]
    waiting_adapters: frozenset[AdapterRef]
    resident_adapters: frozenset[AdapterRef]  # those being loaded included
    adapter_bytes: int
    used_window_blocks: int = 0
    used_slots: int = 0  # of recurrent state, without the idle snapshots


class StepReport(NamedTuple):
    sequences: int
    prefill_tokens: int  # positions computed, the recomputed ones too
    decode_tokens: int  # drafts included
    seconds: float


class Observer:
    """Callbacks for the engine's events, called on the event loop. This base class ignores them."""

    def step_done(self, report: StepReport) -> None: ...

    def preempted(self, sequences: int) -> None: ...

    def drafts_checked(self, drafted: int, accepted: int) -> None: ...

    def adapter_loaded(self, seconds: float) -> None: ...

    def adapter_unloaded(self) -> None: ...

    def shard_restarted(self) -> None: ...


class TokenEngine(Protocol):
    """The engine, as the pipeline, the adapter registry and the routes see it."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def healthy(self) -> bool:
        """False once the engine has stopped for good."""

    @property
    def has_generated(self) -> bool:
        """Whether the engine has generated any token yet."""

    @property
    def progressing(self) -> bool:
        """False while the shard is being restarted, or a step is overdue. Jobs then wait."""

    @property
    def eager_fallbacks(self) -> int:
        """How many decode steps fitted no CUDA graph, and ran eagerly."""

    @property
    def resident_adapters(self) -> frozenset[AdapterRef]:
        """The adapters in the pool, those being loaded included."""

    def occupancy(self) -> Occupancy:
        """Take a snapshot. It walks all open jobs, so call it per scrape and not per request."""

    async def check_adapter(self, folder: Path, blend: Blend | None = None) -> AdapterTraits:
        """Have the shard validate an adapter without loading it. Raises AdapterError with the reason."""

    async def locate_adapters(self, refs: Sequence[AdapterRef]) -> list[AdapterLocation]: ...

    async def pin_adapter(self, ref: AdapterRef, replaces: AdapterRef | None = None) -> None:
        """Load an adapter and keep it in the pool, also across shard restarts. Pins are counted.

        On success, one pin of `replaces` is released. On a RequestError or a cancellation, no pin changes.
        """

    def unpin_adapter(self, ref: AdapterRef) -> None:
        """Release one pin of the adapter, if it has any."""

    def unload_adapter(self, ref: AdapterRef) -> None:
        """Free the adapter's memory once it is unpinned and unused. A later job loads it again."""

    @property
    def is_paused(self) -> bool: ...

    async def pause(self, mode: PauseMode) -> None:
        """Hold new jobs back, and return once the open ones have ended or are frozen.

        An aborted job finishes with "length", before it has `max_new_tokens`.
        """

    def resume(self) -> None: ...

    def reset_prefix_cache(self, recompute_running: bool = False) -> None: ...

    def submit(self, job: Job) -> TokenStream:
        """Queue a job whose ids and lengths are within the model's limits."""

    async def pool(self, job: Job, pooling: Pooling) -> list[float]:
        """One vector for the job's prompt, neither normalised nor softmaxed. Cancelling frees the job."""
