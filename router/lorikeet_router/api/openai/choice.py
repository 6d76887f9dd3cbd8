"""One of a reply's choices, put together as its tokens arrive."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from lorikeet_router.api.openai.body import OpenAiBody
from lorikeet_router.pipeline.generation import Generation
from lorikeet_router.pipeline.request import Token

Json = dict[str, object]


class Choice(ABC):
    def __init__(self, body: OpenAiBody, generation: Generation) -> None:
        self.generation = generation
        self.finish_reason: str | None = None
        self.completion_tokens = 0
        self._total_logprob = 0.0
        self._with_ids = body.return_token_ids
        self._unsent: list[Token] = []
        self._is_first = True  # nothing has been taken yet

    @property
    def mean_logprob(self) -> float:
        return self._total_logprob / max(self.completion_tokens, 1)

    async def advance(self) -> AsyncIterator[None]:
        """Yields after each token, for a stream to `take` it."""
        while self.finish_reason is None:
            self._add(await anext(self.generation))
            yield

    def take(self, index: int) -> Json:
        """What has arrived since the last call: a whole choice, or a stream's next part of one."""
        tokens, self._unsent = self._unsent, []
        choice = self._content(tokens) | {"index": index, "finish_reason": self.finish_reason}
        if self._with_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if self._is_first:
                choice["prompt_token_ids"] = self.generation.prompt
        self._is_first = False
        return choice

    def _add(self, token: Token) -> None:
        self._unsent.append(token)
        self.completion_tokens += 1
        self._total_logprob += token.logprob
        if token.finish is not None:
            self.finish_reason = "length" if token.finish == "length" else "stop"

    @abstractmethod
    def _content(self, tokens: list[Token]) -> Json:
        """The text and the logprobs of these tokens, in the route's shape."""
