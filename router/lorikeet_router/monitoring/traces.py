"""Exports a trace of each request to an OpenTelemetry collector. Imported only with --otlp-endpoint.

A request's spans are made from its timings once it has ended, so tracing adds no work per token.
"""

import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lorikeet_router.config import VERSION, MonitoringConfig
from lorikeet_router.pipeline.context import RequestContext

_EXPORT_SECONDS = 2  # a collector that is down must not hold up the exit
_CONVENTIONS = {  # OpenTelemetry's names for fields of the log
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


class Tracer:
    def __init__(self, config: MonitoringConfig) -> None:
        service = {"service.name": config.otlp_service_name, "service.version": VERSION}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(config.otlp_endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("lorikeet", VERSION)

    def trace(
        self, record: RequestContext, model_id: str, facts: Mapping[str, str | int], ended_at: float
    ) -> str:
        """Export a finished request's spans, and return the trace's id."""
        epoch = time.time() - time.perf_counter()

        def nanoseconds(at: float) -> int:
            return round((epoch + at) * 1e9)

        attributes = {_CONVENTIONS.get(name, f"lorikeet.{name}"): value for name, value in facts.items()}
        request = self._tracer.start_span(
            record.route,
            TraceContextTextMapPropagator().extract({"traceparent": record.traceparent}),
            SpanKind.SERVER,
            attributes | {"gen_ai.request.model": model_id},
            start_time=nanoseconds(record.arrived_at),
        )
        if request.is_recording() and (timings := record.timings):
            within, at = set_span_in_context(request), record.admitted_at
            for name, seconds in (
                ("prepare", timings.preparation),
                ("queue", timings.queue),
                ("prefill", timings.first_token),
                ("decode", timings.inference - timings.first_token),
            ):
                self._tracer.start_span(name, within, start_time=nanoseconds(at)).end(
                    nanoseconds(at + seconds)
                )
                at += seconds
        if record.is_our_fault:
            request.set_status(StatusCode.ERROR)
        request.end(nanoseconds(ended_at))
        return format_trace_id(request.get_span_context().trace_id)

    def close(self) -> None:
        """Send the spans that are still queued, and wait for that."""
        self._provider.shutdown()
