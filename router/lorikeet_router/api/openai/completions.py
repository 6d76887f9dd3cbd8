"""OpenAI's /v1/completions."""

from collections.abc import Sequence

from lorikeet_router.api.openai.choice import Choice, Json
from lorikeet_router.api.openai.completions_body import CompletionsBody
from lorikeet_router.api.openai.route import OpenAiRoute
from lorikeet_router.engine.interface import SampledToken
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Request, Token
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.concurrency import yield_to_loop


class CompletionsRoute(OpenAiRoute[CompletionsBody]):
    _body = CompletionsBody
    _id_prefix = "cmpl"
    _object = _streamed_object = "text_completion"

    async def _choice(self, body: CompletionsBody, request: Request, generation: Generation) -> Choice:
        if not body.echo:
            return _CompletionChoice(body, generation, "", [])
        sent = request.prompt if isinstance(request.prompt, str) else None
        return _CompletionChoice(body, generation, *await _echo(generation, sent))


class _CompletionChoice(Choice):
    def __init__(self, body: CompletionsBody, generation: Generation, echo: str, offsets: list[int]) -> None:
        super().__init__(body, generation)
        self._body = body
        self._echo = echo
        self._echo_offsets = offsets

    def _add(self, token: Token) -> None:
        if self._body.only_echoes:
            self.finish_reason = "length"
        else:
            super()._add(token)

    def _content(self, tokens: list[Token]) -> Json:
        text = "".join([token.text for token in tokens])
        return {
            "text": self._echo + text if self._is_first else text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(tokens),
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        generation, tokenizer = self.generation, self.generation.tokenizer
        scored: list[SampledToken | Token] = [*tokens]
        offsets = [len(self._echo) + token.offset for token in tokens]
        unscored: Sequence[int] = ()  # nothing predicts a prompt's first token
        if self._body.echo and self._is_first:
            scored, offsets = [*generation.prompt_logprobs, *tokens], self._echo_offsets + offsets
            unscored = generation.prompt[:1]
        nulls = [None] * len(unscored)
        return {
            "tokens": [tokenizer.label(one) for one in (*unscored, *(token.id for token in scored))],
            "token_logprobs": [*nulls, *(token.logprob for token in scored)],
            "top_logprobs": [*nulls, *(_top_logprobs(tokenizer, token) for token in scored)],
            "text_offset": offsets,
        }


async def _echo(generation: Generation, sent: str | None) -> tuple[str, list[int]]:
    """The prompt's text, which is as it was sent unless it came as ids, and where each token starts in it."""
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


def _top_logprobs(tokenizer: Tokenizer, token: SampledToken | Token) -> dict[str, float]:
    top: dict[str, float] = {}
    # As at OpenAI, the chosen token is always there. Of two that read the same, the likelier counts.
    for token_id, logprob in (*token.top, (token.id, token.logprob)):
        top.setdefault(tokenizer.label(token_id), logprob)
    return top
