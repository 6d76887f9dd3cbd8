"""One sequence's output: the engine's token ids become thoughts, text and tool calls."""

import asyncio
import time
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.engine.interface import Job, SampledToken, TokenStream
from lorikeet_router.errors import AdapterError, IncompleteError
from lorikeet_router.pipeline.request import (
    FinishReason,
    Prompt,
    Request,
    Timings,
    Token,
    Tools,
    starts_own_text,
)
from lorikeet_router.structured.reasoning import Phase, Reader
from lorikeet_router.structured.tools.parser import CallReader
from lorikeet_router.structured.tools.syntax import CallSyntax
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.stops import StopMatcher
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.concurrency import gather

# This stands for a logprob of minus infinity, since JSON has no infinity and clients refuse null.
_LOWEST_LOGPROB = -9999.0
# A reader with a backlog yields to the event loop after this many tokens, so that other streams go on.
_TOKENS_PER_TURN = 256


class ToolCallParser:
    """Splits a sequence's text into content and tool calls. Stop strings end the content, never a call."""

    def __init__(self, tools: Tools, syntax: CallSyntax, tokenizer: Tokenizer, request: Request) -> None:
        self.reader = CallReader(tools, syntax)
        self._tokenizer = tokenizer
        # The special tokens of the syntax, with their text. They are never content.
        self.marks = dict(syntax.special) | ({} if syntax.lead is None else {syntax.lead: ""})
        self._skips_special = request.skip_special_tokens
        self._stops = StopMatcher(request.stop, keep=request.keep_stop)

    def parse(self, token: Token, may_stop: bool = True) -> Token:
        is_last, was_calling = token.finish is not None, self.reader.calls > 0
        interrupts = self._tokenizer.is_special(token.id) and token.id not in self.marks
        text, parts = self.reader.add(token.text + self.marks.get(token.id, ""), is_last or interrupts)
        content = ""
        if not was_calling:
            is_skipped = interrupts and (self._skips_special or token.special)
            special = self._tokenizer.label(token.id) if is_skipped else ""
            content = self._stops.add(text, special, may_stop=may_stop)
            if self._stops.stopped:
                return token._replace(text=content, finish="stop_sequence", stop_reason=self._stops.stopped)
            if is_last or parts:
                content += self._stops.flush()
        return token._replace(text=content, calls=parts)


