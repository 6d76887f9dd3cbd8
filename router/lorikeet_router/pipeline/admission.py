"""Admission control: how many prompts and how many bytes of bodies the server and each tenant hold."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import AuthConfig, ServerConfig
from lorikeet_router.errors import InvalidRequestError, OverloadedError

STALL_SECONDS = 60.0  # how long a client may keep its place without sending or reading
_LARGE_BODIES = 128  # the budget of bytes holds this many bodies of --payload-limit
_FREE_BYTES = 64 << 10  # not counted in any body, so that large bodies never shut out ordinary ones
# A tenant may hold this many times what it leaves free. One busy tenant then gets three quarters of a
# budget, several converge on equal shares, and a newcomer always finds room.
_HELD_PER_FREE = 3


class _Budget:
    """An amount that all callers draw on, with what each tenant holds of it."""

    def __init__(self, total: int) -> None:
        self.free = total
        self.held: Counter[str] = Counter()

    def exceeds_share(self, tenant: str, amount: int) -> bool:
        held = self.held[tenant]
        return held > 0 and held + amount > _HELD_PER_FREE * (self.free - amount)

    def take(self, tenant: str, amount: int) -> None:
        self.free -= amount
        self.held[tenant] += amount


class Admission:
    """Counts open prompts and body bytes, and refuses a request that exceeds a limit or a fair share."""

    def __init__(self, config: ServerConfig) -> None:
        self._limit = config.network.max_concurrent_requests
        self._prompts = _Budget(self._limit)
        self._bytes = _Budget(_LARGE_BODIES * config.network.payload_limit)
        self._open_requests: Counter[str] = Counter()
        self.set_callers(config.auth)

    def set_callers(self, auth: AuthConfig) -> None:
        """Turn fair shares on if there are several tenants, counting the API keys together as one."""
        self._is_shared = len(auth.tenant_keys) + bool(auth.api_key) > 1

    def require_room(self, caller: Caller, count: int = 1) -> None:
        """Refuse `count` more prompts unless the server and the caller's tenant have room for them."""
        name, cap = caller.tenant_name, caller.tenant and caller.tenant.max_concurrent_requests
        limits = [("the server", "--max-concurrent-requests", self._limit, self._prompts.free)]
        if cap:
            limits.append(("this tenant", "its max_concurrent_requests", cap, cap - self._prompts.held[name]))
        for who, setting, limit, _ in limits:
            if count > limit:  # no retry could ever succeed
                raise InvalidRequestError(
                    f"{who} runs at most {limit} prompts at once ({setting}), and got {count}; "
                    "send fewer prompts, or ask for fewer answers to each"
                )
        for who, setting, limit, free in limits:
            if count > free:
                raise OverloadedError(f"{who} takes {limit} requests at once ({setting}); try again shortly")
        # A tenant's own limit is the operator's choice of its share.
        if name and not cap and self._is_shared and self._prompts.exceeds_share(name, count):
            raise OverloadedError(
                f"this tenant has its share of the server's {self._limit} requests "
                "(--max-concurrent-requests); try again shortly"
            )

    @contextmanager
    def prompts(self, caller: Caller, count: int) -> Iterator[None]:
        self.require_room(caller, count)
        self._prompts.take(caller.tenant_name, count)
        try:
            yield
        finally:
            self._prompts.take(caller.tenant_name, -count)

    @contextmanager
    def request(self, caller: Caller) -> Iterator[Callable[[int], None]]:
        """Charge a request to its tenant, from the first byte of its body to the last of its reply.

        Yields a function to call with the body's size so far: a stated length costs its sender nothing.
        """
        name, held = caller.tenant_name, 0
        if caller.tenant is not None:
            limit = caller.tenant.max_concurrent_requests or self._limit
            if self._open_requests[name] >= limit:
                raise OverloadedError(
                    f"this tenant takes {limit} requests at once (its max_concurrent_requests), unfinished "
                    "uploads and unread replies included; try again shortly"
                )

        def has_grown(size: int) -> None:
            nonlocal held
            if not (more := max(0, size - _FREE_BYTES) - held):
                return
            if more > self._bytes.free:
                raise OverloadedError("the server holds too many large requests; try again shortly")
            if name and self._is_shared and self._bytes.exceeds_share(name, more):
                raise OverloadedError("this tenant holds too many large requests; try again shortly")
            self._bytes.take(name, more)
            held += more

        self._open_requests[name] += 1
        try:
            yield has_grown
        finally:
            self._open_requests[name] -= 1
            self._bytes.take(name, -held)
