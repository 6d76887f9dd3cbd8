"""The timing rules for sharing the batch and the adapter pool by preemption.

A request that has waited for PATIENCE may preempt running requests, but only those that have had their time
slice. A slice starts when a request computes something new, so every request makes progress between two
preemptions, however long its recomputation takes. All times are in seconds.
"""

import math

# Preemption costs a recomputation and perhaps a reload, so it isn't used for a wait that soon ends by itself.
PATIENCE = 2.0
TIME_SLICE = 2.0
# Victims are chosen at most this often. That limits the churn, and the time spent on walking the queues.
REVIEW_INTERVAL = 0.25


def slice_end(admitted_at: float, now: float) -> float:
    """When a request that has just caught up may be preempted. At most half its time goes to recomputing."""
    return now + max(TIME_SLICE, now - admitted_at)


class PreemptionHistory:
    """Remembers when each tenant last preempted other tenants."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def last(self, tenant: str) -> float:
        return self._last.get(tenant, -math.inf)

    def record(self, tenant: str, now: float) -> None:
        self._last[tenant] = now

    def allows(self, tenant: str, overdue_at: float, displaced_tenants: int, now: float) -> bool:
        """Whether an overdue request has waited long enough to displace that many other tenants.

        It waits PATIENCE for each. Otherwise one huge request would stop all the others for half the time.
        """
        since = max(overdue_at - PATIENCE, self.last(tenant))
        return displaced_tenants <= 1 or now - since >= displaced_tenants * PATIENCE
