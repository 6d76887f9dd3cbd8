"""Texts that are hard on a tokenizer: code, runs of spaces, CJK, emoji and added tokens."""

from hypothesis import strategies as st

from tests.router.tiny_tokenizers import END, USER

_CODE = ["the", " ", "    ", " " * 37, "\n", "\r\n", "\tdef f(x):", "self.x = 2024", "IT'S", END, USER]
_WORLD = ["世界", "鸚鵡", "🦜", "👩‍👩‍👧", "é", "e\u0301", "\ufffd"]
texts = st.lists(st.sampled_from(_CODE + _WORLD) | st.text(max_size=4), max_size=8).map("".join)
