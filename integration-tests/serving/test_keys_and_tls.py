"""A real server from a config file, over TLS, whose tenants' keys rotate while it runs."""

import signal
import ssl
import subprocess

import grpc
import httpx
import pytest

from lorikeet_proto import inference_pb2, inference_pb2_grpc

from ..support.server import PATIENCE, completion, launch, serve, wait_until


def tenants(*keys):
    return f"version = 1\n[tenants.acme]\nkeys = {list(keys)}\nadapters = []\n"


@pytest.fixture
def pem(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem", tmp_path / "key.pem"


def test_keys_rotate_on_a_server_with_tls(toy, pem, tmp_path):
    (certificate, key), file = pem, tmp_path / "tenants.toml"
    file.write_text(tenants("old"))
    flags = {"model": toy, "ssl-certfile": certificate, "ssl_keyfile": key, "grpc-port": 0}
    flags |= {"tenant-keys": file, "api-key": "[one, two]"}
    (tmp_path / "config.yaml").write_text("".join(f"{name}: {value}\n" for name, value in flags.items()))
    trusted = ssl.create_default_context(cafile=certificate)
    with (
        serve("--config", tmp_path / "config.yaml") as server,
        httpx.Client(verify=trusted, trust_env=False, timeout=PATIENCE) as http,
    ):

        def status(key):
            headers = {"authorization": f"Bearer {key}"}
            body = completion([5], max_tokens=1)
            return http.post(f"{server.url}/v1/completions", json=body, headers=headers).status_code

        assert server.url.startswith("https://")
        assert [status(key) for key in ("one", "two", "old", "new")] == [200, 200, 200, 401]
        with pytest.raises(httpx.TransportError):
            http.get(server.url.replace("https", "http"))

        file.write_text(tenants("new"))
        wait_until(lambda: status("new") == 200)
        assert status("old") == 401

        for broken, words in ((tenants("newer")[:30], "not valid TOML"), (tenants("two"), "own keys")):
            file.write_text(broken)
            server.process.send_signal(signal.SIGHUP)
            server.wait_for(f"keep their keys, because .*{words}")
            assert (status("new"), status("newer")) == (200, 401)

        address, options = server.wait_for(r"gRPC on (\S+)")[1], [("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        ask = {"request": inference_pb2.InfoRequest(), "metadata": [("authorization", "Bearer new")]}
        with grpc.secure_channel(address, credentials, options) as channel:
            assert inference_pb2_grpc.InferenceStub(channel).Info(**ask, timeout=PATIENCE).model_id == str(
                toy
            )
        with grpc.insecure_channel(address, options) as channel, pytest.raises(grpc.RpcError):
            inference_pb2_grpc.InferenceStub(channel).Info(**ask, timeout=PATIENCE)

        server.process.terminate()
        assert server.wait_for_exit() == 0


def test_a_certificate_without_its_key_stops_the_start(toy, pem):
    with launch("--model-id", toy, "--ssl-certfile", pem[0]) as server:
        assert server.wait_for_exit() == 1
        assert "--ssl-keyfile its own private key" in server.log
