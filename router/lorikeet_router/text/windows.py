"""Tokenizes a long text in overlapping windows, because the library needs up to 600 bytes for each byte.

A cut changes only the tokens near it. So two windows are joined inside their overlap, at a stretch where both
give the same tokens, offsets and word boundaries. The result is what one call on the whole text gives.
"""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.text.tokenizer import Tokenizer

# A row per token: its id, its first character, the character after its last, and 1 if it starts a word.
Tokens = NDArray[np.int32]

# These are in characters.
WINDOW = 16_384
_MAX_WINDOW = 8 * WINDOW
_OVERLAP = 2048  # the windows must agree on the middle half of it
_LOOKAHEAD = 256

# A prefix space moves the token boundaries in a run like "aaaa", and starting a little aside moves them back.
_SHIFTS = sorted(range(-16, 17), key=abs)
_BLANKS = re.compile(r"[^\S\x1c-\x1f]*")  # Unicode's whitespace; Python's has four more characters


def tokenize_in_windows(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool
) -> Iterator[tuple[Tokens, int]]:
    """Yield the tokens of each window in turn, with the number of characters that are done."""
    start, done, size = 0, 0, WINDOW
    cuts: list[int] = []  # where swallowed blanks were taken out of `text`
    removed = [0]  # how many characters the first 0, 1, ... cuts took out

    def restored(tokens: Tokens) -> Tokens:
        tokens[:, 1:3] += np.array(removed)[np.searchsorted(cuts, tokens[:, 1:3])]
        return tokens

    while True:
        end = start + size
        tokens = _encode(tokenizer, text, start, end, add_special_tokens)
        if end >= len(text):
            yield restored(_between(tokens, done, len(text) + 1)), len(text) + removed[-1]
            return
        seam = end - _OVERLAP * 3 // 4
        if (next_start := _next_start(tokenizer, text, tokens, seam, end)) is not None:
            yield restored(_between(tokens, done, seam)), seam + removed[-1]
            start, done, size = next_start, seam, WINDOW
        elif run := _swallowed_run(text, tokens, done, end):
            text = text[: run.start] + text[run.stop :]
            cuts.append(run.start)
            removed.append(removed[-1] + len(run))
        elif (size := 2 * size) > _MAX_WINDOW:
            raise InvalidRequestError(
                f"the text after character {done + removed[-1]} has no place to split it within "
                f"{_MAX_WINDOW} characters; shorten its longest word"
            )


def _swallowed_run(text: str, tokens: Tokens, done: int, end: int) -> range:
    """Find blanks at the window's end that one token swallows, as Phi-3's `<|user|>` does those after it.

    No window can be joined inside such a run, but most of it can be taken out without changing any token.
    """
    start = done + len(text[done:end].rstrip()) + _OVERLAP
    blanks = _BLANKS.match(text, start)
    assert blanks is not None
    is_swallowed = start < end <= blanks.end() and not len(_between(tokens, start, end))
    return range(start, blanks.end() - 1) if is_swallowed else range(0)


def _next_start(tokenizer: Tokenizer, text: str, tokens: Tokens, seam: int, end: int) -> int | None:
    """Find a start for the next window, such that it agrees with `tokens` from `seam` on."""
    stop = seam + _OVERLAP // 2
    expected = _between(tokens, seam, stop)
    if not len(expected):
        return None
    boundary = int(_between(tokens, end - _OVERLAP, stop)[0, 1])
    for start in (boundary + shift for shift in _SHIFTS):
        # The probe reads past `end`, so it also shows whether that cut has changed `expected`.
        probe = _encode(tokenizer, text, start, end + _OVERLAP // 2, False)
        if np.array_equal(_between(probe, seam, stop), expected):
            return start
    return None


def _encode(tokenizer: Tokenizer, text: str, start: int, end: int, add_special_tokens: bool) -> Tokens:
    # How blanks are split depends on what follows them, however long their run is. So the window is followed
    # by a line break if the rest of the run has one, and by the text after the run.
    blanks = _BLANKS.match(text, end)
    assert blanks is not None
    line_break = "\n" if any(text.find(one, end, blanks.end()) >= 0 for one in "\r\n") else ""
    window = text[start:end] + line_break + text[blanks.end() : blanks.end() + _LOOKAHEAD]
    ids, encoding = tokenizer.encode_with_offsets(window, add_special_tokens)
    tokens = np.zeros((len(ids), 4), np.int32)
    if ids:
        words = np.array([-1 if word is None else word for word in encoding.word_ids])
        tokens[:, 0], tokens[:, 1:3], tokens[1:, 3] = ids, encoding.offsets, np.diff(words) != 0
        tokens[words >= 0, 1:3] += start  # BOS and EOS belong to no word, and keep the offsets (0, 0)
    return tokens


def _between(tokens: Tokens, start: int, stop: int) -> Tokens:
    """Select the tokens that start in this range of characters. EOS goes with the token before it."""
    first, last = np.searchsorted(np.maximum.accumulate(tokens[:, 1]), (start, stop))
    return tokens[first:last]
