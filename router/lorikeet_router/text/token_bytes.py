"""The bytes of each token, derived from the decoder in tokenizer.json.

With token bytes, streaming is a table look-up. The usual method decodes a window of ids twice per token.
It can't tell an unfinished character from a real U+FFFD, so its window has no bound.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\u2581"

# SentencePiece's decoder, without its optional ByteFallback. `Strip` removes a prefix space.
_SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


@dataclass(frozen=True, slots=True)
class TokenBytes:
    """How a decoder turns a piece of the vocabulary into bytes."""

    inside: Callable[[str], bytes]  # a token's bytes in the middle of a text
    opening: Callable[[str], bytes]  # a token's bytes at the start of a text
    marks_each_bad_byte: bool  # if false, an unfinished character becomes a single U+FFFD


def token_bytes_for(decoder: dict[str, Any] | None) -> TokenBytes | None:
    """Return None for a decoder that isn't known to work token by token."""
    if decoder is None:
        return None
    steps = decoder["decoders"] if decoder["type"] == "Sequence" else [decoder]
    main_steps = [step for step in steps if step != {"type": "ByteFallback"}]
    if main_steps == _SENTENCEPIECE_STEPS:
        return TokenBytes(_sentencepiece, lambda token: _sentencepiece(token).removeprefix(b" "), True)
    if main_steps in (_SENTENCEPIECE_STEPS[:1], _SENTENCEPIECE_STEPS[:2]):
        return TokenBytes(_sentencepiece, _sentencepiece, True)
    match steps:
        case [{"type": "ByteLevel"}]:
            return TokenBytes(_byte_level, _byte_level, False)
        case [{"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}]:
            opening_space = " " if scheme == "never" else ""
            return TokenBytes(
                lambda token: token.replace(mark, " ").encode(),
                lambda token: token.replace(mark, opening_space).encode(),
                False,
            )
    return None


def _sentencepiece(token: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace(SPACE_MARK, " ").encode()


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's alphabet: a visible Latin-1 byte is itself, and the others count up from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


_BYTE_OF = _byte_level_alphabet()


def _byte_level(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:  # an added token, such as a run of spaces, is written as plain text
        return token.encode()
