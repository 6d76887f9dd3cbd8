"""The counters and histograms behind /metrics. They are updated per step or request, never per token."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from lorikeet_router.adapters.adapter import ResolvedAdapter
from lorikeet_router.engine.interface import Observer, StepReport
from lorikeet_router.monitoring.exposition import Histogram, labels
from lorikeet_router.pipeline.context import CAUSES, RequestContext

MOST_ADAPTER_LABELS = 256
_IDLE_SECONDS = 3600  # an adapter that is idle this long may lose its label to another

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]  # LoRAX's buckets
_TOKENS = [2**power for power in range(18)]
_SEQUENCES = [2**power for power in range(11)]
_PREFILL, _DECODE = labels(method="prefill"), labels(method="decode")
_OTHER = labels(adapter="(other)")


class EngineCounts(Observer):
    """Totals of one engine's work."""

    def __init__(self) -> None:
        self.steps = {_PREFILL: 0, _DECODE: 0}
        self.step_seconds = {_PREFILL: Histogram(_SECONDS), _DECODE: Histogram(_SECONDS)}
        self.step_sequences = Histogram(_SEQUENCES)
        self.step_tokens = {_PREFILL: 0, _DECODE: 0}
        self.load_seconds = Histogram(_SECONDS)
        self.unloads = self.preemptions = self.drafted = self.accepted = self.restarts = 0

    def step_done(self, report: StepReport) -> None:
        method = _PREFILL if report.prefill_tokens else _DECODE
        self.steps[method] += 1
        self.step_seconds[method].observe(report.seconds)
        self.step_sequences.observe(report.sequences)
        self.step_tokens[_PREFILL] += report.prefill_tokens
        self.step_tokens[_DECODE] += report.decode_tokens

    def preempted(self, sequences: int) -> None:
        self.preemptions += sequences

    def drafts_checked(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted

    def adapter_loaded(self, seconds: float) -> None:
        self.load_seconds.observe(seconds)

    def adapter_unloaded(self) -> None:
        self.unloads += 1

    def shard_restarted(self) -> None:
        self.restarts += 1


@dataclass(slots=True)
class Usage:
    """The totals of one adapter or one tenant."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    last_at: float = 0.0
    tenant: str = ""  # for an adapter: the tenant whose request created the label

    def add(self, record: RequestContext, now: float) -> None:
        self.requests += 1
        self.prompt_tokens += record.prompt_tokens
        self.generated_tokens += record.generated_tokens
        self.last_at = now


class RequestCounts:
    """Totals of the requests that have ended."""

    def __init__(self) -> None:
        self.succeeded = self.cached_tokens = 0
        self.failed = Counter(dict.fromkeys(CAUSES, 0))  # a rate needs a series before its first event
        self.seconds = Histogram(_SECONDS)
        self.preparation_seconds = Histogram(_SECONDS)
        self.queue_seconds = Histogram(_SECONDS)
        self.inference_seconds = Histogram(_SECONDS)
        self.token_seconds = Histogram(_SECONDS)
        self.first_token_seconds = Histogram(_SECONDS)
        self.prompt_tokens = Histogram(_TOKENS)
        self.generated_tokens = Histogram(_TOKENS)
        self.max_new_tokens = Histogram(_TOKENS)
        self.by_adapter: OrderedDict[str, Usage] = OrderedDict()  # by label, least recently used first
        self.by_tenant: dict[str, Usage] = {}

    def add(self, record: RequestContext, now: float) -> None:
        if record.cause is None:
            self.succeeded += 1
            self._time(record)
        else:
            self.failed[record.cause] += 1
        if record.prompt_tokens:  # work was done, even if the caller didn't stay for all of it
            self.cached_tokens += record.cached_tokens
            self._usage_of(record.adapter, record.caller.tenant_name, now).add(record, now)
            if tenant := record.caller.tenant_name:
                self.by_tenant.setdefault(labels(tenant=tenant), Usage()).add(record, now)

    def _time(self, record: RequestContext) -> None:
        for generation in record.started:
            timings = generation.timings
            self.seconds.observe(timings.total)
            self.preparation_seconds.observe(timings.preparation)
            self.queue_seconds.observe(timings.queue)
            self.inference_seconds.observe(timings.inference)
            self.token_seconds.observe(timings.inference / generation.generated_tokens)
            self.first_token_seconds.observe(timings.preparation + timings.queue + timings.first_token)
            self.prompt_tokens.observe(len(generation.prompt))
            self.generated_tokens.observe(generation.generated_tokens)
            self.max_new_tokens.observe(generation.max_new_tokens)

    def _usage_of(self, adapter: ResolvedAdapter | None, tenant: str, now: float) -> Usage:
        usages, labelled = self.by_adapter, labels(adapter=_shown_as(adapter))
        is_full = len(usages) - (_OTHER in usages) >= MOST_ADAPTER_LABELS
        if labelled not in usages and is_full and not self._free_a_label(tenant, now):
            labelled = _OTHER
        usage = usages.setdefault(labelled, Usage(tenant=tenant))
        usages.move_to_end(labelled)
        return usage

    def _free_a_label(self, tenant: str, now: float) -> bool:
        """Drop a label that has long been idle, or else one of the tenant with the most. False if none."""
        named = [(labelled, usage) for labelled, usage in self.by_adapter.items() if labelled != _OTHER]
        dropped, idlest = named[0]
        if now - idlest.last_at <= _IDLE_SECONDS:
            counts = Counter(usage.tenant for _, usage in named)
            ((richest, most),) = counts.most_common(1)
            if most <= counts[tenant] + 1:
                return False
            dropped = next(labelled for labelled, usage in named if usage.tenant == richest)
        del self.by_adapter[dropped]
        return True


def _shown_as(adapter: ResolvedAdapter | None) -> str:
    if adapter is None:
        return "(base)"
    if adapter.private:  # --prometheus-port takes no key
        return "(private)"
    return "(blend)" if adapter.members else adapter.id
