"""What the small files beside a vocabulary say about it: its special and added tokens, and a few switches."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

T = TypeVar("T")

_END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT}
# What transformers' classes assume where the files are silent, as GPT-2's are.
_DEFAULT_TOKENS = {
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2": _GPT2_TOKENS,
    "CodeGen": _GPT2_TOKENS,
    "Qwen2": {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
}


class TokenizerError(Exception):
    """The model's tokenizer can't be used. The message gives the cause and the remedy."""


class AddedToken(BaseModel):
    """A token that is cut out of a text before the rest is split. The fields are tokenizer.json's."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    """tokenizer_config.json. Named tokens, such as `bos_token`, are among the extra fields."""

    model_config = ConfigDict(frozen=True, extra="allow")

    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: dict[str, str | AddedToken] | list[str | AddedToken] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    sanitize_control_tokens: bool | None = None
    split_special_tokens: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None

    @classmethod
    def read(cls, folder: Path, replacement: Path | None) -> "TokenizerConfig":
        if replacement is not None and not replacement.is_file():
            raise TokenizerError(f"{replacement} is not a file; check --tokenizer-config-path.")
        path = replacement or folder / "tokenizer_config.json"
        config, older = read_json(path), read_json(folder / "special_tokens_map.json")
        # As in transformers, the older file has the last word beside a config of its own age.
        config_wins = replacement is not None or "added_tokens_decoder" in config
        return checked(path, cls, older | config if config_wins else config | older)

    @property
    def kind(self) -> str | None:
        """Such as "Llama", for LlamaTokenizer and LlamaTokenizerFast."""
        return self.tokenizer_class and self.tokenizer_class.removesuffix("Fast").removesuffix("Tokenizer")

    def named_tokens(self, vocabulary: Container[str]) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which are also a chat template's variables."""
        fitting = (
            tokens
            for kind, tokens in _DEFAULT_TOKENS.items()
            if self.kind in (kind, None) and all(token in vocabulary for token in tokens.values())
        )
        given = {name: token for name, token in (self.model_extra or {}).items() if name.endswith("_token")}
        own = self.extra_special_tokens if isinstance(self.extra_special_tokens, dict) else {}
        named = {**next(fitting, {}), **given, **own}
        return {name: content for name, token in named.items() if (content := _content(token))}

    def special_tokens(self, vocabulary: Container[str]) -> set[str]:
        unnamed = [*(self.additional_special_tokens or ())]
        if isinstance(self.extra_special_tokens, list):
            unnamed += self.extra_special_tokens
        return {*self.named_tokens(vocabulary).values(), *map(_content, unnamed)}


def _content(token: object) -> str:
    if isinstance(token, AddedToken):
        return token.content
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise TokenizerError(f"{path} can't be read as text ({error}); download it again.") from error
    if text.startswith("version https://git-lfs"):
        raise TokenizerError(
            f"{path} can't be read as a tokenizer's file, as it is a Git LFS pointer; run 'git lfs pull'."
        )
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that a checkpoint may leave out."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TokenizerError(f"{path} can't be read as JSON ({error}); download it again.") from error
    if not isinstance(settings, dict):
        raise TokenizerError(f"{path} doesn't hold a JSON object; download it again.")
    return settings


def checked(path: Path, shape: type[T], content: object) -> T:
    try:
        return TypeAdapter(shape).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise TokenizerError(
            f"{path} has a bad {field!r} ({first['msg']}); correct it, or download the file again."
        ) from None
