"""Renders a chat template in a helper process, in the dialect of Jinja that transformers defines.

A template is untrusted code. Jinja's sandbox keeps it from Python's internals, and the helper's limits end it
if it takes too much time or memory.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_OWN_CHARACTERS = 1_000_000  # how much a template may add to what it was given
_CONTENT_LOOP = re.compile(r"\sin\s+\w+(\.content|\[.content.\])")
_PROBE = "PROBE_OF_CONTENT"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Python and Jinja call attributes such as `__html__` without asking the sandbox, so none may be set."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Makes dictionaries, without handing the template the class and its unbound methods."""

    __call__: Callable[..., object] = staticmethod(dict)
    fromkeys: Callable[..., object] = staticmethod(dict.fromkeys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
ENVIRONMENT.filters["tojson"] = _to_json
ENVIRONMENT.globals.update(
    dict=_Dict(),
    namespace=_Namespace,
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
)
_compile = lru_cache(maxsize=64)(ENVIRONMENT.from_string)


def render(source: str, variables: str) -> bytes:
    """Render a template with its variables, which are given as JSON. Return the text as UTF-8."""
    template, values = _compile(source), json.loads(variables)
    if _CONTENT_LOOP.search(source) and _needs_parts(template, values):
        values["messages"] = list(map(_with_parts, values["messages"]))
    text = template.render(values)
    if len(text) > 2 * (len(source) + len(variables)) + _OWN_CHARACTERS:
        raise TemplateError(f"it wrote {len(text)} characters, far more than it was given")
    return text.encode()


def _needs_parts(template: Template, values: dict[str, Any]) -> bool:
    """Whether the template writes a message only if its content is a list of parts.

    Some vision models' templates loop over a string's characters as if they were parts, and write nothing.
    """

    def writes(message: dict[str, Any]) -> bool:
        try:
            return _PROBE in template.render(values | {"messages": [message]})
        except (TemplateError, TypeError):
            return False

    message = {"role": "user", "content": _PROBE}
    return not writes(message) and writes(_with_parts(message))


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
