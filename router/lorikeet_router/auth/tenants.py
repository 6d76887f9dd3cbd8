"""Reads the --tenant-keys file. Errors never quote a value from it, since that may be a misplaced key."""

import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorikeet_router.utils.sizes import parse_size

KEY = re.compile(r"[!-~]+")  # what a bearer token can carry

_FIELDS = ("keys", "adapters", "max_concurrent_requests")
_UPLOAD_FIELDS = ("uploads", "upload_quota")  # from version 2 on
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_PREFIX = re.compile(r"[^*,\\\s]([^*,\\]*[^*,\\\s])?\*?|\*")
_EXAMPLE = '[tenants.NAME], with keys = ["KEY"] and adapters = ["PREFIX"]'


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    keys: tuple[str, ...] = field(repr=False)
    adapters: tuple[str, ...]  # the prefixes of the adapter ids that it may use
    max_concurrent_requests: int | None = None
    uploads: tuple[str, ...] = ()  # the prefixes under which it may upload and delete
    upload_quota: int = 0  # the most bytes under those prefixes

    def may_use(self, adapter_id: str) -> bool:
        """Compare the id's text alone. That is safe because every source refuses `..` and its like."""
        return any(_covers(prefix, adapter_id) for prefix in self.adapters)

    def may_upload(self, adapter_id: str) -> bool:
        return any(_covers(prefix, adapter_id) for prefix in self.uploads)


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
    if type(version) is not int or version not in (1, 2):
        raise ValueError(f"{path} must begin with `version = 1` or `version = 2`, which this release reads")
    if document or not (isinstance(tables, dict) and tables):
        raise ValueError(f"after its version, {path} must have only tables of the form {_EXAMPLE}")
    tenants = tuple(_tenant(name, table, version) for name, table in tables.items())
    owners: dict[str, str] = {}
    for tenant in tenants:
        for key in tenant.keys:
            if (owner := owners.setdefault(key, tenant.name)) != tenant.name:
                raise ValueError(f"the tenants {owner} and {tenant.name} share a key; give each its own")
    return tenants


def _tenant(name: str, table: object, version: int) -> Tenant:
    if not (isinstance(table, dict) and _NAME.fullmatch(name)):
        raise ValueError(f"write each tenant as {_EXAMPLE}; NAME has up to 64 letters, digits, _ . and -")
    if version == 1 and not table.keys().isdisjoint(_UPLOAD_FIELDS):
        raise ValueError(f"the tenant {name} may upload only if the file begins with `version = 2`")
    if not table.keys() <= set(known := _FIELDS if version == 1 else _FIELDS + _UPLOAD_FIELDS):
        raise ValueError(f"the tenant {name} has a field that is not one of {', '.join(known)}")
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
    tenant = Tenant(name, tuple(keys), tuple(adapters), limit)
    return tenant if table.keys().isdisjoint(_UPLOAD_FIELDS) else _with_uploads(tenant, table)


def _with_uploads(tenant: Tenant, table: dict[str, object]) -> Tenant:
    def is_own(prefix: str) -> bool:
        """Whether it is a path in the upload root, and the tenant may use all that it covers."""
        return "//" not in f"/{prefix}" and tenant.may_use(
            prefix if prefix.endswith("*") else prefix.rstrip("/")
        )

    uploads, quota = map(table.get, _UPLOAD_FIELDS)
    if not (isinstance(uploads, list) and all(_is_prefix(one) and is_own(one) for one in uploads)):
        raise ValueError(f'the tenant {tenant.name} needs uploads = ["PREFIX", ...], within its adapters')
    with suppress(ValueError):
        return replace(tenant, uploads=tuple(uploads), upload_quota=parse_size(str(quota)))
    raise ValueError(f'the tenant {tenant.name} needs a size for its uploads, as in upload_quota = "2GiB"')


def _fits(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(pattern.fullmatch(value))


def _is_prefix(value: object) -> bool:
    """Whether it is a valid prefix. `./` and `/` are not: any local adapter's id can start with them."""
    parts = str(value).rstrip("*").split("/")
    return _fits(_PREFIX, value) and (value == "*" or (any(parts) and {".", ".."}.isdisjoint(parts)))
