"""The gRPC service on the fake engine, beside the REST routes that it mirrors."""

import asyncio
import json
import logging
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from starlette.testclient import TestClient

from lorikeet_proto import inference_pb2 as messages
from lorikeet_proto.inference_pb2_grpc import InferenceStub
from lorikeet_router.api.admin.adapters import AdapterCard
from lorikeet_router.api.fields.adapter import MergedAdapters
from lorikeet_router.api.grpc.server import RpcServer
from lorikeet_router.api.tgi.body import Parameters
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.errors import AdapterError, GenerationError
from tests.support.fake_engine import STALL
from tests.support.http_app import events, wait_until
from tests.support.live_app import make_app
from tests.support.tiny_tokenizers import END

Code = grpc.StatusCode


@pytest.fixture
def start(tmp_path, engine, tokenizer, pirate, caplog):
    """Serves both protocols from one event loop, as the launcher does."""
    with ExitStack() as stack:

        def start(**changes):
            app = make_app(tmp_path, engine, tokenizer, **changes)
            rest, closing = stack.enter_context(TestClient(app)), asyncio.Event()

            async def listen(port=0):
                server = RpcServer(app.state.server, port, grace_seconds=0.1)
                return server, await server.start("127.0.0.1")

            def close():
                rest.portal.call(closing.set)
                serving.result(30)

            server, address = rest.portal.call(listen)
            serving = rest.portal.start_task_soon(server.serve_until, closing)
            stack.callback(close)
            channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
            return SimpleNamespace(
                rest=rest,
                stub=InferenceStub(channel),
                channel=channel,
                address=address,
                listen=listen,
                close=close,
            )

        yield start
    others = [one for one in caplog.get_records("call") if one.name != "lorikeet_router.requests"]
    assert [one for one in others if one.levelno >= logging.WARNING] == []


def generate(stub, inputs="the fox", **parameters):
    return stub.Generate(messages.GenerateRequest(inputs=inputs, parameters=parameters))


def stream(stub, **parameters):
    return stub.GenerateStream(messages.GenerateStreamRequest(inputs="the fox", parameters=parameters))


