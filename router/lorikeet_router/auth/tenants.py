"""Reads the --tenant-keys file. Errors never quote a value from it, since that may be a misplaced key."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

KEY = re.compile(r"[!-~]+")  # what a bearer token can carry

_VERSION = 1
_FIELDS = ("keys", "adapters", "max_concurrent_requests")
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_PREFIX = re.compile(r"[^*,\\\s]([^*,\\]*[^*,\\\s])?\*?|\*")
_EXAMPLE = '[tenants.NAME], with keys = ["KEY"] and adapters = ["PREFIX"]'


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    keys: tuple[str, ...] = field(repr=False)
    adapters: tuple[str, ...]  # the prefixes of the adapter ids that it may use
    max_concurrent_requests: int | None = None

    def may_use(self, adapter_id: str) -> bool:
        """Compare the id's text alone. That is safe because every source refuses `..` and its like."""
        return any(_covers(prefix, adapter_id) for prefix in self.adapters)


def _covers(prefix: str, adapter_id: str) -> bool:
    if prefix.endswith("*"):
        return adapter_id.startswith(prefix[:-1])
    whole = prefix.rstrip("/")  # "acme" must not open "acme-labs"
    return adapter_id == whole or adapter_id.startswith(f"{whole}/")


def read_tenants(path: Path) -> tuple[Tenant, ...]:
    """Parse the file, or raise a ValueError that names the mistake."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"{path} can't be read ({error.strerror})") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        where = "".join(re.findall(r" \(at [^()]*\)$", str(error)))
        raise ValueError(f"{path} is not valid TOML, or says something twice{where}") from None

    version, tables = document.pop("version", None), document.pop("tenants", None)
    if type(version) is not int or version != _VERSION:
        raise ValueError(f"{path} must begin with `version = {_VERSION}`, the one that this release reads")
    if document or not (isinstance(tables, dict) and tables):
        raise ValueError(f"after its version, {path} must have only tables of the form {_EXAMPLE}")
    tenants = tuple(_tenant(name, table) for name, table in tables.items())
    owners: dict[str, str] = {}
    for tenant in tenants:
        for key in tenant.keys:
            if (owner := owners.setdefault(key, tenant.name)) != tenant.name:
                raise ValueError(f"the tenants {owner} and {tenant.name} share a key; give each its own")
    return tenants


def _tenant(name: str, table: object) -> Tenant:
    if not (isinstance(table, dict) and _NAME.fullmatch(name)):
        raise ValueError(f"write each tenant as {_EXAMPLE}; NAME has up to 64 letters, digits, _ . and -")
    if not table.keys() <= set(_FIELDS):
        raise ValueError(f"the tenant {name} has a field that is not one of {', '.join(_FIELDS)}")
    keys, adapters, limit = map(table.get, _FIELDS)
    if not (keys and isinstance(keys, list) and all(_fits(KEY, key) for key in keys)):
        raise ValueError(f'the tenant {name} needs keys = ["KEY", ...], in visible ASCII without spaces')
    if not (isinstance(adapters, list) and all(map(_is_prefix, adapters))):
        raise ValueError(
            f'the tenant {name} needs adapters = ["PREFIX", ...], or [] for the base model alone; '
            "a prefix may end with *, and has no comma, backslash, outer space, or part that is only dots"
        )
    if not (limit is None or (type(limit) is int and limit > 0)):
        raise ValueError(f"max_concurrent_requests of the tenant {name} must be a whole number above 0")
    return Tenant(name, tuple(keys), tuple(adapters), limit)


def _fits(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(pattern.fullmatch(value))


def _is_prefix(value: object) -> bool:
    """Whether it is a valid prefix. `./` and `/` are not: any local adapter's id can start with them."""
    parts = str(value).rstrip("*").split("/")
    return _fits(_PREFIX, value) and (value == "*" or (any(parts) and {".", ".."}.isdisjoint(parts)))
