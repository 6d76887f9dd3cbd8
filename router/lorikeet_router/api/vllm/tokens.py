"""vLLM's /tokenize and /detokenize."""

from array import array
from dataclasses import replace
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator
from typing_extensions import TypedDict

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.fields.adapter import AdapterSelection
from lorikeet_router.api.fields.base import AdapterId, Count, whole_characters
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import GENERATION_FAILURES, Route
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.pipeline.request import Request
from lorikeet_router.utils.concurrency import yield_to_loop

_TokenStrings = Annotated[bool, Field(description="Also return the tokens as the vocabulary spells them.")]


class _ModelFields(AdapterSelection):
    model: AdapterId = Field("", description="An adapter, which may have its own tokenizer, or the base.")

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_foreign(self.unknown, vars(self))
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), "beside `model`")
        return self

    def adapter(self, config: RuntimeConfig) -> AdapterName | BlendName | None:
        return self._adapter_or_blend(adapter_id_in(self.model, config), config.default_adapter)


class TokenizePromptBody(_ModelFields):
    prompt: Annotated[str, AfterValidator(whole_characters)]
    add_special_tokens: bool = Field(True, description="Add BOS and its like.")
    return_token_strs: _TokenStrings = False

    def request(self, config: RuntimeConfig) -> Request:
        request = Request((self.prompt,), SamplingParams(), adapter=self.adapter(config))
        return replace(request, add_special_tokens=self.add_special_tokens)


class TokenizeChatBody(ChatBody):
    return_token_strs: _TokenStrings = False


class DetokenizeBody(_ModelFields):
    tokens: list[Count] = Field(fail_fast=True)


class TokenIds(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    """Special tokens are spelled out."""

    prompt: str


async def tokenize(exchange: Exchange) -> None:
    body_type = TokenizeChatBody if exchange.body.get("messages") is not None else TokenizePromptBody
    body, runtime = body_type.parse(exchange.body), exchange.runtime
    async with runtime.pipeline.tokenize(body.request(runtime.config), exchange.context) as tokenized:
        ids = array("I", [token_id async for token_id, _, _ in yield_to_loop(tokenized.spans)])
        await exchange.reply.long_json(
            {
                "count": len(ids),
                "max_model_len": runtime.config.limits.max_total_tokens,
                "tokens": iter(ids),
                "token_strs": map(tokenized.tokenizer.piece_of, ids) if body.return_token_strs else None,
            }
        )


async def detokenize(exchange: Exchange) -> None:
    body, runtime = DetokenizeBody.parse(exchange.body), exchange.runtime
    text = await runtime.pipeline.detokenize(body.tokens, body.adapter(runtime.config), exchange.context)
    await exchange.reply.json(Detokenized(prompt=text))


ROUTES = [
    Route(
        "/detokenize",
        detokenize,
        "Join token ids into a text",
        body=DetokenizeBody,
        reply=Detokenized,
        examples={"Three ids": {"tokens": [70, 71, 72]}},
        failures=GENERATION_FAILURES,
    )
]
