"""Reads the small files beside a vocabulary: special tokens, added tokens, end tokens and chat templates."""

import json
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

T = TypeVar("T")

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"


_END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT}
# The special tokens that transformers' classes assume if the files name none, as GPT-2's don't.
_DEFAULT_TOKENS = {
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2": _GPT2_TOKENS,
    "CodeGen": _GPT2_TOKENS,
    "Qwen2": {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
}
# Chat models end their turns with these tokens, and some list them only in their templates.
_TURN_ENDS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>", "<turn|>", "<|tool_response>")
_HARMONY_ENDS = ("<|return|>", "<|call|>")  # its <|end|> ends only one message of a reply


class TokenizerError(Exception):
    """The tokenizer's files can't be used. The message gives the cause and the remedy."""


class AddedToken(BaseModel):
    """A token that is matched in the text before the rest is split, with tokenizer.json's fields."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class Changes(BaseModel):
    """An adapter's differences from the base's tokenizer. A field is empty where they agree."""

    tokens: dict[int, AddedToken] = {}  # added tokens that are new, renamed, or have other flags
    steps: dict[str, object] = {}  # tokenizer.json's `normalizer` and `pre_tokenizer`
    start_ids: list[int] | None = None  # the ids in front of a plain prompt
    template: str | None = None
    tool_template: str | None = None
    named: dict[str, str] = {}  # `bos_token` and the like
    eos_token_ids: set[int] = set()


class NamedTemplate(BaseModel):
    name: str
    template: str


class Templates(NamedTuple):
    """The sources of the two named chat templates that transformers picks from."""

    default: str | None = None
    tool_use: str | None = None


class TokenizerConfig(BaseModel):
    """The contents of tokenizer_config.json. Named tokens, such as `bos_token`, are extra fields."""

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
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None

    @classmethod
    def read(cls, folder: Path, replacement: Path | None) -> "TokenizerConfig":
        """Read the folder's config, or the file `replacement`, together with special_tokens_map.json."""
        if replacement is not None and not replacement.is_file():
            raise TokenizerError(f"{replacement} is not a file; check --tokenizer-config-path.")
        path, legacy_path = (
            replacement or folder / "tokenizer_config.json",
            folder / "special_tokens_map.json",
        )
        config, legacy = read_json(path), read_json(legacy_path)
        for source, fields in ((path, config), (legacy_path, legacy)):
            for name in ("bos_token", "eos_token"):
                if fields.get(name) and not _content(fields[name]):
                    raise TokenizerError(f"{source} has {name} {fields[name]!r}; make it one token's text.")
        # As in transformers, special_tokens_map.json overrides a config that has no `added_tokens_decoder`.
        config_wins = replacement is not None or "added_tokens_decoder" in config
        return validate(path, cls, legacy | config if config_wins else config | legacy)

    @property
    def family(self) -> str | None:
        """The tokenizer class without its suffix: "Llama" for LlamaTokenizer and LlamaTokenizerFast."""
        return self.tokenizer_class and self.tokenizer_class.removesuffix("Fast").removesuffix("Tokenizer")

    @property
    def templates(self) -> Templates:
        given = self.chat_template
        if given is None or isinstance(given, str):
            return Templates(given)
        by_name = given if isinstance(given, dict) else {one.name: one.template for one in given}
        return Templates(*map(by_name.get, Templates._fields))

    def named_tokens(self, vocabulary: Container[str]) -> dict[str, str]:
        """Return `bos_token`, `eos_token` and the like, which are also a chat template's variables."""
        defaults = (
            tokens
            for family, tokens in _DEFAULT_TOKENS.items()
            if self.family in (family, None) and all(token in vocabulary for token in tokens.values())
        )
        given = {name: token for name, token in (self.model_extra or {}).items() if name.endswith("_token")}
        extra = self.extra_special_tokens if isinstance(self.extra_special_tokens, dict) else {}
        named = {**next(defaults, {}), **given, **extra}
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


def read_templates(folder: Path, config: TokenizerConfig, config_first: bool = False) -> Templates:
    """Find a folder's chat templates. A `default` template hides those of every later source."""
    paths = (folder / "chat_template.jinja", folder / TOOL_TEMPLATE_FILE)

    def in_json(name: str) -> Templates:
        given = {"chat_template": read_json(folder / name).get("chat_template")}
        return validate(folder / name, TokenizerConfig, given).templates

    sources = [
        Templates(*(read_text(path) if path.exists() else None for path in paths)),
        in_json("chat_template.json"),
    ]
    sources = [config.templates, *sources] if config_first else [*sources, config.templates]
    tool_use = None
    for source in [*sources, in_json("processor_config.json")]:
        tool_use = tool_use or source.tool_use or None
        if source.default:
            return Templates(source.default, tool_use)
    return Templates(None, tool_use)


def is_harmony(template: str) -> bool:
    """Whether a chat template writes Harmony, gpt-oss's format."""
    return "<|channel|>" in template and "<|message|>" in template


def read_eos_token_ids(
    folder: Path, id_of: Callable[[str], int | None], eos_token: str | None, templates: Iterable[str | None]
) -> frozenset[int]:
    """Collect the ids that end an answer, from generation_config.json, `eos_token` and the templates."""
    if eos_token is not None and id_of(eos_token) is None:
        raise TokenizerError(
            f"The tokenizer's config names the end token {eos_token!r}, which its vocabulary lacks; "
            "take all of the tokenizer's files from the same model."
        )
    sources = "".join(filter(None, templates))
    ends = _HARMONY_ENDS if is_harmony(sources) else [token for token in _TURN_ENDS if token in sources]
    tokens = filter(None, [eos_token, *ends])
    path = folder / "generation_config.json"
    value = read_json(path).get("eos_token_id")
    listed = [one for one in (value if isinstance(value, list) else [value]) if one is not None]
    try:
        # Going through text accepts 2, 2.0 and "2", and refuses `true`.
        ids = TypeAdapter(list[int]).validate_python(list(map(str, listed)))
    except ValidationError:
        raise TokenizerError(
            f"{path} has eos_token_id {value!r}; make it a token id or a list of them."
        ) from None
    return frozenset([*ids, *(token_id for token_id in map(id_of, tokens) if token_id is not None)])


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise TokenizerError(
            f"{path} can't be read as text ({error}); save it as UTF-8, or download it again."
        ) from error
    if text.startswith("version https://git-lfs"):
        raise TokenizerError(
            f"{path} can't be read as a tokenizer's file, as it is a Git LFS pointer; run 'git lfs pull'."
        )
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing file counts as an empty one."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TokenizerError(
            f"{path} can't be read as JSON ({error}); correct it, or download it again."
        ) from error
    if not isinstance(settings, dict):
        raise TokenizerError(f"{path} doesn't hold a JSON object; download it again.")
    return settings


def validate(path: Path, shape: type[T], content: object) -> T:
    """Parse `content` as `shape`. An error names the file `path` and the field."""
    try:
        return TypeAdapter(shape).validate_python(content)
    except ValidationError as error:
        # A union fails once for each of its types, and the deepest failure is that of the intended one.
        deepest = max(error.errors(), key=lambda one: len(one["loc"]))
        field = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))
        raise TokenizerError(
            f"{path} has a bad {field!r} ({deepest['msg']}); correct it, or download the file again."
        ) from None
