"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from lorikeet_router.api.fields.base import MAX_UINT32, Count
from lorikeet_router.api.fields.prompts import Prompts
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.examples import PROMPT
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.choices import MOST_CHOICES, ChoiceWriter, Json, OpenAiBody, respond
from lorikeet_router.api.openai.dialect import OPENAI_FAILURES
from lorikeet_router.api.openai.replies import Completion
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import SampledToken
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Prompt, Request, Token
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.utils.concurrency import yield_to_loop


def _count_for_true(value: object) -> object:
    """SkyRL's Tinker server sends chat's `true`, which vLLM reads as 1."""
    return 1 if value is True else value


class CompletionsBody(OpenAiBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The sky is", "max_tokens": 16}]})

    prompt: Prompts = Field(description="A text, a list of token ids, or a list of either.")
    max_tokens: int | None = Field(
        None,
        ge=0,
        le=MAX_UINT32,
        description="By default all that fit. With `echo`, 0 only scores the prompt.",
    )
    logprobs: Annotated[
        Count | None, BeforeValidator(_count_for_true, json_schema_input_type=Count | Literal[True] | None)
    ] = Field(None, description="Report logprobs, with this many likeliest tokens each.")
    echo: bool = Field(False, description="Put the prompt in front of the text, and of the logprobs.")
    best_of: int | None = Field(
        None, ge=1, le=MOST_CHOICES, description="Sample this many answers, and return the likeliest `n`."
    )

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        if self.unknown.get("suffix"):
            raise StatusError(422, "suffix not supported", "`suffix` is not supported; leave it out")
        self._refuse_ignored("beside `prompt`", {"apply_chat_template": False})
        if self.only_echoes and not self.echo:
            raise InvalidRequestError('`max_tokens` 0 would give nothing; raise it, or send "echo": true')
        if self.samples < self.n:
            raise InvalidRequestError(f"`best_of` must be at least `n`, which is {self.n}")
        if self.samples > self.n and (self.stream or self.temperature == 0):
            raise InvalidRequestError(
                "`best_of` picks among finished samples; send it unstreamed, with a temperature above 0"
            )
        return self

    @property
    def characters(self) -> int:
        return sum(len(prompt) for prompt in self.prompt if isinstance(prompt, str))

    @property
    def samples(self) -> int:
        # Clients such as LangChain's send the default of 1 beside any `n`.
        return self.n if self.best_of is None or self.best_of == 1 else self.best_of

    @property
    def only_echoes(self) -> bool:
        return self.max_tokens == 0 and self.max_completion_tokens is None

    def request(self, config: RuntimeConfig) -> Request:
        if len(self.prompt) > config.limits.max_client_batch_size:
            raise StatusError(
                422,
                "batch size exceeded",
                f"`prompt` may hold at most {config.limits.max_client_batch_size} prompts "
                f"(--max-client-batch-size), and has {len(self.prompt)}",
            )
        request = self._request(config, tuple(self.prompt), self.logprobs or 0)
        if self.only_echoes:  # the step that scores the prompt's end yields a token anyway
            request = replace(request, max_new_tokens=1)
        is_scored = request.prompt_logprobs or (self.echo and self.logprobs is not None)
        return replace(request, best_of=self.samples, prompt_logprobs=is_scored)


class _CompletionWriter(ChoiceWriter[CompletionsBody]):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _echo = ""
    _echo_offsets: Sequence[int] = ()

    async def prepare(self, prompt: Prompt) -> None:
        if self._body.echo:
            sent = prompt if isinstance(prompt, str) and not self._body.truncate_prompt_tokens else None
            self._echo, self._echo_offsets = await _echo(self._generation, sent)

    def beside_choices(self) -> Json:
        return {}  # there may be several prompts, so their logprobs are in the choices

    def _shows_more_than_text(self) -> bool:
        return self._body.logprobs is not None

    def _content(self, tokens: list[Token]) -> Json:
        text = "".join([token.text for token in tokens])
        return {
            "text": self._echo + text if self._is_first else text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(tokens),
            **self._prompt_logprobs(),
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        generation = self._generation
        scored: list[SampledToken | Token] = [*tokens]
        offsets = [len(self._echo) + token.offset for token in tokens]
        unscored: Sequence[int] = ()  # nothing predicts a prompt's first token
        if self._body.echo and self._is_first:
            scored, offsets = [*generation.prompt_logprobs, *tokens], [*self._echo_offsets, *offsets]
            unscored = generation.prompt[:1]
        nulls = [None] * len(unscored)
        return {
            "tokens": [self._label(one) for one in (*unscored, *(token.id for token in scored))],
            "token_logprobs": [*nulls, *(token.logprob for token in scored)],
            "top_logprobs": [*nulls, *map(self._top_logprobs, scored)],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: SampledToken | Token) -> dict[str, float]:
        top: dict[str, float] = {}
        # As at OpenAI, the chosen token is always there. Of two that read the same, the likelier counts.
        for token_id, logprob in (*token.top[: self._body.logprobs], (token.id, token.logprob)):
            top.setdefault(self._label(token_id), logprob)
        return top


async def _echo(generation: Generation, sent: str | None) -> tuple[str, list[int]]:
    """Return the prompt's text (as sent, or decoded if it came as ids) and each token's offset in it."""
    tokenizer, detokenizer = generation.tokenizer, Detokenizer(generation.tokenizer, ())
    pieces, offsets, at = [], [], 0
    async for token in yield_to_loop(generation.prompt):
        offsets.append(at)
        pieces.append(piece := detokenizer.add(token))
        if sent is not None:
            # The tokenizer may have added a start token or a space, and dropped blanks beside special tokens.
            if tokenizer.is_special(token):
                piece = tokenizer.label(token)
            at = _past(sent, at, piece)
        else:
            at += len(piece)
    return "".join([*pieces, detokenizer.flush()]) if sent is None else sent, offsets


def _past(text: str, at: int, piece: str) -> int:
    if text.startswith(piece, at):
        return at + len(piece)
    start, bare = at, piece.lstrip()
    while text[start : start + 1].isspace():
        start += 1
    return start + len(bare) if bare and text.startswith(bare, start) else at


async def complete(exchange: Exchange) -> None:
    await respond(exchange, CompletionsBody, _CompletionWriter)


_SHORT = {"prompt": PROMPT, "max_tokens": 16}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EXAMPLES: dict[str, dict[str, object]] = {
    "The base model": _SHORT,
    "An adapter, streamed": {**_SHORT, "model": "pirate", **_STREAM},
    "Scoring a text": {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1},
    "Two answers, as ids too": {**_SHORT, "n": 2, "return_token_ids": True},
}
ROUTES = [
    Route(
        "/v1/completions",
        complete,
        "Continue a text",
        body=CompletionsBody,
        reply=Completion,
        event=Completion,
        examples=EXAMPLES,
        failures=OPENAI_FAILURES,
    )
]
