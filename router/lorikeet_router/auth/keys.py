"""Authentication: finds the caller that a bearer token stands for, and what that caller may do."""

import hashlib
from dataclasses import dataclass, field, replace

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import AuthConfig
from lorikeet_router.errors import ForbiddenError


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request."""

    tenant: Tenant | None = None  # None for a caller who may use every adapter
    is_admin: bool = False  # may load, unload and upload any adapter, and launch models if that is allowed
    hub_token: str = field(default="", repr=False)  # the bearer token, on a server that requires no key
    default_adapter: str | None = None  # every tenant may use it, as it serves requests that name none

    @property
    def tenant_name(self) -> str:
        return "" if self.tenant is None else self.tenant.name

    def may_use(self, adapter_id: str) -> bool:
        return self.tenant is None or adapter_id == self.default_adapter or self.tenant.may_use(adapter_id)

    def require_use(self, name: AdapterName | BlendName) -> None:
        """Raise ForbiddenError. Call it before any lookup, or it would reveal whether the adapter exists."""
        for member in name.members if isinstance(name, BlendName) else (name,):
            if not self.may_use(member.id):
                assert self.tenant is not None
                own = ", ".join(self.tenant.adapters) or "the base model"
                raise ForbiddenError(f"this key doesn't open the adapter {member.id[:200]!r}; it opens {own}")

    def require_admin(self) -> None:
        if not self.is_admin:
            raise ForbiddenError("loading and unloading take the server's admin key; send it as the bearer")

    def require_upload(self, adapter_id: str) -> None:
        if self.tenant is not None and self.tenant.uploads:
            if not self.tenant.may_upload(adapter_id):
                own = ", ".join(self.tenant.uploads)
                raise ForbiddenError(f"this key may not write {adapter_id[:200]!r}; it may write {own}")
        elif not self.is_admin:
            raise ForbiddenError(
                "uploading and deleting take the server's admin key, or a tenant's that has `uploads`"
            )


class Keys:
    """The server's API key, admin key and tenants' keys."""

    def __init__(self, config: AuthConfig) -> None:
        self.update(config)

    def update(self, config: AuthConfig) -> None:
        """Replace all keys. Requests that are already open go on as the callers that they were."""
        self.are_required = config.needs_keys
        self._unconfined = Caller(is_admin=not config.admin_key)
        callers = {key: Caller(tenant) for tenant in config.tenant_keys for key in tenant.keys}
        callers |= dict.fromkeys(config.api_key, self._unconfined)
        callers |= dict.fromkeys(config.admin_key, Caller(is_admin=True))
        self._callers = {_hashed(key): caller for key, caller in callers.items()}

    def caller(self, authorization: str) -> Caller | None:
        """The caller for an Authorization header, or None if a key is required and it has no valid one."""
        scheme, _, token = authorization.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if known := self._callers.get(_hashed(token)):
            return known
        return None if self.are_required else replace(self._unconfined, hub_token=token)


def _hashed(key: str) -> bytes:
    """Keys are looked up by their hash, so that timing doesn't reveal how much of a guess was right."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