@contextmanager
def fails(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() == code and words in caught.value.details()


def assert_mirrors(message, document):
    """Every field of the JSON document is in the message, with the same value."""
    if isinstance(document, dict):
        for name, value in document.items():
            if value is None:
                assert not message.HasField(name)
            else:
                assert_mirrors(getattr(message, name), value)
    elif isinstance(document, list):
        for part, item in zip(getattr(message, "tokens", message), document, strict=True):
            assert_mirrors(part, item)
    else:
        assert message == document


def test_the_messages_have_the_fields_of_the_bodies():
    def fields(message):
        return set(message.DESCRIPTOR.fields_by_name)

    synonyms = {"ignore_eos", "structured_outputs"}
    synonyms |= {"guided_json", "guided_regex", "guided_choice", "guided_grammar"}
    assert fields(messages.Parameters) == Parameters.model_fields.keys() - synonyms
    assert fields(messages.MergedAdapters) == MergedAdapters.model_fields.keys()
    assert fields(messages.Adapter) == AdapterCard.__annotations__.keys()


def test_a_call_makes_the_job_and_gives_the_answer_that_rest_does(start, engine, tokenizer):
    server, engine.script = start(), tokenizer.encode(f"hello 世界 again{END}")
    parameters = {"adapter_id": "pirate", "temperature": 0.1, "top_k": 7, "top_p": 0.9, "typical_p": 0.8}
    parameters |= {"seed": 2**64 - 1, "watermark": True, "stop": ["aga"], "frequency_penalty": -0.3}
    parameters |= {"top_n_tokens": 2, "return_k_alternatives": 1, "return_full_text": True, "truncate": 2}
    body = {"inputs": "the lazy dog", "parameters": parameters}

    streamed = server.stub.GenerateStream(messages.GenerateStreamRequest(**body))
    assert_mirrors(list(streamed), events(server.rest.post("/generate_stream", json=body)))
    parameters["decoder_input_details"] = True
    result, call = server.stub.Generate.with_call(messages.GenerateRequest(**body))
    assert_mirrors(result, server.rest.post("/generate", json=body).json())
    assert result.generated_text == "the lazy doghello 世界 aga"
    assert (engine.jobs[0], engine.jobs[2]) == (engine.jobs[1], engine.jobs[3])
    assert dict(streamed.initial_metadata())["x-adapter-id"] == "pirate"
    assert dict(call.initial_metadata())["x-generated-tokens"] == "3"


def test_zero_is_not_taken_for_unset(start, engine):
    stub = start().stub
    generate(stub, do_sample=True, temperature=0)
    assert generate(stub, do_sample=True, seed=0, details=True).details.HasField("seed")
    assert [(job.sampling.temperature, job.sampling.seed == 0) for job in engine.jobs] == [
        (0, False),
        (1, True),
    ]
    with fails(Code.INVALID_ARGUMENT, "`parameters.max_new_tokens`"):
        generate(stub, max_new_tokens=0)


def test_best_of_and_blends(start, engine):
    blend = {"ids": ["pirate", "pirate"], "weights": [0.1, 0], "merge_strategy": "cat"}
    result = generate(
        start().stub, best_of=2, top_k=3, top_n_tokens=2, max_new_tokens=1, merged_adapters=blend
    )
    (loser,) = result.details.best_of_sequences
    assert len(loser.top_tokens[0].tokens) == 2
    assert engine.jobs[1].adapter.blend.weights == (0.1, 0)


def test_a_format_is_text_and_constrains_the_answer(start):
    stub = start().stub
    schema = (
        '{"properties": {"z": {"const": 1}, "a": {"const": 2}}, "required": ["z", "a"], "type": "object", '
    )
    schema += '"additionalProperties": false}'
    answer = generate(stub, response_format={"type": "json_object", "schema": schema}).generated_text
    assert list(json.loads(answer).items()) == [("z", 1), ("a", 2)]
    assert generate(stub, grammar={"type": "regex", "value": "(ab){3}"}).generated_text == "ababab"
    with fails(Code.INVALID_ARGUMENT):
        generate(stub, grammar={"type": "regex", "value": "("})


def test_tokens_info_and_adapters(start):
    server = start()
    generate(server.stub, adapter_id="pirate")
    tokens = server.stub.Tokenize(messages.TokenizeRequest(inputs="héllo 🦜")).tokens
    assert_mirrors(tokens, server.rest.post("/tokenize", json={"inputs": "héllo 🦜"}).json())
    listing = server.stub.ListAdapters(messages.ListAdaptersRequest())
    assert_mirrors(listing, server.rest.get("/adapters").json())
    assert [adapter.id for adapter in listing.adapters] == ["pirate"]
    generate(server.stub, merged_adapters={"ids": ["pirate"], "weights": [2], "merge_strategy": "cat"})
    narrow = server.stub.ListAdapters(messages.ListAdaptersRequest(prefix="pir", limit=0))
    assert (len(listing.available) > 0, len(narrow.available), narrow.truncated) == (True, 0, True)
    assert narrow.adapters[-1].merged_adapters.weights == [2]
    info = server.stub.Info(messages.InfoRequest())
    assert (info.model_id, info.max_total_tokens, info.HasField("model_sha")) == ("org/base", 64, False)


def test_statuses(start, engine):
    stub = start().stub
    for code, words, parameters in [
        (Code.INVALID_ARGUMENT, "`inputs` is required", {"inputs": ""}),
        (Code.INVALID_ARGUMENT, "temperature", {"temperature": float("nan")}),
        (Code.INVALID_ARGUMENT, "at most 50 tokens", {"inputs": "a " * 60}),
        (Code.NOT_FOUND, "nobody", {"adapter_id": "nobody"}),
        (Code.NOT_FOUND, "🦜", {"adapter_id": "🦜" * 1000}),
        (Code.RESOURCE_EXHAUSTED, "100000", {"inputs": "a" * 100_001}),
    ]:
        with fails(code, words):
            generate(stub, **parameters)
    newer = messages.GenerateRequest(inputs="a")
    newer.parameters.MergeFromString(b"\xf8\x07\x01")
    with fails(Code.INVALID_ARGUMENT, "Parameters has no field 127"):
        stub.Generate(newer)

    for code, error, engine.healthy in [
        (Code.FAILED_PRECONDITION, AdapterError("why"), True),
        (Code.INTERNAL, GenerationError("why"), True),
        (Code.UNAVAILABLE, GenerationError("why"), False),
    ]:
        engine.script = [70, error]
        tokens = stream(stub, adapter_id="pirate")
        assert next(tokens).token.id == 70
        with fails(code, "why") as caught:
            next(tokens)
        assert dict(caught.value.trailing_metadata())["error-type"] == "generation"


def test_the_key_guards_what_it_guards_over_rest(start):
    server = start(api_key="sesame")
    stub, reflect = server.stub, ServerReflectionStub(server.channel).ServerReflectionInfo
    for call in [
        lambda **how: stub.Generate(messages.GenerateRequest(inputs="a"), **how),
        lambda **how: list(stub.GenerateStream(messages.GenerateStreamRequest(inputs="a"), **how)),
        lambda **how: stub.Tokenize(messages.TokenizeRequest(inputs="a"), **how),
        lambda **how: stub.ListAdapters(messages.ListAdaptersRequest(), **how),
        lambda **how: stub.Info(messages.InfoRequest(), **how),
        lambda **how: list(reflect(iter([ServerReflectionRequest(list_services="")]), **how)),
    ]:
        for wrong in ([], [("authorization", "sesame")], [("authorization", "Bearer sesam")]):
            with fails(Code.UNAUTHENTICATED):
                call(metadata=wrong)
        call(metadata=[("authorization", "Bearer sesame")])


def test_a_tenant_is_confined_as_over_rest(start, engine, caplog):
    caplog.set_level(logging.INFO, "lorikeet_router")
    stub = start(api_key="sesame", tenant_keys=(Tenant("acme", ("k",), ("acme",)),)).stub
    key, own = [("authorization", "Bearer k"), ("x-request-id", "r1")], [("authorization", "Bearer sesame")]
    request = messages.GenerateRequest(inputs="a", parameters={"adapter_id": "pirate"})
    stub.Generate(request, metadata=own)
    with fails(Code.PERMISSION_DENIED, "pirate") as caught:
        stub.Generate(request, metadata=key)
    assert dict(caught.value.trailing_metadata())["x-request-id"] == "r1"
    listed = [stub.ListAdapters(messages.ListAdaptersRequest(), metadata=one).adapters for one in (own, key)]
    assert list(map(len, listed)) == [1, 0]
    # A call is logged after its reply, so only the later calls show that this has happened.
    line = [each for each in caplog.records if each.getMessage() == "gRPC Generate"][-1]
    assert (line.fields["status"], line.fields["tenant"]) == (403, "acme")
    stub.Generate(messages.GenerateRequest(inputs="a"), metadata=key)
    assert [job.tenant for job in engine.jobs] == ["", "acme"]


def test_a_tokenize_reply_has_a_limit(start, monkeypatch):
    stub, request = start().stub, messages.TokenizeRequest(inputs="hello world again")
    count = len(stub.Tokenize(request).tokens)
    monkeypatch.setattr("lorikeet_router.api.grpc.service._MAX_REPLY_TOKENS", count)
    assert len(stub.Tokenize(request).tokens) == count
    monkeypatch.setattr("lorikeet_router.api.grpc.service._MAX_REPLY_TOKENS", count - 1)
    call = stub.Tokenize.future(request)
    assert call.code() == Code.INVALID_ARGUMENT
    assert f"at most {count - 1} tokens" in call.details()


def test_a_caller_that_stops_reading_loses_its_place(start, engine, monkeypatch):
    monkeypatch.setattr("lorikeet_router.api.grpc.service.STALL_SECONDS", 0.2)
    server = start(max_concurrent_requests=1, max_total_tokens=10**9)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.address, small_window) as channel:
        unread = stream(InferenceStub(channel), max_new_tokens=10**8)
        wait_until(lambda: engine.streams and engine.streams[0].closed)
        assert generate(server.stub, max_new_tokens=1).generated_text
        unread.cancel()


