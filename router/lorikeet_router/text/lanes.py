"""Tokenises off the event loop, in a lane for each size, so that a prompt waits only for those like it."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.text.tokenizer import Span, Tokenizer

# In characters. Up to the first, a prompt takes a few hundred microseconds, and needs no thread.
_INLINE, _SHORT, _LONG = 1000, 32_000, 512_000
LANES = 3  # a thread each: tokenising takes a hundred times the text's memory, so huge texts take turns

_CHARACTERS_PER_TOKEN = 6  # more than prose or code has
_CUT_TOKENS = 256  # cutting a text changes only the last few tokens before the cut


class Lanes:
    def __init__(self) -> None:
        self._threads = [ThreadPoolExecutor(1, thread_name_prefix="tokenize") for _ in range(LANES)]

    async def encode(self, tokenizer: Tokenizer, text: str, framed: bool, limit: int | None) -> list[int]:
        """Refuses a text that is far past `limit` tokens, at a cost that doesn't grow with the text."""
        if len(text) <= _INLINE:
            return tokenizer.encode(text, framed)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lane(text), _encode, tokenizer, text, framed, limit)

    async def spans(self, tokenizer: Tokenizer, text: str, framed: bool, last: int | None) -> Iterator[Span]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lane(text), tokenizer.spans, text, framed, last)

    def _lane(self, text: str) -> ThreadPoolExecutor:
        return self._threads[bisect_left((_SHORT, _LONG), len(text))]


def is_long(text: str) -> bool:
    return len(text) > _SHORT


def _encode(tokenizer: Tokenizer, text: str, framed: bool, limit: int | None) -> list[int]:
    if limit is not None:
        size = _CHARACTERS_PER_TOKEN * (limit + _CUT_TOKENS)
        while 2 * size <= len(text):
            # A special token after the cut may swallow all of the blanks before it.
            if (count := len(tokenizer.encode(text[:size].rstrip(), framed))) > limit + _CUT_TOKENS:
                raise InvalidRequestError(
                    f"the prompt may have at most {limit} tokens, and has {count} "
                    f"in the first {size} of its {len(text)} characters; shorten it"
                )
            size *= 2
    return tokenizer.encode(text, framed)
