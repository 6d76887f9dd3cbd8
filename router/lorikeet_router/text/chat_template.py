"""Which chat template a model has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateSyntaxError

from lorikeet_router.text.config import TokenizerConfig, TokenizerError, checked, read_json, read_text
from lorikeet_router.text.sandbox import ENVIRONMENT


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # `bos_token` and the like


def check_given_template(source: str) -> str:
    """The operator's mistake stops the start. A model's only fails chats, since it can serve without them."""
    try:
        ENVIRONMENT.parse(source)
    except TemplateSyntaxError as error:
        raise TokenizerError(
            f"--chat-template is not valid Jinja (line {error.lineno}: {error.message}); correct it."
        ) from error
    return source


def template_in_folder(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    path = folder / "chat_template.json"
    return template_in_config(checked(path, TokenizerConfig, read_json(path)))


def template_in_config(config: TokenizerConfig) -> str | None:
    if isinstance(config.chat_template, list):
        return next((one.template for one in config.chat_template if one.name == "default"), None)
    return config.chat_template
