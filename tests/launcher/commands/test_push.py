"""`lorikeet push`, and the client's methods behind it."""

import asyncio
import sys

import pytest

from lorikeet import AsyncClient, Client, cli
from lorikeet.client import NotFoundError, uploads
from lorikeet.config.parsing import read_settings
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.files import UPLOADED_FILES
from tests.support.fake_engine import write_adapter
from tests.support.live_app import live_app


@pytest.fixture
def url(tmp_path):
    flags = {"allowed_adapter_sources": ("local",), "admin_key": "boss", "max_adapter_size": 1000}
    with live_app(tmp_path, {}, adapter_upload_root=tmp_path / "adapters", **flags) as app:
        yield app.url


@pytest.fixture
def checkpoint(tmp_path):
    write_adapter(tmp_path / "run" / "checkpoint-9")
    folder = write_adapter(tmp_path / "run" / "checkpoint-10", b"Arr")
    (folder / "optimizer.pt").write_bytes(bytes(2 << 20))  # the server would refuse so much
    return folder


@pytest.fixture
def push(monkeypatch, capsys):
    def push(*words):
        monkeypatch.setattr(sys, "argv", ["lorikeet", "push", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    monkeypatch.setenv("ADMIN_KEY", "boss")
    return push


def test_push_uploads_a_checkpoint_without_its_optimiser_state(url, checkpoint, push):
    status, out, err = push(f"{url}/v1", checkpoint, "--name", "team/a b#1")
    with Client(url) as client:
        assert client.generate("hi", adapter="team/a b#1").text == "Arr"
        assert (status, out) == (0, f"team/a b#1 is at version {client.adapters()[0].version}\n")
    assert "100%" in err


def test_push_explains_its_failures(url, checkpoint, push):
    for words, cause in [
        ([checkpoint.parent], f"such as {checkpoint}\n"),
        ([checkpoint / "nothing"], "is not a folder"),
        ([checkpoint, "--name", "../generate"], "can't be an adapter's id"),
        ([checkpoint, "--api-key", "wrong"], "admin key"),
    ]:
        status, out, err = push(url, *words)
        assert (status, out, cause in err) == (1, "", True), err


def test_the_async_client_uploads_freezes_and_deletes(url, checkpoint):
    async def run():
        async with AsyncClient(url, api_key="boss") as client:
            assert (await client.upload_adapter(checkpoint)).id == "checkpoint-10"
            await client.load_adapter("checkpoint-10", name="prod", frozen=True)
            await client.upload_adapter(write_adapter(checkpoint, b"Ahoy"))
            assert (await client.generate("hi", adapter="prod")).text == "Arr"
            await client.delete_adapter("checkpoint-10")
            with pytest.raises(NotFoundError):
                await client.delete_adapter("checkpoint-10")

    asyncio.run(run())


def test_the_client_sends_the_files_that_the_server_keeps():
    assert set(uploads.FILES) == set(UPLOADED_FILES)


def test_the_upload_root_is_a_root_and_needs_a_key_beyond_loopback(tmp_path):
    def read(*words):
        arguments = cli.build_parser().parse_args(
            ["serve", "--adapter-upload-root", f"{tmp_path}/new", *words]
        )
        return read_settings({k: v for k, v in vars(arguments).items() if k.startswith("-")}, {})[0]

    assert read().adapter_root == (tmp_path / "new",)
    assert read("--adapter-root", f"{tmp_path}/new").adapter_root == (tmp_path / "new",)
    with pytest.raises(LaunchError, match="set ADMIN_KEY"):
        read("--hostname", "0.0.0.0")
