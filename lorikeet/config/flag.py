"""What is said about a setting, and the names and help that follow from it."""

from dataclasses import dataclass, fields, replace
from typing import get_args

from lorikeet.config.values import Kind


@dataclass(frozen=True)
class Flag:
    kind: Kind
    meaning: str
    default: str = ""  # in words, where the field's value doesn't tell
    also: str | None = None  # another spelling
    variable: bool = True
    field: str = ""

    @property
    def spellings(self) -> list[str]:
        return ["--" + self.field.replace("_", "-"), *([self.also] if self.also else [])]

    @property
    def variables(self) -> list[str]:
        return [variable_of(name) for name in self.spellings if self.variable and name.startswith("--")]


def variable_of(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_").upper()


def flags_of(settings: type) -> list[Flag]:
    """Of a dataclass whose fields are `Annotated[..., Flag(...)]`."""
    flags = []
    for field in fields(settings):
        _, flag = get_args(field.type)
        flags.append(replace(flag, field=field.name, default=flag.default or _in_words(field.default)))
    return flags


def _in_words(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
