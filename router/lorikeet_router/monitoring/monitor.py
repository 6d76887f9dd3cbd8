"""Counts, traces and logs each request as it ends."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lorikeet_router.config import ServerConfig
from lorikeet_router.models import Models
from lorikeet_router.monitoring.metrics import Metrics
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.runtime import ModelRuntime

logger = logging.getLogger("lorikeet_router.requests")

_LONGEST_TEXT = 200  # characters of an adapter id in the log


class Monitor:
    def __init__(self, server: ServerConfig, models: Models) -> None:
        self._models = models
        self.metrics = Metrics(models, server.network.max_concurrent_requests)
        self._tracer = None
        if server.monitoring.otlp_endpoint:
            from lorikeet_router.monitoring.traces import Tracer  # its imports would slow every start

            self._tracer = Tracer(server.monitoring)

    @contextmanager
    def watching(self, record: RequestContext) -> Iterator[None]:
        self.metrics.arrived += 1
        try:
            yield
        finally:
            now, facts = time.perf_counter(), _facts(record)
            runtime = self._model_of(record)
            (runtime.requests if runtime else self.metrics.without_model).add(record, now)
            if record.model and self._models.are_several:
                facts["model"] = record.model
            if self._tracer is not None:
                model_id = runtime.config.model.model_id if runtime else record.model
                facts["trace_id"] = self._tracer.trace(record, model_id, facts, now)
            fields = facts | _milliseconds(record, now)
            if record.reason:
                fields["reason"] = record.reason if logger.isEnabledFor(logging.DEBUG) else record.summary
            level = logging.WARNING if record.is_our_fault else logging.INFO
            logger.log(level, "%s", record.route, extra={"fields": fields})

    def _model_of(self, record: RequestContext) -> ModelRuntime | None:
        """A server's only model counts every request, even one that was refused before it named any."""
        models = self._models
        return next((one for one in models if one.name == record.model or not models.are_several), None)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.close()


def _facts(record: RequestContext) -> dict[str, str | int]:
    """The fields of the log line and the span. They never include a prompt, an answer or a credential."""
    finishes = sorted({one.finish for one in record.generations if one.finish})
    facts: dict[str, str | int | None] = {
        "status": record.status,
        "request_id": record.id,
        "error": record.cause,
        "tenant": record.caller.tenant_name or None,
        "adapter": record.adapter_id and record.adapter_id[:_LONGEST_TEXT],
        "adapter_version": record.adapter.ref.version if record.adapter else None,
        "finish": ",".join(finishes) or None,
    }
    if prompt_tokens := record.prompt_tokens:
        facts["prompt_tokens"], facts["cached_tokens"] = prompt_tokens, record.cached_tokens
        facts["generated_tokens"] = record.generated_tokens
    return {name: value for name, value in facts.items() if value is not None}


def _milliseconds(record: RequestContext, now: float) -> dict[str, str | float]:
    seconds = {"total_ms": now - record.arrived_at}
    if timings := record.timings:
        seconds |= {
            "prepare_ms": timings.preparation,
            "queue_ms": timings.queue,
            "prefill_ms": timings.first_token,
            "decode_ms": timings.inference - timings.first_token,
        }
    return {name: round(1000 * value, 1) for name, value in seconds.items()}
