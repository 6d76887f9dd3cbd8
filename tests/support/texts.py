"""Texts that are hard on a tokenizer: code, runs of spaces, CJK, emoji and added tokens."""

from hypothesis import strategies as st

from tests.support.tiny_tokenizers import END, USER

_CODE = ["the", " ", "    ", " " * 37, "\n", "\r\n", "\tdef f(x):", "self.x = 2024", "IT'S", END, USER]
_WORLD = ["世界", "鸚鵡", "🦜", "👩‍👩‍👧", "é", "e\u0301", "\ufffd"]
# SentencePiece, one of the judges, takes "<s>" and "▁▁" for plain text, and tokenizer.json for added tokens.
_ANY = st.text(st.characters(codec="utf-8", exclude_characters="<▁"), max_size=4)
texts = st.lists(st.sampled_from(_CODE + _WORLD) | _ANY, max_size=8).map("".join)
