"""A model's or an adapter's tokenizer: text to ids, the bytes of each id, end tokens and chat templates."""

import copy
import json
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from jinja2 import TemplateSyntaxError

from lorikeet_router.text.backend import changed_backend, read_backend
from lorikeet_router.text.config import (
    Changes,
    Templates,
    TokenizerConfig,
    TokenizerError,
    read_eos_token_ids,
    read_templates,
)
from lorikeet_router.text.sandbox import ENVIRONMENT
from lorikeet_router.text.token_bytes import SPACE_MARK, TokenBytes, token_bytes_for

__all__ = ["ChatTemplate", "Tokenizer", "TokenizerError"]


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # `bos_token` and the like, which are variables of the template


@dataclass(frozen=True, slots=True)
class Origin:
    """The files that the base model's tokenizer was read from."""

    folder: Path
    config_path: Path | None
    converted: bytes  # the tokenizer.json that was made for a folder without one, or empty


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        token_bytes: TokenBytes,
        eos_token_ids: frozenset[int],
        templates: Templates,
        named: dict[str, str],
        origin: Origin,
    ) -> None:
        self.eos_token_ids = eos_token_ids
        self.origin = origin
        self.changes = Changes()  # empty for the base model
        self.marks_each_bad_byte = token_bytes.marks_each_bad_byte
        self.drops_opening_space = token_bytes.opening(SPACE_MARK) != token_bytes.inside(SPACE_MARK)
        self._templates = templates
        self._named = named
        self._backend = self._base_backend = backend
        self._token_bytes = token_bytes
        self._changed_ids: dict[str, int] = {}  # of the tokens in `changes`
        self._corrected_ids: dict[int, int] = {}  # see `changed_backend`
        added = backend.get_added_tokens_decoder()
        self.added_token_count = len(added)
        self._special = {token_id for token_id, token in added.items() if token.special}
        self._bytes: MutableMapping[int, bytes] = {
            token_id: token_bytes.inside(token)
            for token_id in backend.get_vocab().values()
            if token_id not in self._special and (token := backend.id_to_token(token_id))
        }

    @classmethod
    def load(
        cls, folder: Path, config_path: Path | None = None, chat_template: str | None = None
    ) -> "Tokenizer":
        """Read a model's tokenizer. The options replace its tokenizer_config.json and its chat templates."""
        config = TokenizerConfig.read(folder, config_path)
        backend = read_backend(folder, config)
        decoder = None if backend.decoder is None else json.loads(backend.decoder.__getstate__())
        token_bytes = token_bytes_for(decoder)
        if token_bytes is None:
            raise TokenizerError(
                f"The tokenizer in {folder} has a decoder that is neither byte-level nor SentencePiece; "
                "use the tokenizer.json that was published with the model."
            )
        if chat_template is None:
            templates = read_templates(folder, config, config_first=config_path is not None)
        else:
            templates = Templates(_check_given_template(chat_template))
        named = config.named_tokens(backend.get_vocab())
        eos_token_ids = read_eos_token_ids(folder, backend.token_to_id, named.get("eos_token"), templates)
        converted = b"" if (folder / "tokenizer.json").exists() else backend.to_str().encode()
        return cls(
            backend, token_bytes, eos_token_ids, templates, named, Origin(folder, config_path, converted)
        )

    def changed(self, changes: Changes) -> "Tokenizer":
        """Return an adapter's tokenizer, which shares memory with this one, or this one if they are equal."""
        changes = changes.model_copy(update={"eos_token_ids": changes.eos_token_ids - self.eos_token_ids})
        if changes == Changes():
            return self
        other = copy.copy(self)
        other.changes, other.eos_token_ids = changes, self.eos_token_ids | changes.eos_token_ids
        other._named = self._named | changes.named
        if changes.template or changes.tool_template:
            other._templates = Templates(changes.template or self._templates.default, changes.tool_template)
        if changes.tokens or changes.steps or changes.start_ids is not None:
            other._backend, other._corrected_ids = changed_backend(self._backend, changes)
        if tokens := changes.tokens:
            other._changed_ids = {token.content: at for at, token in tokens.items()}
            other._special = self._special - tokens.keys() | {at for at in tokens if tokens[at].special}
            own = {
                at: b"" if one.special else self._token_bytes.inside(one.content)
                for at, one in tokens.items()
            }
            other._bytes = ChainMap(own, self._bytes)
        return other

    @property
    def chat_template(self) -> ChatTemplate | None:
        """The template for a conversation without tools."""
        return ChatTemplate(self._templates.default, self._named) if self._templates.default else None

    @property
    def tool_template(self) -> ChatTemplate | None:
        """The template for a conversation with tools: the one named `tool_use`, or else the default."""
        source = self._templates.tool_use
        return ChatTemplate(source, self._named) if source else self.chat_template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a short text. `add_special_tokens` adds BOS and its like, as in transformers."""
        # Unlike `encode`, the batch calls release the GIL.
        return self._ids(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0])

    def encode_with_offsets(
        self, text: str, add_special_tokens: bool
    ) -> tuple[list[int], tokenizers.Encoding]:
        """Return the ids of `encode`, and the library's encoding, which has their offsets and words."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return self._ids(encoding), encoding

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        ids: list[int] = encoding.ids
        if not (corrected := self._corrected_ids):
            return ids
        # The post-processor's tokens, such as BOS, have the right ids already.
        pairs = zip(ids, encoding.special_tokens_mask, strict=True)
        return [at if is_inserted else corrected.get(at, at) for at, is_inserted in pairs]

    def id_of(self, piece: str) -> int | None:
        token_id: int | None = self._base_backend.token_to_id(piece)
        return self._changed_ids.get(piece, None if token_id in self.changes.tokens else token_id)

    def piece_of(self, token_id: int) -> str:
        """Return a token as the vocabulary spells it, or "" for an id beyond the vocabulary."""
        if (changed := self.changes.tokens.get(token_id)) is not None:
            return changed.content
        return self._base_backend.id_to_token(token_id) or ""

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def bytes_of(self, token_id: int) -> bytes:
        """Return what a token adds to a text. Special tokens and ids beyond the vocabulary add nothing."""
        return self._bytes.get(token_id, b"")

    def opening_bytes_of(self, token_id: int) -> bytes:
        """Return what a token adds to an empty text, where SentencePiece drops a leading space."""
        return b"" if token_id in self._special else self._token_bytes.opening(self.piece_of(token_id))

    def label(self, token_id: int) -> str:
        r"""Show a token on its own. Part of a character is shown as OpenAI does: `bytes:\xe2\x82`."""
        if token_id in self._special:
            return self.piece_of(token_id)
        raw = self.bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _check_given_template(source: str) -> str:
    """Check the syntax of --chat-template. A model's own broken template fails only its chat requests."""
    try:
        ENVIRONMENT.parse(source)
    except TemplateSyntaxError as error:
        raise TokenizerError(
            f"--chat-template is not valid Jinja (line {error.lineno}: {error.message}); correct it."
        ) from error
    return source
