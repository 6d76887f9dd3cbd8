"""A chat template, together with the named tokens that it is rendered with."""

from collections.abc import Mapping
from dataclasses import dataclass

from jinja2 import TemplateSyntaxError

from lorikeet_router.text.config import TokenizerError
from lorikeet_router.text.sandbox import ENVIRONMENT


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # `bos_token` and the like


def check_given_template(source: str) -> str:
    """Check the syntax of --chat-template. A model's own broken template fails only its chat requests."""
    try:
        ENVIRONMENT.parse(source)
    except TemplateSyntaxError as error:
        raise TokenizerError(
            f"--chat-template is not valid Jinja (line {error.lineno}: {error.message}); correct it."
        ) from error
    return source
