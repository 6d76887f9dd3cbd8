"""What `lorikeet serve` says when it starts, and when it can't."""

import json
import re
import shutil
import socket

import pytest

from tests.support.mock_hub import run_mock_hub

from ..support.server import SERVE, completion, launch, serve


def test_two_servers_start_at_once_from_the_hub_with_a_short_log(toy, tmp_path):
    with run_mock_hub() as hub:
        model = "microsoft/Phi-3-mini-4k-instruct"  # the default, played by the toy
        commit = hub.publish(model, {path.name: path.read_bytes() for path in toy.iterdir()})
        hub.warning = "unauthenticated; Warning: You are sending unauthenticated requests to the HF Hub."
        env, flags = hub.environment(tmp_path), ("--max-total-tokens", 100, "--adapter-memory", "3MiB")
        with launch(*flags, env=env) as first, launch(*flags, "--kernels", "reference", env=env) as second:
            for server, kernels in ((first, "cpu"), (second, "reference")):
                server.wait_until_ready()
                info, lines = server.get("/info").json(), server.log.splitlines()
                assert (info["model_id"], info["model_sha"]) == (model, commit)
                assert info["kernels"].startswith(kernels)
                assert all(re.match(r"\d\d:\d\d:\d\d INFO ", line) for line in lines)
                assert len([line for line in lines if "%" not in line and "Downloading" not in line]) <= 5
                for fact in (model, commit, info["kernels"], "100 tokens a request", "3.0 MiB of adapters"):
                    assert fact in server.log
            assert first.url != second.url
            assert first.url.startswith("http://127.0.0.1:")
            assert len(first.complete(completion("Once")).ids) == 16
            first.process.terminate()
            assert first.wait_for_exit() == 0
            assert len(second.complete(completion("Once")).ids) == 16


def test_a_low_limit_on_open_files_keeps_no_client_out(toy):
    command = "sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *SERVE
    with serve("--model-id", toy, command=command) as server, server.crowd([None] * 64):
        assert len(server.complete(completion("Once")).ids) == 16


def last_words(*flags):
    with launch(*flags) as server:
        assert server.wait_for_exit() == 1
        (sentence,) = [line for line in server.log.splitlines() if " INFO " not in line]
    assert re.fullmatch(r"lorikeet: ((?!\. ).)+[^.]\.", sentence), "it is not one sentence"
    return sentence


def test_a_port_in_use(toy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in last_words("--model-id", toy, "--port", port)


def test_a_model_that_is_not_cached_while_offline():
    assert "HF_HUB_OFFLINE" in last_words("--model-id", "org/missing")


def test_an_empty_folder(tmp_path):
    assert "config.json" in last_words("--model-id", tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("tokenizer.json", "version https://git-lfs", "can't be read as a tokenizer"),
        ("config.json", json.dumps({"model_type": "mamba"}), "mamba"),
        ("model-00002-of-00004.safetensors", "half a file", "model-00002-of-00004.safetensors"),
    ],
)
def test_a_bad_file(toy, tmp_path, file, content, reason):
    model = shutil.copytree(toy, tmp_path / "model")
    (model / file).write_text(content)
    assert reason in last_words("--model-id", model)


@pytest.mark.parametrize(("flag", "value"), [("--adapter-memory", "900TiB"), ("--max-total-tokens", 2**21)])
def test_a_limit_that_is_too_high(toy, flag, value):
    assert flag in last_words("--model-id", toy, flag, value)
