"""OpenAI's /v1/chat/completions."""

from lorikeet_router.api.chat_body import ChatBody
from lorikeet_router.api.openai_route import Json, OpenAiRoute
from lorikeet_router.request import Token
from lorikeet_router.text.tokenizer import Tokenizer


class ChatRoute(OpenAiRoute[ChatBody]):
    _body = ChatBody
    _id_prefix = "chatcmpl"
    _object = "chat.completion"
    _streamed_object = "chat.completion.chunk"

    def _content(self, body: ChatBody, tokenizer: Tokenizer, tokens: list[Token], is_first: bool) -> Json:
        message: Json = {"content": "".join([token.text for token in tokens])}
        # OpenAI's client would join the roles of all chunks into one word. TGI's needs these in each.
        if is_first or body.model == "tgi":
            message |= {"role": "assistant", "tool_calls": None}
        return {
            "delta" if body.stream else "message": message,
            "logprobs": {"content": [_logprobs(tokenizer, token) for token in tokens]}
            if body.logprobs
            else None,
        }


def _logprobs(tokenizer: Tokenizer, token: Token) -> Json:
    top = [_logprob(tokenizer, token_id, logprob) for token_id, logprob in token.top]
    return _logprob(tokenizer, token.id, token.logprob) | {"top_logprobs": top}


def _logprob(tokenizer: Tokenizer, token_id: int, logprob: float) -> Json:
    raw = tokenizer.bytes_of(token_id)
    return {"token": tokenizer.label(token_id), "logprob": logprob, "bytes": list(raw) or None}
