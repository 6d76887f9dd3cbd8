"""OpenAI's /v1/completions."""

from lorikeet_router.api.completions_body import CompletionsBody
from lorikeet_router.api.openai_route import Json, OpenAiRoute
from lorikeet_router.request import Token


class CompletionsRoute(OpenAiRoute[CompletionsBody]):
    _body = CompletionsBody
    _id_prefix = "cmpl"
    _object = _streamed_object = "text_completion"

    def _content(self, body: CompletionsBody, tokens: list[Token], is_first: bool) -> Json:
        return {
            "text": "".join([token.text for token in tokens]),
            "logprobs": None if body.logprobs is None else self._logprobs(tokens),
        }

    def _logprobs(self, tokens: list[Token]) -> Json:
        return {
            "tokens": [self._tokenizer.label(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top_logprobs(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _top_logprobs(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        # As at OpenAI, the chosen token is always there. Of two that read the same, the likelier counts.
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._tokenizer.label(token_id), logprob)
        return top