class Generation:
    """An async iterator over one sequence's tokens. The last one has `finish` set."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        job: Job,
        stream: TokenStream,
        adapter: ResolvedAdapter | None,
        tokenizer: Tokenizer,
        arrived_at: float,
        scorer: "Generation | None",
        parser: ToolCallParser | None,
        thoughts: Reader | None,
    ) -> None:
        """Wrap a job's stream. `scorer` is another sample that computes the prompt's logprobs, if any."""
        self.prompt = job.prompt
        self.max_new_tokens = job.max_new_tokens
        self.adapter = adapter
        self.tokenizer = tokenizer  # the adapter's, if it has its own
        self.seed = job.sampling.seed if job.sampling.temperature > 0 else None
        self.generated_tokens = 0
        self.finish: FinishReason | None = None
        self.stop_reason: str | int | None = None  # as in the last token
        self._request = request
        self._stream = stream
        self._scorer = scorer
        self._started = asyncio.Event()
        self._detokenizer = Detokenizer(
            tokenizer, () if starts_own_text(prompt) else job.prompt, request.skip_special_tokens
        )
        self._stops = StopMatcher(() if parser else request.stop, keep=request.keep_stop)
        self._parser = parser
        self._thoughts = thoughts
        self._decoded_length = 0
        self._turn_ends_at = _TOKENS_PER_TURN - 1
        self._arrived_at = arrived_at
        self._submitted_at = self._first_token_at = self._last_token_at = time.perf_counter()

    @property
    def cached_tokens(self) -> int:
        return self._stream.cached_tokens

    @property
    def reasoning_tokens(self) -> int:
        return 0 if self._thoughts is None else self._thoughts.tokens

    @property
    def was_aborted(self) -> bool:
        """Whether a pause has cut the answer short."""
        return self.finish == "length" and self.generated_tokens < self.max_new_tokens

    @property
    def has_tool_calls(self) -> bool:
        return self._parser is not None and self._parser.reader.calls > 0

    @cached_property
    def prompt_logprobs(self) -> Sequence[SampledToken]:
        """The logprob of each prompt token but the first. Read it after the first generated token."""
        if self._scorer is not None:
            return self._scorer.prompt_logprobs
        return [
            each._replace(logprob=max(_LOWEST_LOGPROB, each.logprob), top=_finite(each.top))
            for each in self._stream.prompt_logprobs
        ]

    @property
    def has_more(self) -> bool:
        """Whether the next token can be read without waiting."""
        return self._stream.has_more and self.finish is None and self.generated_tokens != self._turn_ends_at

    @property
    def timings(self) -> Timings:
        left_queue_at = self._submitted_at + self._stream.queue_seconds
        return Timings(
            preparation=self._submitted_at - self._arrived_at,
            queue=self._stream.queue_seconds,
            first_token=max(0.0, self._first_token_at - left_queue_at),
            inference=max(0.0, self._last_token_at - left_queue_at),
        )

    def _stop(self, reason: str | int | None) -> None:
        self.finish, self.stop_reason = "stop_sequence", reason
        self._stream.close()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Token:
        if self.finish is not None:
            raise StopAsyncIteration
        if self.generated_tokens == self._turn_ends_at:
            self._turn_ends_at += _TOKENS_PER_TURN
            await asyncio.sleep(0)
        try:
            sampled = await self._stream.__anext__()
        except StopAsyncIteration:
            raise IncompleteError("the engine stopped before the last token; try again") from None
        except AdapterError as error:
            if self.adapter is None:
                raise
            raise self.adapter.explain(error) from error
        self._last_token_at = time.perf_counter()
        if self.generated_tokens == 0:
            self._first_token_at = self._last_token_at
            self._started.set()
            if self._scorer is not None:
                await self._scorer._started.wait()
        self.generated_tokens += 1
        may_stop = self.generated_tokens > self._request.sampling.min_tokens
        token = self._to_text(sampled, may_stop)
        if self._thoughts is not None and self._thoughts.phase is not Phase.ANSWER and not token.finish:
            return token
        if (
            self._parser is not None
            and (token := self._parser.parse(token, may_stop)).finish == "stop_sequence"
        ):
            self._stop(token.stop_reason)
        return token

    def _to_text(self, sampled: SampledToken, may_stop: bool) -> Token:
        token_id, logprob, top, finish, _ = sampled
        self.finish = finish
        # Some tokenizers don't flag their end token as special. It is no part of the answer either way.
        hidden = finish == "eos_token"
        if token_id in self._request.stop_token_ids:
            self.stop_reason, hidden = token_id, not self._request.keep_stop
        special = hidden or (self._request.skip_special_tokens and self.tokenizer.is_special(token_id))
        special |= self._parser is not None and token_id in self._parser.marks
        if self._thoughts is None:
            thought, piece = "", "" if special else self._detokenizer.add(token_id)
        else:
            thought, ids, piece = self._thoughts.add(token_id, finish is not None, hidden)
            piece += "".join(map(self._detokenizer.add, ids[:-1] if special else ids))
            special = special and bool(ids)  # a stop string ends the answer, never the thoughts
        if finish is not None:
            piece += self._detokenizer.flush()
        offset = self._decoded_length
        self._decoded_length += len(piece)

        text = self._stops.add(piece, self.tokenizer.label(token_id) if special else "", may_stop=may_stop)
        if self._stops.stopped and finish != "eos_token":
            self._stop(self._stops.stopped)
        elif finish is not None:
            text += self._stops.flush()

        # Clients skip special tokens, so a token that releases held-back text isn't marked special.
        special = special and not text
        logprob = logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
        top = top and _finite(top[: self._request.sampling.top_n])
        return Token(
            token_id, logprob, text, offset, special, top, self.finish, (), thought, self.stop_reason
        )


class Output(NamedTuple):
    """A finished sequence with all of its tokens."""

    generation: Generation
    tokens: list[Token]

    @property
    def text(self) -> str:
        return "".join([token.text for token in self.tokens])


async def collect(request: Request, generations: Sequence[Generation]) -> list[list[Output]]:
    """Read all sequences to their ends, and return each prompt's samples. The first `n` are its outputs."""

    async def read(generation: Generation) -> Output:
        return Output(generation, [token async for token in generation])

    outputs = await gather([read(generation) for generation in generations])
    by_prompt = [outputs[at : at + request.samples] for at in range(0, len(outputs), request.samples)]
    if request.best_of > request.n:
        for samples in by_prompt:
            samples.sort(key=lambda output: -fmean([token.logprob for token in output.tokens]))
    return by_prompt


def _finite(top: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    return tuple([(token_id, max(_LOWEST_LOGPROB, logprob)) for token_id, logprob in top])
