"""/tokenize and /chat_tokenize, which return the tokens of a prompt of any length."""

from collections.abc import Iterator
from typing import Any

from typing_extensions import TypedDict

from lorikeet_router.api.http.exchange import Answer
from lorikeet_router.api.openai.chat_body import ChatBody
from lorikeet_router.api.tgi.body import TokenizeBody
from lorikeet_router.config import RouterConfig
from lorikeet_router.pipeline.pipeline import Pipeline
from lorikeet_router.pipeline.request import Tokenized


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
            await reply.long_json(_tokens(tokenized))

    async def chat_tokenize(self, raw: dict[str, Any], reply: Answer) -> None:
        request, *_ = ChatBody.parse(raw).requests(self._config)
        async with self._pipeline.tokenize(request, reply.record) as tokenized:
            await reply.long_json({"tokenize_response": _tokens(tokenized), "templated_text": tokenized.text})


def _tokens(tokenized: Tokenized) -> Iterator[PromptToken]:
    """Make each token's entry only when it is sent. A list of them could take hundreds of megabytes."""
    for token_id, piece, (start, stop) in tokenized.spans:
        yield {
            "id": token_id,
            "text": tokenized.text[start:stop],
            "piece": piece,
            "start": start,
            "stop": stop,
        }
