"""What chat and completions share: the common fields, and a reply with a choice for each output."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.fields.adapter import AdapterFields
from lorikeet_router.api.fields.base import MAX_UINT32, AdapterId, Count, Fields, Positive, fits_float32
from lorikeet_router.api.fields.formats import FormatFields
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.prompts import TruncatePromptTokens, kept_tokens
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.headers import cost_headers, model_headers
from lorikeet_router.api.openai.replies import PromptLogprobs
from lorikeet_router.config import VERSION, RuntimeConfig
from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.pipeline.defaults import DEFAULTED_FIELDS
from lorikeet_router.pipeline.generation import Generation, collect
from lorikeet_router.pipeline.request import Prompt, Request, Token
from lorikeet_router.utils.concurrency import gather

Json = dict[str, object]

MOST_CHOICES = 128
_MOST_BIASES = 1024

LogitBias = Annotated[
    dict[
        Annotated[str, Field(pattern="^(0|[1-9][0-9]{0,8})$")],
        Annotated[float, Field(ge=-100, le=100)],
    ],
    Field(max_length=_MOST_BIASES),
    BeforeValidator(lambda value: {} if value == [] else value),  # TGI's is a list, which it ignores
]
CacheSalt = Annotated[
    Annotated[str, Field(min_length=1, max_length=1024)] | None,
    Field(description="Only requests with the same salt share blocks of the prefix cache."),
]
Priority = Annotated[
    int, Field(ge=-(2**63), lt=2**63, description="Lower goes first among the tenant's waiting requests.")
]


class StreamOptions(Fields):
    include_usage: bool = Field(False, description="Add a last chunk with `usage` and no choices.")
    continuous_usage_stats: bool = Field(False, description="Each chunk has its choice's `usage` so far.")


class OpenAiBody(AdapterFields, FormatFields):
    model: AdapterId = Field("", description="The adapter's id. By default the base model.")
    max_tokens: int | None = Field(None, ge=1, le=MAX_UINT32, description="By default all that fit.")
    max_completion_tokens: Positive | None = Field(None, description="The newer name of `max_tokens`.")
    n: int = Field(1, ge=1, le=MOST_CHOICES, description="How many answers each prompt gets.")
    top_k: int = Field(0, ge=-1, le=MAX_UINT32, description="Draw from the K likeliest. 0 and -1 are off.")
    typical_p: Annotated[float, Field(gt=0, le=1), AfterValidator(fits_float32)] = Field(
        1.0, description="Draw from the most typical tokens that have this share of the probability."
    )
    logit_bias: LogitBias = Field({}, description="What is added to the logits of these token ids.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="The same seed draws the same tokens.")
    return_token_ids: bool = Field(False, description="Add `token_ids` and `prompt_token_ids` to choices.")
    return_tokens_as_token_ids: bool = Field(False, description="Spell tokens in logprobs as `token_id:N`.")
    prompt_logprobs: Count | None = Field(
        None, description="Report the prompt's logprobs, with this many likeliest tokens each."
    )
    truncate_prompt_tokens: TruncatePromptTokens = None
    add_special_tokens: bool | None = Field(
        None, description="Add BOS and its like to a text. By default true, but false for a chat."
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the answer's text.")
    include_stop_str_in_output: bool = Field(False, description="Keep the stop string or token in the text.")
    cache_salt: CacheSalt = None
    priority: Priority = 0
    stream: bool = Field(False, description="Send one chunk for each token, as server-sent events.")
    stream_options: StreamOptions = StreamOptions.model_validate({})

    @property
    @abstractmethod
    def characters(self) -> int:
        """How much text was sent."""

    @property
    def only_echoes(self) -> bool:
        """Whether the choices leave out the generated tokens."""
        return False

    @abstractmethod
    def request(self, config: RuntimeConfig) -> Request: ...

    def _refuse_ignored(self, place: str, implied: Mapping[str, object]) -> None:
        refuse_foreign(self.unknown, {**vars(self), "do_sample": self.temperature > 0, **implied})
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), place)

    def _request(self, config: RuntimeConfig, prompts: tuple[Prompt, ...], top_n: int) -> Request:
        max_tokens = self.max_completion_tokens or self.max_tokens
        return replace(
            self.common_request(prompts, self._sampling(top_n)),
            adapter=self._adapter_or_blend(adapter_id_in(self.model, config), config.default_adapter),
            seed=None if self.seed is None else self.seed % 2**64,
            n=self.n,
            max_new_tokens=max_tokens,
            unset=DEFAULTED_FIELDS - self.model_fields_set,
            grammar=self.answer_format(),
            truncate=kept_tokens(self.truncate_prompt_tokens, max_tokens or 1, config.limits),
            keep_stop=self.include_stop_str_in_output,
            prompt_logprobs=self.prompt_logprobs is not None,
            prompt_top_n=self.prompt_logprobs or 0,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt or "",
            priority=self.priority,
        )

    def _sampling(self, top_n: int) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            typical_p=self.typical_p,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            top_n=top_n,
        )


Body = TypeVar("Body", bound=OpenAiBody)


class ChoiceWriter(ABC, Generic[Body]):
    """Turns a sequence's tokens into a choice: all at once, or one at a time for a stream."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._is_first = True
        self._has_extras = body.return_token_ids or self._shows_more_than_text()

    async def prepare(self, prompt: Prompt) -> None:
        """Do whatever takes too long for `write`, which can't yield to the event loop."""

    def write(self, index: int, tokens: list[Token]) -> Json:
        finish: str | None = tokens[-1].finish
        stop_reason = tokens[-1].stop_reason
        if self._body.only_echoes:
            tokens, finish, stop_reason = [], "length", None
        elif finish == "length" and self._generation.was_aborted:
            finish = "abort"
        elif finish is not None and finish != "length":
            finish = "tool_calls" if finish == "eos_token" and self._generation.has_tool_calls else "stop"
        choice = self._content(tokens) | {"index": index, "finish_reason": finish, "stop_reason": stop_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if self._is_first:
                choice["prompt_token_ids"] = self._generation.prompt
        self._is_first = False
        return choice

    def is_plain(self, token: Token) -> bool:
        """Whether the token's chunk differs from those of other plain tokens only in its text."""
        return not (
            self._is_first
            or self._has_extras
            or token.finish
            or token.thought
            or self._generation.has_tool_calls
        )

    def beside_choices(self) -> Json:
        """The fields that this choice adds to the reply, or to its next chunk. Call it before `write`."""
        return self._prompt_logprobs()

    def _shows_more_than_text(self) -> bool:
        """Whether `_content` shows anything of a token but its text, its thoughts and its calls."""
        return True

    def _label(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._generation.tokenizer.label(token_id)

    def _prompt_logprobs(self) -> Json:
        if (count := self._body.prompt_logprobs) is None or not self._is_first:
            return {}
        label = self._generation.tokenizer.label
        entries: PromptLogprobs = [None]
        for token in self._generation.prompt_logprobs:
            top = {each: (logprob, rank) for rank, (each, logprob) in enumerate(token.top[:count], start=1)}
            ranked = {
                token.id: (token.logprob, token.rank)
            } | top  # clients take the first for the actual one
            entries.append(
                {
                    str(each): {"logprob": logprob, "rank": rank, "decoded_token": label(each)}
                    for each, (logprob, rank) in ranked.items()
                }
            )
        return {"prompt_logprobs": entries}

    @abstractmethod
    def _content(self, tokens: list[Token]) -> Json:
        """Return the text and the logprobs of these tokens, in the route's shape."""


async def respond(exchange: Exchange, body_type: type[Body], writer_type: type[ChoiceWriter[Body]]) -> None:
    runtime, reply = exchange.runtime, exchange.reply
    for_tgis_client = _is_tgis_client(exchange.body, exchange.http.headers.get("user-agent", ""))
    # That client ignores a stream's status, and would take a refusal for an empty answer.
    reply.fails_in_stream = for_tgis_client and exchange.body.get("stream") is True
    body = body_type.parse(exchange.body)
    request, options = body.request(runtime.config), body.stream_options
    envelope: Json = {
        "id": f"{writer_type.id_prefix}-{uuid.uuid4().hex}",
        "object": writer_type.chunk_object if body.stream else writer_type.reply_object,
        "created": int(time.time()),
        "model": body.model or runtime.config.default_adapter or runtime.config.listed_names[0],
        "system_fingerprint": f"lorikeet-{VERSION}",
    }
    if body.stream and options.include_usage:
        envelope["usage"] = None

    async def stream(index: int, generation: Generation) -> None:
        writer, counts_each_chunk, add_text = writers[generation], options.continuous_usage_stats, None

        def chunks(token: Token) -> list[Json]:
            beside, part = writer.beside_choices(), writer.write(index, [token])
            if counts_each_chunk:
                beside["usage"] = _usage(body, [generation], 1)
            parts = _with_single_calls(part) if for_tgis_client else [part]
            return [envelope | {"choices": [one]} | beside for one in parts]

        def template_from(token: Token) -> Callable[[str], None]:
            return reply.event_template(lambda text: chunks(token._replace(text=text))[0])

        async for token in generation:
            if writer.is_plain(token) and not counts_each_chunk:
                add_text = add_text or template_from(token)
                add_text(token.text)
            else:
                for chunk in chunks(token):
                    reply.add_event(chunk)
            if not generation.has_more:
                await reply.flush()

    async with runtime.pipeline.run(request, exchange.context) as generations:
        reply.headers.update(model_headers(runtime, generations[0].adapter, body.characters))
        writers = {generation: writer_type(body, generation) for generation in generations}
        for at, writer in enumerate(writers.values()):
            await writer.prepare(request.prompts[at // request.samples])
        if body.stream:
            async with reply.kept_alive():
                await gather([stream(*numbered) for numbered in enumerate(generations)])
        else:
            outputs = [one for samples in await collect(request, generations) for one in samples[: request.n]]
    usage = _usage(body, generations, request.samples)
    if body.stream:
        if options.include_usage:
            reply.add_event(envelope | {"choices": [], "usage": usage})
        await reply.end_stream(b"" if for_tgis_client else b"data: [DONE]\n\n")
    else:
        if len(generations) == 1:
            reply.headers.update(cost_headers(generations[0]))
        envelope |= writers[generations[0]].beside_choices()
        choices = (writers[one.generation].write(index, one.tokens) for index, one in enumerate(outputs))
        await reply.long_json(envelope | {"choices": choices, "usage": usage})


def _usage(body: OpenAiBody, generations: Sequence[Generation], per_prompt: int) -> Json:
    """Count the tokens. As at OpenAI, a prompt counts once however many answers it gets."""
    firsts = generations[::per_prompt]
    prompt = sum(len(generation.prompt) for generation in firsts)
    completion = 0 if body.only_echoes else sum(generation.generated_tokens for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in firsts)},
    }


def _is_tgis_client(raw: dict[str, Any], user_agent: str) -> bool:
    """Recognise `text-generation`, a client that crashes on `[DONE]` and on a list of calls in a chunk."""
    sends_as_it_does = raw.get("model") == "tgi" and raw.get("logit_bias", {}) is None
    return sends_as_it_does and ("python-requests" in user_agent or "aiohttp" in user_agent)


def _with_single_calls(part: dict[str, Any]) -> list[Json]:
    if not (calls := part.get("delta", {}).get("tool_calls")):
        return [part]
    *earlier, last = [part | {"delta": part["delta"] | {"tool_calls": call}} for call in calls]
    return [*(one | {"finish_reason": None, "stop_reason": None, "logprobs": None} for one in earlier), last]
