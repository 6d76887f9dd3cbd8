"""A checkpoint's tokenizer: text to ids, the bytes of each id, and the ids that end an answer."""

import json
from pathlib import Path

import tokenizers

from lorikeet_router.text.backend import read_backend
from lorikeet_router.text.chat_template import (
    ChatTemplate,
    check_given_template,
    template_in_config,
    template_in_folder,
)
from lorikeet_router.text.config import TokenizerConfig, TokenizerError, read_json
from lorikeet_router.text.spelling import Spelling, spelling_for

__all__ = ["Tokenizer", "TokenizerError"]

# Chat models end their turns with these, which some of them list nowhere but in their templates.
_TURN_ENDS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>")


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        spelling: Spelling,
        end_ids: frozenset[int],
        chat_template: ChatTemplate | None,
    ) -> None:
        self.end_ids = end_ids
        self.chat_template = chat_template
        self.marks_each_bad_byte = spelling.marks_each_bad_byte
        self._backend = backend
        self._spelling = spelling
        added = backend.get_added_tokens_decoder()
        self._special = {token_id: token.content for token_id, token in added.items() if token.special}
        self._bytes = {
            token_id: spelling.inside(token)
            for token_id in backend.get_vocab().values()
            if token_id not in self._special and (token := backend.id_to_token(token_id))
        }

    @classmethod
    def load(
        cls, folder: Path, config_path: Path | None = None, chat_template: str | None = None
    ) -> "Tokenizer":
        """`config_path` stands in for tokenizer_config.json, and `chat_template` for the model's template."""
        config = TokenizerConfig.read(folder, config_path)
        backend = read_backend(folder, config)
        decoder = None if backend.decoder is None else json.loads(backend.decoder.__getstate__())
        spelling = spelling_for(decoder)
        if spelling is None:
            raise TokenizerError(
                f"{folder / 'tokenizer.json'} has a decoder that is neither byte-level nor SentencePiece; "
                "use the tokenizer.json that was published with the model."
            )
        if chat_template is not None:
            source: str | None = check_given_template(chat_template)
        elif config_path is not None:
            source = template_in_config(config) or template_in_folder(folder)
        else:
            source = template_in_folder(folder) or template_in_config(config)
        named = config.named_tokens(backend.get_vocab())
        end_ids = _generation_end_ids(folder) | _tokenizer_end_ids(backend, named.get("eos_token"), source)
        return cls(backend, spelling, end_ids, ChatTemplate(source, named) if source else None)

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """`framed` adds the tokens that go around a prompt, such as BOS. A chat template writes its own."""
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def bytes_of(self, token_id: int) -> bytes:
        """What a token adds to a text: nothing if it is special, or one of the model's spare rows."""
        return self._bytes.get(token_id, b"")

    def opening_bytes_of(self, token_id: int) -> bytes:
        """What a token adds to an empty text, where SentencePiece drops a leading space."""
        token = self._backend.id_to_token(token_id)
        return b"" if token is None or token_id in self._special else self._spelling.opening(token)

    def label(self, token_id: int) -> str:
        r"""A token shown on its own. Part of a character looks as it does at OpenAI: `bytes:\xe2\x82`."""
        if token_id in self._special:
            return str(self._special[token_id])
        raw = self.bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _generation_end_ids(folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    value = read_json(path).get("eos_token_id")
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise TokenizerError(f"{path} has eos_token_id {value!r}; make it a token id or a list of them.")
    return frozenset(ids)


def _tokenizer_end_ids(
    backend: tokenizers.Tokenizer, end: str | None, template: str | None
) -> frozenset[int]:
    if end is not None and backend.token_to_id(end) is None:
        raise TokenizerError(
            f"The tokenizer's config names the end token {end!r}, which its vocabulary lacks; "
            "take all of the tokenizer's files from the same model."
        )
    ends = [token for token in _TURN_ENDS if token in (template or "")]
    ids = map(backend.token_to_id, ends if end is None else [end, *ends])
    return frozenset(token_id for token_id in ids if token_id is not None)
