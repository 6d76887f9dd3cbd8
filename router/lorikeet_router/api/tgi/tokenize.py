"""/tokenize and /chat_tokenize, which return the tokens of a prompt of any length."""

from collections.abc import Iterator

from typing_extensions import TypedDict

from lorikeet_router.api.http.examples import MESSAGES, PROMPT
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import GENERATION_FAILURES, Route
from lorikeet_router.api.openai.chat import ChatBody
from lorikeet_router.api.tgi.body import TokenizeBody
from lorikeet_router.api.vllm import tokens as vllm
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


async def tokenize(exchange: Exchange) -> None:
    given = {name for name, value in exchange.body.items() if value is not None}
    if "inputs" not in given and given & {"prompt", "messages"}:
        await vllm.tokenize(exchange)
        return
    body, runtime = TokenizeBody.parse(exchange.body), exchange.runtime
    async with runtime.pipeline.tokenize(body.request(runtime.config), exchange.context) as tokenized:
        await exchange.reply.long_json(prompt_tokens(tokenized))


async def chat_tokenize(exchange: Exchange) -> None:
    request = ChatBody.parse(exchange.body).request(exchange.runtime.config)
    async with exchange.runtime.pipeline.tokenize(request, exchange.context) as tokenized:
        document = {"tokenize_response": prompt_tokens(tokenized), "templated_text": tokenized.text}
        await exchange.reply.long_json(document)


def prompt_tokens(tokenized: Tokenized) -> Iterator[PromptToken]:
    """Make each token's entry only when it is sent. A list of them could take hundreds of megabytes."""
    for token_id, piece, (start, stop) in tokenized.spans:
        yield {
            "id": token_id,
            "text": tokenized.text[start:stop],
            "piece": piece,
            "start": start,
            "stop": stop,
        }


ROUTES = [
    Route(
        "/tokenize",
        tokenize,
        "Split a prompt, as in TGI or vLLM, by the body",
        body=TokenizeBody | vllm.TokenizePromptBody | vllm.TokenizeChatBody,
        reply=list[PromptToken] | vllm.TokenIds,
        examples={
            "A text": {"inputs": PROMPT},
            "A text, as in vLLM": {"prompt": PROMPT, "return_token_strs": True},
            "A conversation, as in vLLM": {"messages": MESSAGES},
        },
        reply_example=[{"id": 1, "text": " sky", "piece": "Ġsky", "start": 3, "stop": 7}],
        failures=GENERATION_FAILURES,
    ),
    Route(
        "/chat_tokenize",
        chat_tokenize,
        "Render and split a chat",
        body=ChatBody,
        reply=ChatTokens,
        examples={"A conversation": {"messages": MESSAGES}},
        failures=GENERATION_FAILURES,
    ),
]
