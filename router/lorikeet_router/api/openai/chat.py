"""OpenAI's /v1/chat/completions."""

import secrets
import string

from lorikeet_router.api.openai.chat_body import ChatBody
from lorikeet_router.api.openai.choice import Choice, Json
from lorikeet_router.api.openai.route import OpenAiRoute
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Request, Token, Tools
from lorikeet_router.structured.tools.parser import CallPart, CallReader
from lorikeet_router.structured.tools.syntax import CallSyntax
from lorikeet_router.text.stops import StopMatcher
from lorikeet_router.text.tokenizer import Tokenizer


class ChatRoute(OpenAiRoute[ChatBody]):
    _body = ChatBody
    _id_prefix = "chatcmpl"
    _object = "chat.completion"
    _streamed_object = "chat.completion.chunk"

    async def _choice(self, body: ChatBody, request: Request, generation: Generation) -> Choice:
        if request.callable_tools is None:
            return _ChatChoice(body, generation)
        syntax = await self._pipeline.call_syntax(generation.tokenizer)
        return _CallingChoice(body, generation, request.callable_tools, syntax)


class _ChatChoice(Choice):
    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._body = body

    def _content(self, tokens: list[Token]) -> Json:
        message = self._message(tokens)
        # OpenAI's client would join the roles of all chunks into one word. TGI's needs these in each.
        if self._is_first or self._body.model == "tgi":
            message = {"role": "assistant", "tool_calls": None} | message
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [_logprobs(self.generation.tokenizer, token) for token in tokens]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _message(self, tokens: list[Token]) -> Json:
        return {"content": "".join([token.text for token in tokens])}


class _CallingChoice(_ChatChoice):
    """An answer that may call tools. Stop strings end its text, but never a call."""

    def __init__(self, body: ChatBody, generation: Generation, tools: Tools, syntax: CallSyntax) -> None:
        super().__init__(body, generation)
        self._reader = CallReader(tools, syntax)
        self._special = dict(syntax.special) | ({} if syntax.lead is None else {syntax.lead: ""})
        self._stops = StopMatcher(body.stop, keep=False)
        self._text: list[str] = []
        self._parts: dict[int, list[CallPart]] = {}

    def _add(self, token: Token) -> None:
        super()._add(token)
        is_last, was_calling = token.finish is not None, self._reader.calls > 0
        tokenizer = self.generation.tokenizer
        interrupts = tokenizer.is_special(token.id) and token.id not in self._special
        text, parts = self._reader.add(token.text + self._special.get(token.id, ""), is_last or interrupts)
        if not was_calling:
            self._text.append(self._stops.add(text, tokenizer.label(token.id) if interrupts else ""))
            if self._stops.stopped:
                self.finish_reason = "stop"
                self.generation.stop()
                return
            if is_last or parts:
                self._text.append(self._stops.flush())
        for part in parts:
            self._parts.setdefault(part.position, []).append(part)
        if token.finish == "eos_token" and self._reader.calls:
            self.finish_reason = "tool_calls"

    def _message(self, tokens: list[Token]) -> Json:
        text, calls = "".join(self._text), [self._call(parts) for parts in self._parts.values()]
        self._text, self._parts = [], {}
        message: Json = {"content": text or (None if self._reader.calls else "")}
        return message | {"tool_calls": calls} if calls else message

    def _call(self, parts: list[CallPart]) -> Json:
        position, name, _ = parts[0]
        function = {"arguments": "".join([part.arguments for part in parts])}
        call: Json = {"index": position} if self._body.stream else {}
        if name is not None:
            return call | {"id": _call_id(), "type": "function", "function": {"name": name} | function}
        if self._body.model == "tgi":  # its client needs every field in each chunk
            return call | {"id": "", "type": "function", "function": {"name": None, **function}}
        return call | {"function": function}


def _call_id() -> str:
    """It comes back in later turns, where Mistral's templates insist on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _logprobs(tokenizer: Tokenizer, token: Token) -> Json:
    top = [_logprob(tokenizer, token_id, logprob) for token_id, logprob in token.top]
    return _logprob(tokenizer, token.id, token.logprob) | {"top_logprobs": top}


def _logprob(tokenizer: Tokenizer, token_id: int, logprob: float) -> Json:
    raw = tokenizer.bytes_of(token_id)
    return {"token": tokenizer.label(token_id), "logprob": logprob, "bytes": list(raw) or None}
