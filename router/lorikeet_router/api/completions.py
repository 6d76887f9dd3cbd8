"""OpenAI's /v1/completions."""

from lorikeet_router.api.completions_body import CompletionsBody
from lorikeet_router.api.openai_route import Json, OpenAiRoute
from lorikeet_router.request import Token
from lorikeet_router.text.tokenizer import Tokenizer


class CompletionsRoute(OpenAiRoute[CompletionsBody]):
    _body = CompletionsBody
    _id_prefix = "cmpl"
    _object = _streamed_object = "text_completion"

    def _content(
        self, body: CompletionsBody, tokenizer: Tokenizer, tokens: list[Token], is_first: bool
    ) -> Json:
        return {
            "text": "".join([token.text for token in tokens]),
            "logprobs": None if body.logprobs is None else _logprobs(tokenizer, tokens),
        }


def _logprobs(tokenizer: Tokenizer, tokens: list[Token]) -> Json:
    return {
        "tokens": [tokenizer.label(token.id) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [_top_logprobs(tokenizer, token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _top_logprobs(tokenizer: Tokenizer, token: Token) -> dict[str, float]:
    top: dict[str, float] = {}
    # As at OpenAI, the chosen token is always there. Of two that read the same, the likelier counts.
    for token_id, logprob in (*token.top, (token.id, token.logprob)):
        top.setdefault(tokenizer.label(token_id), logprob)
    return top
