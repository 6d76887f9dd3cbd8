"""Incremental detokenization: turns generated ids into text, one token at a time."""

import codecs
from collections.abc import Sequence

from lorikeet_router.text.tokenizer import Tokenizer

# "surrogateescape" turns each bad byte into one of these code points.
_MARK_BAD_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class Detokenizer:
    """Gives the text that each token adds. The bytes of an unfinished character wait for the rest.

    The pieces add up to the tokenizer's `decode`, with one exception. Where a run of SentencePiece byte
    tokens holds a bad byte, the tokenizer blanks the whole run, line breaks and whole characters included.
    We have sent those by then, and mark only the bad bytes.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool = True) -> None:
        self._skip_special_tokens = skip_special_tokens
        self._tokenizer = tokenizer
        self._errors = "surrogateescape" if tokenizer.marks_each_bad_byte else "replace"
        self._unfinished = b""
        self._opened = any(map(tokenizer.bytes_of, prompt))

    def add(self, token_id: int) -> str:
        raw = self._tokenizer.bytes_of(token_id)
        if not self._skip_special_tokens and self._tokenizer.is_special(token_id):
            self._opened, raw = True, self._tokenizer.piece_of(token_id).encode()
        elif raw and not self._opened:
            self._opened = True
            raw = self._tokenizer.opening_bytes_of(token_id)
        raw = self._unfinished + raw
        text, used = codecs.utf_8_decode(raw, self._errors, False)
        self._unfinished = raw[used:]
        return text if text.isascii() else text.translate(_MARK_BAD_BYTES)

    def flush(self) -> str:
        """End the text: a character that is still unfinished becomes U+FFFD."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors=self._errors).translate(_MARK_BAD_BYTES)
