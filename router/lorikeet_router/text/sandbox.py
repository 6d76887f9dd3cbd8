"""The process that renders chat templates, in the dialect of Jinja that transformers defines.

It reads one JSON line for each conversation, and answers with one. A template is a stranger's code: Jinja's
sandbox keeps it from Python's insides, and the system ends this process if it takes too long.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError, UndefinedError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_MEMORY_BYTES = 1 << 30
_OWN_CHARACTERS = 1_000_000  # how much a template may add to what it was given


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


def _answer(line: bytes) -> bytes:
    try:
        source, variables = json.loads(line)
        text = _compile(source).render(variables)
        if len(text) > 2 * len(line) + _OWN_CHARACTERS:
            raise TemplateError(f"it wrote {len(text)} characters, far more than it was given")
        return json.dumps({"text": text}, ensure_ascii=False).encode()
    except Exception as error:  # a template can raise whatever Python can
        kind = "undefined" if isinstance(error, UndefinedError) else "error"
        return json.dumps({kind: str(error)[:500] or type(error).__name__}).encode()


def _serve(seconds: float) -> None:
    if sys.platform == "linux":  # macOS refuses this limit
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or ceiling > _MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, ceiling))
    for line in sys.stdin.buffer:
        # CPU time, so that a busy machine fails nobody. The signal ends the process even inside C code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        sys.stdout.buffer.write(_answer(line) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
