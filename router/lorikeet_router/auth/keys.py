"""From a bearer token to who is calling, and what they may do."""

import hashlib
from dataclasses import dataclass, field, replace

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import ForbiddenError


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant | None = None  # None: not confined
    is_admin: bool = False  # may load and unload
    hub_token: str = field(default="", repr=False)  # the bearer, where that isn't a key
    default_adapter: str | None = None  # it answers the requests that name none, so every tenant has it

    @property
    def tenant_name(self) -> str:
        return "" if self.tenant is None else self.tenant.name

    def may_use(self, adapter_id: str) -> bool:
        return self.tenant is None or adapter_id == self.default_adapter or self.tenant.may_use(adapter_id)

    def require_use(self, name: AdapterName | BlendName) -> None:
        """Before any source is asked, so that a refusal doesn't tell whether the adapter exists."""
        for member in name.members if isinstance(name, BlendName) else (name,):
            if not self.may_use(member.id):
                assert self.tenant is not None
                own = ", ".join(self.tenant.adapters) or "the base model"
                raise ForbiddenError(f"this key doesn't open the adapter {member.id[:200]!r}; it opens {own}")

    def require_admin(self) -> None:
        if not self.is_admin:
            raise ForbiddenError("loading and unloading take the server's admin key; send it as the bearer")


class Keys:
    def __init__(self, config: RouterConfig) -> None:
        self.are_required = config.needs_keys
        self._usual = Caller(is_admin=config.admin_key is None)
        callers = {
            key: Caller(tenant, default_adapter=config.default_adapter)
            for tenant in config.tenants
            for key in tenant.keys
        }
        if config.api_key is not None:
            callers[config.api_key] = self._usual
        if config.admin_key is not None:
            callers[config.admin_key] = Caller(is_admin=True)
        self._callers = {_hashed(key): caller for key, caller in callers.items()}

    def caller(self, authorization: str) -> Caller | None:
        """By the value of the header. None if the server wants a key, and this isn't one."""
        scheme, _, token = authorization.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if known := self._callers.get(_hashed(token)):
            return known
        return None if self.are_required else replace(self._usual, hub_token=token)


def _hashed(key: str) -> bytes:
    """The time of a look-up then says nothing about how much of a key was right."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
