"""The tokenizer pool: threads that tokenize one window at a time, shared fairly among tenants."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lorikeet_router.errors import ContextOverflowError
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.text.windows import WINDOW, Tokens, tokenize_in_windows
from lorikeet_router.utils.fair_share import FairSemaphore

Span = tuple[int, str, tuple[int, int]]  # an id, its piece of the vocabulary, and its range of characters

_INLINE_CHARACTERS = 1000  # such a prompt takes a few hundred microseconds, and needs no thread
_SHORT_THREADS, _LONG_THREADS = 1, 2  # texts of one window never wait for longer ones
TOKENIZER_THREADS = _SHORT_THREADS + _LONG_THREADS
_SPANS_AT_ONCE = 1024


class TokenizerPool:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, thread_name_prefix="tokenize")
        self._short, self._long = FairSemaphore(_SHORT_THREADS), FairSemaphore(_LONG_THREADS)

    async def encode(
        self,
        tokenizer: Tokenizer,
        text: str,
        add_special_tokens: bool,
        limit: int | None,
        last: int | None = None,
    ) -> list[int]:
        """Return the ids of a prompt, or only the `last` ones.

        A text that passes `limit` tokens before its last window is refused there.
        """
        if len(text) <= _INLINE_CHARACTERS:
            return tokenizer.encode(text, add_special_tokens)[-(last or 0) :]
        if len(text) <= WINDOW:
            async with self._short.slot():
                run = asyncio.get_running_loop().run_in_executor
                return (await run(self._threads, tokenizer.encode, text, add_special_tokens))[-(last or 0) :]
        ids: deque[int] = deque(maxlen=last)
        async for tokens, done in self._windows(tokenizer, text, add_special_tokens):
            ids.extend(tokens[:, 0].tolist())
            if limit is not None and len(ids) > limit and done < len(text):
                raise ContextOverflowError(
                    f"the prompt may have at most {limit} tokens, and has {len(ids)} "
                    f"in the first {done} of its {len(text)} characters; shorten it "
                    "(the limit is --max-input-tokens)",
                    limit,
                )
        return list(ids)

    async def spans(
        self, tokenizer: Tokenizer, text: str, add_special_tokens: bool, last: int | None
    ) -> Iterator[Span]:
        """Return all tokens of a text, or only the `last` ones, with their pieces and offsets.

        They are stored compressed until they are read, because the client may be slow to take its reply.
        """
        packed, count = [], 0
        async for tokens, _ in self._windows(tokenizer, text, add_special_tokens):
            count += len(tokens)
            packed.append(_pack(tokens))
        return _unpack(tokenizer, packed, 0 if last is None else max(0, count - last))

    async def _windows(
        self, tokenizer: Tokenizer, text: str, add_special_tokens: bool
    ) -> AsyncIterator[tuple[Tokens, int]]:
        """Take a slot for each window, so that a cancelled request costs at most one more."""
        windows, done = tokenize_in_windows(tokenizer, text, add_special_tokens), -1
        while done < len(text):
            async with (self._short if len(text) <= WINDOW else self._long).slot():
                tokens, done = await asyncio.get_running_loop().run_in_executor(self._threads, next, windows)
            yield tokens, done


def _pack(tokens: Tokens) -> bytes:
    """Compress a window's ids, and its offsets as differences, which are small and repeat."""
    columns = tokens[:, :3].T.copy()
    columns[1:, 1:] = np.diff(columns[1:])
    return zlib.compress(columns.tobytes(), level=1)


def _unpack(tokenizer: Tokenizer, packed: list[bytes], skip: int) -> Iterator[Span]:
    for window in packed:
        columns = np.frombuffer(zlib.decompress(window), np.int32).reshape(3, -1).copy()
        columns[1:] = columns[1:].cumsum(axis=1)
        for first in range(skip, columns.shape[1], _SPANS_AT_ONCE):
            for token_id, start, stop in columns[:, first : first + _SPANS_AT_ONCE].T.tolist():
                yield token_id, tokenizer.piece_of(token_id), (start, stop)
        skip = max(0, skip - columns.shape[1])
