"""A real server with tenants, its port for metrics, its JSON log, and a collector of traces."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from ..support.server import PATIENCE, completion, launch, wait_until

TENANTS = """version = 1
tenants.acme = { keys = ["acmes-key"], adapters = ["a"] }
tenants.zed = { keys = ["zeds-key"], adapters = ["a"] }
"""
PROMPT = list(range(300, 340))
TRACE, PARENT, UNSAMPLED = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331", "1" * 32


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context):
        self.batches += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(None)


def attributes(pairs):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in pairs}


def test_tenants_metrics_logs_and_traces(toy, toy_adapters, collector, tmp_path):
    (tmp_path / "tenants").write_text(TENANTS)
    flags = ["--model-id", toy, "--adapter-root", toy_adapters, "--tenant-keys", tmp_path / "tenants"]
    flags += ["--json-output", "--prometheus-port", 0, "--otlp-endpoint", collector.address]
    with (
        launch(*flags, env={"ADMIN_KEY": "admins-key", "no_grpc_proxy": "127.0.0.1"}) as server,
        httpx.Client(trust_env=False, timeout=PATIENCE) as http,
    ):
        url, page = (server.wait_for(f'{words} on (http://[^"]+)"')[1] for words in ("Ready", "Metrics"))
        metric = partial(_metric, http, page)

        def cached_tokens(key, **headers):
            headers["authorization"] = f"Bearer {key}"
            reply = http.post(f"{url}/v1/completions", json=completion(PROMPT, "a"), headers=headers)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached_tokens("acmes-key", traceparent=f"00-{TRACE}-{PARENT}-01") == 0
        assert cached_tokens("acmes-key", traceparent=f"00-{UNSAMPLED}-{PARENT}-00") == 32
        assert cached_tokens("zeds-key", traceparent="junk") == 0

        assert http.get(f"{url}/metrics").status_code == 401
        assert http.get(page.replace("/metrics", "/info")).status_code == 404
        assert metric("lorikeet_tenant_generated_tokens_total") == {("acme",): 32, ("zed",): 16}
        assert metric("lorikeet_step_tokens_total")[("prefill",)] == 3 * 40 - 32
        assert (
            metric("lorikeet_adapter_load_seconds_count") == metric("lorikeet_adapters_resident") == {(): 1}
        )
        assert [running for _, running, _ in metric("vllm:lora_requests_info")] == ["a"]
        assert metric("lorikeet_adapter_pool_used_bytes")[()] > 0
        admin = {"authorization": "Bearer admins-key"}
        http.post(f"{url}/unload_lora_adapter", json={"lora_name": "a"}, headers=admin).raise_for_status()
        wait_until(lambda: metric("lorikeet_adapter_unloads_total") == {(): 1})
        assert metric("lorikeet_adapter_pool_used_bytes") == {(): 0}

        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert "s-key" not in server.log
        lines = [json.loads(line) for line in server.log.splitlines()]

    first, *others = [line for line in lines if line["message"] == "POST /v1/completions"]
    assert (len(others), first["trace_id"], first["tenant"], first["prompt_tokens"]) == (2, TRACE, "acme", 40)
    assert attributes(collector.batches[0].resource.attributes)["service.name"] == "lorikeet"
    spans = [span for batch in collector.batches for scope in batch.scope_spans for span in scope.spans]
    traces = {span.trace_id.hex() for span in spans}
    assert UNSAMPLED not in traces and others[1]["trace_id"] in traces and "s-key" not in str(spans)
    *parts, request = [span for span in spans if span.trace_id.hex() == TRACE]
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    expected = {"lorikeet.request_id": first["request_id"], "gen_ai.usage.output_tokens": 16}
    assert attributes(request.attributes).items() > expected.items()
    assert [part.name for part in parts] == ["prepare", "queue", "prefill", "decode"]
    assert {part.parent_span_id for part in parts} == {request.span_id}
    edges = [at for part in parts for at in (part.start_time_unix_nano, part.end_time_unix_nano)]
    edges = [request.start_time_unix_nano, *edges, request.end_time_unix_nano]
    assert edges == sorted(edges)


def _metric(http, page, name):
    samples = [
        one for family in text_string_to_metric_families(http.get(page).text) for one in family.samples
    ]
    return {tuple(one.labels.values()): one.value for one in samples if one.name == name}