@pytest.mark.parametrize(("key", "sent_to_the_hub"), [(None, True), ("hf_mine", False)])
def test_a_bearer_is_a_hub_token_unless_it_is_the_key(start, hub, key, sent_to_the_hub):
    hub.publish("org/a")
    hub.tokens["org/a"] = ["hf_mine"]
    request = messages.GenerateRequest(inputs="a", parameters={"adapter_id": "org/a"})
    call = start(api_key=key).stub.Generate.future(request, metadata=[("authorization", "Bearer hf_mine")])
    assert (call.code() == Code.OK) == sent_to_the_hub
    assert any(authorization for *_, authorization in hub.requests) == sent_to_the_hub


def test_one_limit_serves_both_protocols_and_a_call_that_ends_frees_its_place(start, engine):
    server, engine.script = start(max_concurrent_requests=1), [70, 70, 70, STALL]
    held = stream(server.stub)
    next(held)
    assert server.rest.post("/generate", json={"inputs": "a"}).status_code == 429
    with fails(Code.RESOURCE_EXHAUSTED, "overloaded") as caught:
        generate(server.stub)
    assert dict(caught.value.trailing_metadata())["retry-after"] == "1"
    held.cancel()
    wait_until(lambda: engine.streams[0].closed)
    with fails(Code.DEADLINE_EXCEEDED):
        server.stub.Generate(messages.GenerateRequest(inputs="a"), timeout=1)
    wait_until(lambda: engine.streams[1].closed)
    assert generate(server.stub, max_new_tokens=1).generated_text


def test_reflection(start):
    reflected = ProtoReflectionDescriptorDatabase(start().channel)
    assert "lorikeet.v1.Inference" in reflected.get_services()
    assert reflected.FindFileContainingSymbol("lorikeet.v1.Inference").package == "lorikeet.v1"


def test_health_needs_no_key_and_follows_the_engine(start, engine):
    server, statuses = start(api_key="sesame"), health_pb2.HealthCheckResponse
    health = health_pb2_grpc.HealthStub(server.channel)
    assert health.Check(health_pb2.HealthCheckRequest()).status == statuses.SERVING
    watch = health.Watch(health_pb2.HealthCheckRequest(service="lorikeet.v1.Inference"))
    assert next(watch).status == statuses.SERVING
    for engine.progressing, status in [(False, statuses.NOT_SERVING), (True, statuses.SERVING)]:
        assert next(watch).status == status
    server.close()
    assert next(watch).status == statuses.NOT_SERVING


def test_a_port_is_not_shared(start):
    server = start()
    with pytest.raises(OSError, match=server.address):
        server.rest.portal.call(server.listen, int(server.address.split(":")[1]))
