"""The requests that every dialect translates to, and the events that come back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.engine.interface import LogprobsMode, Pooling, SamplingParams
from lorikeet_router.text.tokenizer import Tokenizer

FinishReason = Literal["length", "eos_token", "stop_sequence"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # of reasoning, rising
Notation = Literal["json", "xml", "gemma", "python"]  # of a call's arguments; see tools/notation.py

Message = Mapping[str, object]  # `role` and `content` are strings; any other field is for the template


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the whole answer has to match. The fields from `schemas` to `quote` are for tool calls."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]  # "ebnf" is a caller's own, in GBNF or Lark
    text: str
    schemas: tuple[tuple[str, str, bool], ...] = ()  # each tool's name, JSON schema and `strict`
    alternative: "Grammar | None" = None  # what the answer may match instead
    guard: str = ""  # a Lark grammar that has to match together with `alternative`
    notation: Notation = "json"
    quote: int | None = None  # the notation's quotation mark, if that is a special token
    lead: str = ""  # for the other kinds: what comes before the answer, in Lark


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: tuple[Mapping[str, Any], ...]  # in OpenAI's shape; the model is shown all of them
    callable: tuple[str, ...]  # the names of those that this answer may call
    required: bool = False  # whether the answer has to call a tool
    parallel: bool = True  # whether it may make several calls
    introduction: str = ""
    strict: frozenset[str] = frozenset()  # the names of those whose whole schema has to be enforced
    text_format: Grammar | None = None  # what an answer without a call has to match


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation. The pipeline renders it, because the adapter may bring its own chat template."""

    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    variables: Mapping[str, object] = field(default_factory=dict)  # the template's own switches
    tools: Tools | None = None
    continue_final_message: bool = False  # the prompt ends inside the last message
    split_thoughts: bool = False  # where the template or --reasoning-parser says that the model has any
    thinking_budget: int | None = None  # tokens, after which the thoughts are closed


Prompt = str | tuple[int, ...] | Chat


@dataclass(frozen=True, slots=True)
class Request:
    """A request to generate. The caller checks each value's range, and the pipeline the model's limits."""

    prompts: tuple[Prompt, ...]  # they all get the same version of the adapter
    sampling: SamplingParams  # the pipeline fills in each sample's seed
    seed: int | None = None  # None: a random one for each sample
    n: int = 1  # outputs for each prompt
    best_of: int = 1  # if above `n`, this many are sampled, and ranked by their mean logprob
    adapter: AdapterName | BlendName | None = None
    max_new_tokens: int | None = None  # None: as many as fit
    unset: frozenset[str] = frozenset()  # the sampling fields that --generation-config may fill in
    may_fill_context: bool = False  # `max_new_tokens` is cut to what fits, instead of being refused
    truncate: int | None = None  # keep only this many of the prompt's last tokens
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # they end the answer also with `ignore_eos`
    keep_stop: bool = False  # whether the stop string, or the text of the stop token, stays in the text
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    logprobs_mode: LogprobsMode | None = None  # None: that of --logprobs-mode
    prompt_logprobs: bool = False
    prompt_top_n: int = 0  # each prompt token gets this many of the likeliest, or `sampling.top_n` if more
    add_special_tokens: bool | None = None  # BOS and its like; None: only to a plain text
    skip_special_tokens: bool = True  # in the answer's text
    cache_salt: str = ""
    priority: int = 0
    grammar: Grammar | None = None

    @property
    def samples(self) -> int:
        """How many sequences are generated for each prompt."""
        return max(self.n, self.best_of)


def starts_own_text(prompt: Prompt) -> bool:
    """Whether the answer is a text of its own, which doesn't start with SentencePiece's space."""
    return isinstance(prompt, Chat) and not prompt.continue_final_message


def callable_tools(prompt: Prompt) -> Tools | None:
    """Return the prompt's tools if the answer may call any. They replace the request's grammar."""
    tools = prompt.tools if isinstance(prompt, Chat) else None
    return tools if tools is not None and tools.callable else None


@dataclass(frozen=True, slots=True)
class PoolRequest:
    """A request for one vector for each prompt, all from the same version of the adapter."""

    prompts: tuple[str | tuple[int, ...], ...]
    pooling: Pooling
    adapter: AdapterName | BlendName | None = None
    truncate: int | None = None
    add_special_tokens: bool = True


class Tokenized(NamedTuple):
    text: str  # after the chat template, if there is one
    spans: Iterable[tuple[int, str, tuple[int, int]]]  # id, piece of the vocabulary, characters of `text`
    tokenizer: Tokenizer


class ToolCallDelta(NamedTuple):
    position: int  # of the call among the answer's calls
    name: str | None  # set in a call's first delta
    arguments: str  # the next stretch of the arguments' JSON


class Token(NamedTuple):
    """The event for one generated token: its text, thoughts and tool-call deltas, and the finish reason."""

    id: int
    logprob: float  # always finite
    text: str  # may be empty, or include text held back earlier; all texts join to the answer
    offset: int  # characters decoded before this token
    special: bool  # a control token that adds no text
    top: tuple[tuple[int, float], ...]  # (id, logprob), likeliest first
    finish: FinishReason | None  # set on the last token
    calls: Sequence[ToolCallDelta] = ()  # their text is not in `text`
    thought: str = ""  # reasoning text, which is not in `text` either
    stop_reason: str | int | None = None  # the request's stop string or stop token that ended the answer


@dataclass(frozen=True, slots=True)
class Timings:
    """Where a request's time went, in seconds."""

    preparation: float  # fetching the adapter, tokenising and checking
    queue: float
    first_token: float  # from leaving the queue
    inference: float  # from leaving the queue to the last token

    @property
    def total(self) -> float:
        return self.preparation + self.queue + self.inference
