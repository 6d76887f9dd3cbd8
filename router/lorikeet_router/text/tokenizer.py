"""A checkpoint's tokenizer: text to ids, the bytes of each id, and the ids that end an answer."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from lorikeet_router.text.spelling import Spelling, spelling_for


class TokenizerError(Exception):
    """The model's tokenizer can't be used. The message gives the cause and the remedy."""


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        spelling: Spelling,
        end_ids: frozenset[int],
        chat_template: str | None,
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
        if config_path is not None and not config_path.is_file():
            raise TokenizerError(f"{config_path} is not a file; check --tokenizer-config-path.")
        config_path = config_path or folder / "tokenizer_config.json"
        backend = _read_backend(folder / "tokenizer.json")
        # Training leaves these in the file, where they would cut or pad every prompt unasked.
        backend.no_truncation()
        backend.no_padding()
        decoder = None if backend.decoder is None else json.loads(backend.decoder.__getstate__())
        spelling = spelling_for(decoder)
        if spelling is None:
            raise TokenizerError(
                f"{folder / 'tokenizer.json'} has a decoder that is neither byte-level nor SentencePiece; "
                "use the tokenizer.json that was published with the model."
            )
        end_ids = _generation_end_ids(folder) | _tokenizer_end_ids(folder, config_path, backend)
        return cls(backend, spelling, end_ids, chat_template)

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text])[0].ids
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


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise TokenizerError(
            f"{path.parent} has no tokenizer.json; copy it from the base model, or write it with "
            "transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        )
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise TokenizerError(
            f"{path} can't be read as a tokenizer ({error}); download it again, with Git LFS if you cloned."
        ) from error


def _read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON object that a checkpoint may leave out."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TokenizerError(f"{path} can't be read as JSON ({error}); download it again.") from error
    if not isinstance(settings, dict):
        raise TokenizerError(f"{path} doesn't hold a JSON object; download it again.")
    return settings


def _generation_end_ids(folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    value = _read_settings(path).get("eos_token_id")
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise TokenizerError(f"{path} has eos_token_id {value!r}; make it a token id or a list of them.")
    return frozenset(ids)


def _tokenizer_end_ids(folder: Path, config_path: Path, backend: tokenizers.Tokenizer) -> frozenset[int]:
    for path in (config_path, folder / "special_tokens_map.json"):
        value = _read_settings(path).get("eos_token")
        token = value.get("content") if isinstance(value, dict) else value
        if not token:
            continue
        token_id = backend.token_to_id(token) if isinstance(token, str) else None
        if token_id is None:
            raise TokenizerError(
                f"{path} names the end token {token!r}, which tokenizer.json lacks; "
                "take both files from the same model."
            )
        return frozenset({token_id})
    return frozenset()
