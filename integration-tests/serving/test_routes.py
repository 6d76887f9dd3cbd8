"""One real server: vectors, labels and prompt logprobs beside PEFT's, and the gRPC port."""

import signal

import grpc
import pytest
import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    WatermarkDetector,
    WatermarkingConfig,
)

from lorikeet_proto import inference_pb2 as messages
from lorikeet_proto.inference_pb2_grpc import InferenceStub
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE
from tests.support.tiny_models import class_logits, write_classifier

from ..support.judge import write_adapters
from ..support.server import serve, wait_until

TEXTS = ["The keeper rowed to the village.", "Why?"]
ENDLESS = {"inputs": "Once", "parameters": {"adapter_id": "writer", "ignore_eos_token": True}}


@pytest.fixture(scope="module")
def root(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    write_adapters(toy, {"writer": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}}, root)
    write_classifier(root / "judge", toy)
    return root


@pytest.fixture(scope="module")
def server(toy, root):
    flags = ["--model-id", toy, "--adapter-root", root, "--dtype", "float32", "--grpc-port", 0]
    flags += ["--preloaded-adapter-ids", "judge", "--watermark-gamma", 0.3, "--watermark-delta", 6]
    with serve(*flags, "--graceful-termination-timeout", 0) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(
        server.wait_for(r"gRPC on (\S+)")[1], [("grpc.enable_http_proxy", 0)]
    ) as channel:
        yield InferenceStub(channel)


@pytest.fixture(scope="module")
def encode(toy):
    return AutoTokenizer.from_pretrained(toy).encode


@pytest.fixture(scope="module")
def forward(toy, root, encode):
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(toy, dtype=torch.float32), root / "writer"
    )

    @torch.no_grad()
    def forward(text, adapter="default"):
        return model(torch.tensor([encode(text)]), adapter_names=[adapter], output_hidden_states=True)

    return forward


def post(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def distance(numbers, expected):
    assert len(numbers) == len(expected)
    return (torch.tensor(numbers) - expected).abs().max()


def running(stub):
    return sum(adapter.running for adapter in stub.ListAdapters(messages.ListAdaptersRequest()).adapters)


def test_embeddings_are_pefts(server, forward):
    states = [forward(text).hidden_states[-1][0] for text in TEXTS]
    data = post(server, "/v1/embeddings", input=TEXTS, model="writer")["data"]
    for item, state in zip(data, states, strict=True):
        assert distance(item["embedding"], state[-1] / state[-1].norm()) < FLOAT32_TOLERANCE

    plain = {"pooling": "mean", "normalize": False}
    adapted = post(server, "/embed", inputs=TEXTS[0], parameters=plain | {"adapter_id": "writer"})[
        "embeddings"
    ]
    base = post(server, "/embed", inputs=TEXTS[0], parameters=plain)["embeddings"]
    assert distance(adapted, states[0].mean(0)) < FLOAT32_TOLERANCE
    assert distance(base, forward(TEXTS[0], "__base__").hidden_states[-1][0].mean(0)) < FLOAT32_TOLERANCE
    assert distance(base, states[0].mean(0)) > CLEARLY_WRONG


def test_labels_are_pefts_while_another_adapter_generates(server, toy, root, encode):
    with server.crowd(["writer"]):
        rankings = post(server, "/classify_batch", inputs=TEXTS, parameters={"adapter_id": "judge"})
    for text, ranking in zip(TEXTS, rankings, strict=True):
        scores, labels = (
            class_logits(toy, root / "judge", encode(text), dtype=torch.float32).softmax(0).sort(0, True)
        )
        assert [one["label"] for one in ranking] == [f"LABEL_{label}" for label in labels.tolist()]
        assert distance([one["score"] for one in ranking], scores) < FLOAT32_TOLERANCE


def test_prefill_logprobs_are_pefts_over_both_protocols(server, stub, forward, encode):
    parameters = {"adapter_id": "writer", "max_new_tokens": 1, "decoder_input_details": True}
    first, *rest = post(server, "/generate", inputs=TEXTS[0], parameters=parameters)["details"]["prefill"]
    ids, logprobs = encode(TEXTS[0]), [token["logprob"] for token in rest]
    assert ([token["id"] for token in (first, *rest)], first["logprob"]) == (ids, None)

    def expected(adapter):
        return forward(TEXTS[0], adapter).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    assert distance(logprobs, expected("default")) < FLOAT32_TOLERANCE
    assert distance(logprobs, expected("__base__")) > CLEARLY_WRONG
    # The prompt is in the prefix cache by now.
    again = stub.Generate(messages.GenerateRequest(inputs=TEXTS[0], parameters=parameters))
    assert [token.logprob for token in again.details.prefill[1:]] == logprobs


def test_transformers_detects_the_watermark_that_the_flags_set(server, toy):
    detector = WatermarkDetector(
        AutoConfig.from_pretrained(toy), "cpu", WatermarkingConfig(greenlist_ratio=0.3)
    )
    for watermark in (True, False):
        parameters = {
            "do_sample": True,
            "seed": 1,
            "max_new_tokens": 60,
            "ignore_eos_token": True,
            "details": True,
        }
        reply = post(server, "/generate", inputs="Once", parameters=parameters | {"watermark": watermark})
        assert detector(torch.tensor([[token["id"] for token in reply["details"]["tokens"]]])) == watermark


def test_a_cancellation_and_a_deadline_free_the_request(stub):
    tokens = stub.GenerateStream(messages.GenerateStreamRequest(**ENDLESS))
    next(tokens)
    assert running(stub) == 1
    tokens.cancel()
    wait_until(lambda: running(stub) == 0)

    call = stub.Generate.future(messages.GenerateRequest(**ENDLESS), timeout=2)
    wait_until(lambda: running(stub) == 1)
    assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: running(stub) == 0)


def test_a_stream_is_told_when_the_server_stops(server, stub):
    """It ends the module's server, so it comes last."""
    tokens = stub.GenerateStream(messages.GenerateStreamRequest(**ENDLESS))
    next(tokens)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(grpc.RpcError):
        list(tokens)
    assert tokens.code() == grpc.StatusCode.UNAVAILABLE and "stopping" in tokens.details()
    assert server.wait_for_exit() == 0
    assert "Traceback" not in server.log
