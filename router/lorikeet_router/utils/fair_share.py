"""Shares limited slots, such as threads and helper processes, fairly among tenants."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

# The tenant that the running task works for, or empty for a caller that is no tenant. A transport sets it
# once for each request, and every task that the request starts inherits it.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


class FairSemaphore:
    """A semaphore that gives each free slot to the waiting tenant that holds the fewest.

    Tenants that hold equally many take turns. One tenant holds at most `per_tenant` slots, so that its slow
    work leaves a slot for a newcomer. Callers that are no tenant may use all slots.
    """

    def __init__(self, slots: int, per_tenant: int | None = None) -> None:
        self._free = slots
        self._per_tenant = per_tenant or max(1, slots - 1)
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the tenant served longest ago is first

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        release = await self.acquire()
        try:
            yield
        finally:
            release()

    async def acquire(self) -> Callable[[], None]:
        """Wait for a slot, and return the function that releases it. Call that function once."""
        tenant = current_tenant.get()
        if self._free and not self._waiting and self._may_take(tenant):
            self._take(tenant)
            return partial(self._release, tenant)
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # the slot arrived together with the cancellation
                self._release(tenant)
            elif granted in (queue := self._waiting.get(tenant, deque())):
                queue.remove(granted)
                if not queue:
                    del self._waiting[tenant]
            raise
        return partial(self._release, tenant)

    def _may_take(self, tenant: str) -> bool:
        return not tenant or self._held[tenant] < self._per_tenant

    def _take(self, tenant: str) -> None:
        self._free -= 1
        self._held[tenant] += 1

    def _release(self, tenant: str) -> None:
        self._free += 1
        self._held[tenant] -= 1
        self._grant()

    def _grant(self) -> None:
        while self._free:
            eligible = list(filter(self._may_take, self._waiting))
            if not eligible:
                return
            tenant = min(eligible, key=self._held.__getitem__)
            queue = self._waiting.pop(tenant)
            granted = queue.popleft()
            if queue:
                self._waiting[tenant] = queue
            if not granted.cancelled():
                self._take(tenant)
                granted.set_result(None)
