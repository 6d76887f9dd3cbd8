"""A checkpoint's tokenizer: text to ids, the bytes of each id, and the ids that end an answer."""

import copy
import json
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from lorikeet_router.text.backend import changed_backend, read_backend
from lorikeet_router.text.changes import Changes
from lorikeet_router.text.chat_template import (
    ChatTemplate,
    check_given_template,
    template_in_config,
    template_in_folder,
)
from lorikeet_router.text.config import TokenizerConfig, TokenizerError
from lorikeet_router.text.end_tokens import end_ids_of
from lorikeet_router.text.spelling import SPACE_MARK, Spelling, spelling_for

__all__ = ["Span", "Tokenizer", "TokenizerError"]

Span = tuple[int, str, tuple[int, int]]  # an id, its piece of the vocabulary, and its characters


@dataclass(frozen=True, slots=True)
class Origin:
    """The files that the base model's tokenizer was read from."""

    folder: Path
    config_path: Path | None


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        spelling: Spelling,
        end_ids: frozenset[int],
        template: str | None,
        named: dict[str, str],
        origin: Origin,
    ) -> None:
        self.end_ids = end_ids
        self.origin = origin
        self.changes = Changes()  # an adapter's
        self.marks_each_bad_byte = spelling.marks_each_bad_byte
        self.drops_opening_space = spelling.opening(SPACE_MARK) != spelling.inside(SPACE_MARK)
        self._template = template
        self._named = named
        self._backend = backend
        self._spelling = spelling
        added = backend.get_added_tokens_decoder()
        self._special = {token_id: token.content for token_id, token in added.items() if token.special}
        self._bytes: MutableMapping[int, bytes] = {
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
        end_ids = end_ids_of(folder, backend.token_to_id, named.get("eos_token"), source)
        return cls(backend, spelling, end_ids, source, named, Origin(folder, config_path))

    def changed(self, changes: Changes) -> "Tokenizer":
        """An adapter's tokenizer, which shares all with this one that it can. It may be this one."""
        changes = changes.model_copy(update={"end_ids": changes.end_ids - self.end_ids})
        if changes == Changes():
            return self
        other = copy.copy(self)
        other.changes, other.end_ids = changes, self.end_ids | changes.end_ids
        other._template, other._named = changes.template or self._template, self._named | changes.named
        if changes.tokens or changes.steps or changes.start_ids is not None:
            other._backend = changed_backend(self._backend, changes)
        if tokens := changes.tokens:
            kept = {at: content for at, content in self._special.items() if at not in tokens}
            other._special = kept | {at: token.content for at, token in tokens.items() if token.special}
            own = {
                at: b"" if one.special else self._spelling.inside(one.content) for at, one in tokens.items()
            }
            other._bytes = ChainMap(own, self._bytes)
        return other

    @property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate(self._template, self._named) if self._template else None

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """`framed` adds the tokens that go around a prompt, such as BOS. A chat template writes its own."""
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids

    def spans(self, text: str, framed: bool, last: int | None = None) -> Iterator[Span]:
        """Of the ids that `encode` gives. Each is made as it is read: a list would hold the GIL too long."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=framed)
        ids = encoding.ids
        return (
            (ids[at], self._backend.id_to_token(ids[at]) or "", encoding.token_to_chars(at) or (0, 0))
            for at in range(len(ids))[-(last or 0) :]
        )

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
