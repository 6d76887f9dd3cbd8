"""grpcurl, which learns the service by reflection or from the shipped .proto."""

import json
import re
import subprocess
from importlib.resources import files

import pytest

from ..support.server import PATIENCE, wait_until
from .common import COUNT, KEY, PROMPT, SCHEMA, assert_pefts, assert_valid

SERVICE = "lorikeet.v1.Inference"
WITH_KEY = ("-H", f"authorization: Bearer {KEY}")
PROTO = ("-import-path", str(files("lorikeet_proto")), "-proto", "lorikeet/v1/inference.proto")


def grpcurl(server, *operands, flags=()):
    address = server.wait_for(r"gRPC on (\S+)")[1]
    command = ["grpcurl", "-plaintext", *flags, address, *operands]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def call(server, method, body, *flags):
    return grpcurl(server, f"{SERVICE}/{method}", flags=["-d", json.dumps(body), *flags])


def messages(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(text) for text in re.findall(r"^\{\}$|^\{$.*?^\}$", result.stdout, re.M | re.S)]


def code(result):
    found = re.search(r"Code: (\w+)", result.stderr)
    assert found, result
    return found[1]


def body(**parameters):
    return {"inputs": PROMPT, "parameters": {"adapter_id": "writer", "max_new_tokens": COUNT} | parameters}


def test_reflection_and_health(server):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl(server, "list").stdout.split())
    assert (
        "returns ( stream .lorikeet.v1.GenerateStreamResponse )"
        in grpcurl(server, "describe", SERVICE).stdout
    )
    assert messages(grpcurl(server, "grpc.health.v1.Health/Check")) == [{"status": "SERVING"}]


def test_an_answer_plain_and_streamed(server, judge, story):
    (answer,) = messages(call(server, "Generate", body(details=True)))
    tokens = answer["details"]["tokens"]
    assert_pefts(judge, PROMPT, [token["id"] for token in tokens], [token["logprob"] for token in tokens])
    events = messages(call(server, "GenerateStream", body()))
    assert [event["token"] for event in events] == tokens
    assert events[-1]["generated_text"] == answer["generated_text"] == story


def test_the_shipped_proto_and_a_schema(server):
    wanted = body(max_new_tokens=99, grammar={"type": "json", "value": json.dumps(SCHEMA)})
    (answer,) = messages(call(server, "Generate", wanted, *PROTO))
    assert_valid(answer["generatedText"])


def test_tokens_info_and_adapters(server):
    (tokens,) = messages(call(server, "Tokenize", body()))
    assert "".join(token["text"] for token in tokens["tokens"]) == PROMPT
    assert messages(call(server, "Info", {}))[0]["max_total_tokens"] == 2048
    messages(call(server, "Generate", body()))
    assert "writer" in [one["id"] for one in messages(call(server, "ListAdapters", {}))[0]["adapters"]]


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_statuses(server, strict, occupied, method):
    assert code(call(server, method, body(max_new_tokens=3000))) == "InvalidArgument"
    assert code(call(server, method, body(adapter_id="nobody"))) == "NotFound"
    assert code(call(server, method, body(adapter_id="refused"))) == "FailedPrecondition"
    assert code(call(strict, method, body(), *PROTO)) == "Unauthenticated"
    with occupied():
        assert code(call(strict, method, body(), *WITH_KEY)) == "ResourceExhausted"


def test_a_deadline_frees_the_only_place(strict):
    endless = {"inputs": PROMPT, "parameters": {"ignore_eos_token": True}}
    assert code(call(strict, "Generate", endless, *WITH_KEY, "-max-time", "2")) == "DeadlineExceeded"
    wait_until(lambda: call(strict, "Generate", body(), *WITH_KEY).returncode == 0)
