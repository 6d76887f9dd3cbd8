"""How much the server takes on at once: prompts, in all and for each tenant, and bytes of bodies."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError, OverloadedError
from lorikeet_router.keys import Caller

RETRY_SECONDS = 1  # what a refusal for overload asks for
STALL_SECONDS = 60.0  # for which a client may keep its place without sending or reading

_LARGE_BODIES = 128  # of the greatest size, at once
_FREE_BYTES = 64 << 10  # of each body, so that large ones never shut out the usual ones


class Admission:
    def __init__(self, config: RouterConfig) -> None:
        self._limit = config.max_concurrent_requests
        self._prompts = 0
        self._of_tenant: Counter[str] = Counter()
        self._spare_bytes = _LARGE_BODIES * config.payload_limit

    def require_room(self, caller: Caller, count: int = 1) -> None:
        limits = [("the server", self._limit, self._prompts)]
        if (tenant := caller.tenant) and tenant.max_concurrent_requests:
            limits.append(("this tenant", tenant.max_concurrent_requests, self._of_tenant[tenant.name]))
        for who, limit, _ in limits:
            if count > limit:  # no retry could ever succeed
                raise InvalidRequestError(f"{who} runs at most {limit} prompts at once, and got {count}")
        for who, limit, taken in limits:
            if taken + count > limit:
                raise OverloadedError(f"{who} takes {limit} requests at once; try again shortly")

    @contextmanager
    def prompts(self, caller: Caller, count: int) -> Iterator[None]:
        self.require_room(caller, count)
        self._prompts += count
        self._of_tenant[caller.tenant_name] += count
        try:
            yield
        finally:
            self._prompts -= count
            self._of_tenant[caller.tenant_name] -= count

    @contextmanager
    def body(self) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the size so far: a stated length costs its sender nothing."""
        held = 0

        def has_grown(size: int) -> None:
            nonlocal held
            more = max(0, size - _FREE_BYTES) - held
            if more > self._spare_bytes:
                raise OverloadedError("the server holds too many large requests; try again shortly")
            self._spare_bytes -= more
            held += more

        try:
            yield has_grown
        finally:
            self._spare_bytes += held
