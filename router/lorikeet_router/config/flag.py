"""Declares a field of a config section as a flag, from which the parser and --help are made."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any


@dataclass(frozen=True)
class Kind:
    """The kind of value that a flag takes."""

    placeholder: str  # stands for the value in --help; empty for a switch, which takes none
    parse: Callable[[str], Any]  # raises ValueError, whose message follows the flag's name
    repeats: bool = False  # if so, `parse` returns tuples, and those of each occurrence are joined
    nargs: str | None = None  # as in argparse


@dataclass(frozen=True)
class Flag:
    kind: Kind
    help: str
    shown_default: str
    also: str | None  # a second spelling
    has_variable: bool
    field: str = ""

    @property
    def spellings(self) -> list[str]:
        return ["--" + self.field.replace("_", "-"), *([self.also] if self.also else [])]

    @property
    def variables(self) -> list[str]:
        return [variable_of(name) for name in self.spellings if self.has_variable and name.startswith("--")]


def flag(
    default: object,
    kind: Kind,
    help_text: str,
    shown_default: str = "",
    *,
    also: str | None = None,
    has_variable: bool = True,
    secret: bool = False,
) -> Any:
    """A dataclass field that the flag of the same name sets. `shown_default` puts the default in words."""
    if not shown_default and default is not None:
        shown_default = ",".join(default) if isinstance(default, tuple) else str(default)
        shown_default = shown_default.lower() if isinstance(default, bool) else shown_default
    declared = Flag(kind, help_text, shown_default, also, has_variable)
    return field(default=default, repr=not secret, metadata={"flag": declared})


def flags_of(section: type) -> list[Flag]:
    return [replace(each.metadata["flag"], field=each.name) for each in fields(section) if each.metadata]


def variable_of(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_").upper()
