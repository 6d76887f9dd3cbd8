"""Uploads to a real server: what the shard refuses, and what a kill leaves."""

import io
import socket

import pytest
import torch
from safetensors.torch import load_file, save

from lorikeet.client import Client, ValidationError

from ..support.server import completion, serve, wait_until

WEIGHTS = "adapter_model.safetensors"


def test_bad_weights_and_a_kill_leave_the_old_version(toy, toy_adapters, tmp_path):
    root, bad = tmp_path / "uploads", toy_adapters / "c"
    flags = ("--model-id", toy, "--adapter-root", toy_adapters, "--adapter-upload-root", root)
    with serve(*flags) as server, Client(server.url) as client:
        for source in "ab":
            client.upload_adapter(toy_adapters / source, "up")
            answer = server.complete(completion("Once", "up"))
            assert (
                answer == server.complete(completion("Once", source)) != server.complete(completion("Once"))
            )

        tensors, pickled = load_file(bad / WEIGHTS), io.BytesIO()
        torch.save(tensors, pickled)
        for content in [
            pickled.getvalue(),
            save(tensors)[:-1],
            save({name: one.repeat(2, 2) for name, one in tensors.items()}),
            save({name: one * torch.nan for name, one in tensors.items()}),
        ]:
            (bad / WEIGHTS).unlink()  # the tensors may be mapped from it
            (bad / WEIGHTS).write_bytes(content)
            with pytest.raises(ValidationError, match="adapter 'up'") as refused:
                client.upload_adapter(bad, "up")
            print(refused.value)

        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
            connection.sendall(
                b"PUT /adapters/up HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n"
                b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
                b"Content-Disposition: form-data; name=files; filename=adapter_model.safetensors\r\n\r\nnew"
            )
            wait_until(lambda: list(root.glob(f".uploads/*/{WEIGHTS}")))
            server.process.kill()
            server.process.wait()

    with serve(*flags) as server:
        assert server.complete(completion("Once", "up")) == answer
    assert list((root / ".uploads").iterdir()) == []
    assert (root / "up" / WEIGHTS).read_bytes() == (toy_adapters / "b" / WEIGHTS).read_bytes()
