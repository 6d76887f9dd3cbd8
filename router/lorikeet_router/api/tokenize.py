"""/tokenize and /chat_tokenize: the tokens that a body would be generated from, however many they are."""

from typing import Any

from typing_extensions import TypedDict

from lorikeet_router.api.chat_body import ChatBody
from lorikeet_router.api.exchange import Answer
from lorikeet_router.api.native_body import TokenizeBody
from lorikeet_router.concurrency import in_turns
from lorikeet_router.config import RouterConfig
from lorikeet_router.pipeline import Pipeline
from lorikeet_router.request import Tokenized


class PromptToken(TypedDict):
    """`text` is the input from character `start` to before `stop`; `piece` is the vocabulary's spelling."""

    id: int
    text: str
    piece: str
    start: int
    stop: int


class ChatTokens(TypedDict):
    tokenize_response: list[PromptToken]
    templated_text: str


class TokenizeRoutes:
    def __init__(self, config: RouterConfig, pipeline: Pipeline) -> None:
        self._config = config
        self._pipeline = pipeline

    async def tokenize(self, raw: dict[str, Any], reply: Answer) -> None:
        body = TokenizeBody.parse(raw)
        request = body.request(self._config)
        async with self._pipeline.tokenize(request, reply.record, body.add_special_tokens) as tokenized:
            await reply.long_json(await _tokens(tokenized))

    async def chat_tokenize(self, raw: dict[str, Any], reply: Answer) -> None:
        request, *_ = ChatBody.parse(raw).requests(self._config)
        async with self._pipeline.tokenize(request, reply.record) as tokenized:
            await reply.long_json(
                ChatTokens(tokenize_response=await _tokens(tokenized), templated_text=tokenized.text)
            )


async def _tokens(tokenized: Tokenized) -> list[PromptToken]:
    return [
        {"id": token_id, "text": tokenized.text[start:stop], "piece": piece, "start": start, "stop": stop}
        async for token_id, piece, (start, stop) in in_turns(tokenized.spans)
    ]
