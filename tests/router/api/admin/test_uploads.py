"""PUT and DELETE /adapters/{id}, on a folder and in S3."""

import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
from moto.s3.models import s3_backends

from lorikeet_router.auth.tenants import read_tenants
from lorikeet_router.errors import AdapterError, GenerationError
from lorikeet_router.storage import folder_store
from lorikeet_router.storage.s3 import S3Client
from lorikeet_router.storage.s3_address import S3Address
from tests.support.adapter_routes import generate, listed, load, unload, weights
from tests.support.fake_engine import write_adapter
from tests.support.live_app import live_app, wait_until
from tests.support.mock_s3 import serve_mock_s3

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TENANTS = """version = 2
[tenants.acme]
keys = ["a"]
adapters = ["acme", "shared"]
uploads = ["acme"]
upload_quota = "1kB"
[tenants.reader]
keys = ["r"]
adapters = ["acme"]
"""


def adapter(content=b"one", config=b"{}", **others):
    return {CONFIG: config, WEIGHTS: content} | others


def put(client, adapter_id, files, key=None):
    parts = [("files", pair) for pair in (files.items() if isinstance(files, dict) else files)]
    return client.put(f"/adapters/{adapter_id}", files=parts, headers=bearer(key))


def bearer(key):
    return key and {"authorization": f"Bearer {key}"}


def refusal(reply):
    return reply.status_code, reply.json().get("error")


class Root:
    """An upload root of either kind."""

    def __init__(self, address, start, engine):
        self.address, self._start, self._engine = address, start, engine

    def serve(self, before=(), **flags):
        roots = (*before, self.address)
        return self._start(adapter_root=roots, adapter_upload_root=self.address, **flags)

    def served(self, client, adapter_id):
        reply = generate(client, adapter_id=adapter_id)
        return weights(self._engine) if reply.status_code == 200 else None

    @property
    def files(self):
        if isinstance(root := self.address, Path):
            return {str(one.relative_to(root)): one.read_bytes() for one in root.rglob("*") if one.is_file()}
        keys = s3_backends["123456789012"]["aws"].buckets["adapters"].keys
        return {name.removeprefix("up/"): keys[name].value for name in keys}


def under(adapter_id, files):
    return {f"{adapter_id}/{name}": content for name, content in files.items()}


@pytest.fixture
def folder(tmp_path, start, engine):
    (tmp_path / "up").mkdir()
    return Root(tmp_path / "up", start, engine)


@pytest.fixture
def s3(monkeypatch):
    with serve_mock_s3(monkeypatch) as mock:
        yield mock


@pytest.fixture
def bucket(s3, start, engine):
    return Root(S3Address("adapters", ("up",)), start, engine)


@pytest.fixture(params=["folder", "bucket"])
def root(request):
    return request.getfixturevalue(request.param)


def test_each_version_is_served_at_once_and_stored_as_a_plain_folder(root):
    client, name = root.serve(quiet_seconds=600), "team/héllo wörld@1+2%"
    assert root.served(client, name) is None
    versions = set()
    for files in (adapter(b"one", **{"README.md": b"hi"}), adapter(b"two")):
        reply = put(client, quote(name), files | {"optimizer.pt": b"state"}).json()
        assert reply == {
            "id": name,
            "version": reply["version"],
            "files": sorted(files),
            "skipped": ["optimizer.pt"],
        }
        assert generate(client, adapter_id=name).headers["x-adapter-version"] == reply["version"]
        assert root.served(client, name) == files[WEIGHTS]
        assert root.files == under(name, files)
        versions.add(reply["version"])
    assert len(versions) == 2

    assert client.delete(f"/adapters/{quote(name)}").json() == {"id": name, "deleted": True}
    assert (root.served(client, name), root.files, listed(client)) == (None, {}, {})
    assert client.delete(f"/adapters/{quote(name)}").status_code == 404


def test_a_refused_adapter_replaces_nothing(root, engine):
    client = root.serve()
    put(client, "sql", adapter())
    engine.refusal = lambda folder: AdapterError(f"{folder}/{WEIGHTS} is for another model")
    assert refusal(put(client, "sql", adapter(b"bad"))) == (
        422,
        f"adapter 'sql': {WEIGHTS} is for another model",
    )
    engine.refusal, engine.script = None, [GenerationError("its logits are NaN")]
    assert refusal(put(client, "sql", adapter(b"nan"))) == (422, "adapter 'sql': its logits are NaN")
    engine.script = [70]
    assert (root.files, root.served(client, "sql")) == (under("sql", adapter()), b"one")


def test_adapters_never_nest(root):
    client = root.serve()
    put(client, "team/sql", adapter())
    assert "inside the adapter 'team/sql'" in put(client, "team/sql/v2", adapter()).text
    assert [put(client, "team", adapter()).status_code, client.delete("/adapters/team").status_code] == [
        409,
        409,
    ]
    assert put(client, "team/sql-2/", adapter()).json()["id"] == "team/sql-2"
    client.delete("/adapters/team/sql")
    assert root.files == under("team/sql-2", adapter())


def test_concurrent_uploads_of_one_id_leave_one_of_them_whole(root):
    replicas = [root.serve(adapter_refresh_interval=0) for _ in range(2)]
    uploads = [adapter(b"%d" % at, b'{"r": %d}' % at) for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda at: put(replicas[at % 2], "sql", uploads[at]), range(4)))
    accepted = [one for one, reply in zip(uploads, replies, strict=True) if reply.status_code == 200]
    assert len(accepted) == 4 or (accepted and isinstance(root.address, S3Address))
    assert (
        root.served(replicas[0], "sql")
        == root.served(replicas[1], "sql")
        in [one[WEIGHTS] for one in accepted]
    )
    assert {CONFIG: root.files[f"sql/{CONFIG}"], WEIGHTS: root.files[f"sql/{WEIGHTS}"]} in accepted


def test_a_tenant_writes_under_its_own_prefixes_within_its_quota(root, tmp_path):
    (tmp_path / "tenants.toml").write_text(TENANTS)
    client = root.serve(tenant_keys=read_tenants(tmp_path / "tenants.toml"), admin_key="boss", api_key="user")
    for key, name in [("a", "shared/x"), ("a", "acme-labs/x"), ("r", "acme/x"), ("user", "x")]:
        assert put(client, name, adapter(), key).status_code == 403
        assert client.delete(f"/adapters/{name}", headers=bearer(key)).status_code == 403
    assert put(client, "acme/x", adapter()).status_code == 401
    assert put(client, "shared/x", adapter(bytes(5000)), "boss").status_code == 200

    for _ in range(2):  # the version that is replaced doesn't count
        assert put(client, "acme/x", adapter(bytes(598)), "a").status_code == 200
    status, message = refusal(put(client, "acme/y", adapter(bytes(399)), "a"))
    assert (status, "400 bytes that are left" in message) == (413, True)
    assert put(client, "acme/y", adapter(bytes(398)), "a").status_code == 200
    client.delete("/adapters/acme/x", headers=bearer("a"))
    assert put(client, "acme/z", adapter(bytes(598)), "a").status_code == 200


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 2", "version = 1", "only if the file begins with `version = 2`"),
        ('uploads = ["acme"]', 'uploads = ["acme*"]', "within its adapters"),
        ('uploads = ["acme"]', 'uploads = ["other"]', "within its adapters"),
        ('upload_quota = "1kB"', "", "needs a size"),
    ],
)
def test_a_tenants_file_must_say_where_and_how_much(tmp_path, old, new, cause):
    (tmp_path / "tenants.toml").write_text(TENANTS.replace(old, new))
    with pytest.raises(ValueError, match=cause):
        read_tenants(tmp_path / "tenants.toml")


def test_uploads_are_off_by_default(start):
    client = start()
    for reply in (put(client, "sql", adapter()), client.delete("/adapters/sql")):
        assert (reply.status_code, "--adapter-upload-root" in reply.text) == (403, True)
    assert client.get("/adapters/").json()["adapters"] == []


def test_file_names_count_as_clients_send_them(folder, tmp_path):
    client = folder.serve()
    for prefix in ("out/", "./out/", "C:\\Users\\Zoë\\out\\", "out\\", "/tmp/out/", "../../"):
        files = adapter(prefix.encode()) | {"additional_chat_templates/tool_use.jinja": b"{{ 1 }}"}
        sent = {prefix + name: content for name, content in files.items()}
        assert (
            put(client, "sql", sent | {f"{prefix}._{CONFIG}": b"x", f"{prefix}evil": b"x"}).status_code == 200
        )
        assert folder.files == under("sql", files)
    assert not list(tmp_path.rglob("evil"))


def test_bad_ids_and_bodies_are_explained_and_leave_nothing(folder, tmp_path):
    other = write_adapter(tmp_path / "other" / "taken").parent
    client = folder.serve([other], max_adapter_size=1000)
    (folder.address / "link").symlink_to(other)
    for name in (
        "%2E%2E/x",
        "a%2F..%2F..%2Fx",
        "/etc/x",
        "a//b",
        "a%5Cb",
        ".uploads/x",
        "a%00",
        "a%0A",
        "a" * 300,
    ):
        assert put(client, name, adapter()).status_code == 422, name
    for name in ("taken", "link/x", "link/taken", "org/base", "org/base:x"):
        assert put(client, name, adapter()).status_code == 409, name
    assert client.delete("/adapters/link/taken").status_code == 409
    for files, status, cause in [
        ({CONFIG: b"{}", "adapter_model.bin": b"x"}, 422, "only safetensors"),
        ({"adapter.zip": b"x"}, 422, "no adapter_config.json; it has adapter.zip"),
        ([*adapter().items(), (f"checkpoint-1/{CONFIG}", b"{}")], 422, "sent twice"),
        (adapter(bytes(999)), 413, "--max-adapter-size"),
        (adapter(**{"optimizer.pt": bytes(2 << 20)}), 413, "--max-adapter-size"),
    ]:
        reply = put(client, "sql", files)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert "named `files`" in client.put("/adapters/sql", files={"file": (CONFIG, b"{}")}).text
    assert client.put("/adapters/sql", json={}).status_code == 415
    whole = client.build_request("PUT", "/", files=[("files", pair) for pair in adapter().items()])
    for body in (whole.read()[:-20], b"nonsense"):
        headers = {"content-type": whole.headers["content-type"]}
        assert client.put("/adapters/sql", content=body, headers=headers).status_code == 400
    assert folder.files == {}
    assert len(list(other.rglob("*"))) == 3


@pytest.mark.parametrize("full", ["up", "copies"])
def test_a_full_disk_leaves_the_old_version(folder, tmp_path, monkeypatch, full):
    client, fsync = folder.serve(), os.fsync
    put(client, "sql", adapter())

    def failing(descriptor):
        if any(
            os.path.samestat(os.fstat(descriptor), one.stat()) for one in (tmp_path / full).rglob(WEIGHTS)
        ):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        status, message = refusal(put(client, "sql", adapter(b"two")))
    assert (status, "No space left" in message) == (507, True)
    assert (folder.files, folder.served(client, "sql")) == (under("sql", adapter()), b"one")


def test_a_cut_upload_leaves_the_old_version(tmp_path):
    root = tmp_path / "adapters"
    with live_app(tmp_path, {"sql": "old"}, adapter_upload_root=root) as app:
        with socket.create_connection(("127.0.0.1", int(app.url.rpartition(":")[2]))) as connection:
            connection.sendall(
                b"PUT /adapters/sql HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n"
                b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
                b"Content-Disposition: form-data; name=files; filename=adapter_model.safetensors\r\n\r\nnew"
            )
            wait_until(lambda: list(root.glob(f".uploads/*/{WEIGHTS}")))
        wait_until(lambda: not list((root / ".uploads").iterdir()))
    assert (root / "sql" / WEIGHTS).read_text() == "old"


def test_what_a_kill_leaves_on_a_volume_without_swaps_is_served_and_tidied(folder, monkeypatch):
    monkeypatch.setattr(folder_store, "_exchange", lambda *_: False)
    write_adapter(folder.address / ".sql.replaced", b"old")
    write_adapter(folder.address / ".uploads" / "dead", b"new").with_suffix(".draft").touch()
    client = folder.serve()
    assert (folder.served(client, "sql"), list((folder.address / ".uploads").iterdir())) == (b"old", [])
    assert put(client, "sql", adapter()).status_code == 200
    assert folder.files == under("sql", adapter())


def test_another_replica_sees_a_whole_version_after_every_write_to_s3(bucket, engine, monkeypatch):
    """What it sees after a write is also what a kill at that point would leave."""
    writer, reader = bucket.serve(), bucket.serve(adapter_refresh_interval=0)
    old, new = adapter(b"old", b'{"r": 1}', **{"config.json": b"{}"}), adapter(b"new", b'{"r": 2}')
    put(writer, "sql", old)
    seen = []

    def watched(change):
        async def watch(*arguments):
            result = await change(*arguments)
            found = generate(reader, adapter_id="sql").status_code == 200 and engine.jobs[-1].adapter.folder
            seen.append(found and {one.name: one.read_bytes() for one in found.iterdir()})
            return result

        return watch

    for name in ("write", "delete"):
        monkeypatch.setattr(S3Client, name, watched(getattr(S3Client, name)))
    put(writer, "sql", new)
    assert seen == [old] + 6 * [new]


@pytest.mark.parametrize(("writes", "status", "served"), [(1, 502, b"one"), (3, 200, b"two")])
def test_the_next_upload_tidies_up_after_s3_fails(bucket, s3, monkeypatch, writes, status, served):
    client, write, calls = bucket.serve(), S3Client.write, []
    put(client, "sql", adapter())

    async def failing(*arguments):
        calls.append(arguments)
        if len(calls) > writes:
            s3.status = "403 Forbidden"
        try:
            return await write(*arguments)
        finally:
            s3.status = None

    with monkeypatch.context() as patch:
        patch.setattr(S3Client, "write", failing)
        assert put(client, "sql", adapter(b"two")).status_code == status
    assert bucket.served(client, "sql") == bucket.served(bucket.serve(), "sql") == served
    put(client, "sql", adapter(b"three"))
    assert bucket.files == under("sql", adapter(b"three"))


def test_a_frozen_name_keeps_its_version(root):
    client = root.serve()
    put(client, "sql", adapter())
    load(client, "prod", "sql", frozen=True)
    load(client, "staging", "sql")
    put(client, "sql", adapter(b"two"))
    load(client, "backup", "prod")
    assert [root.served(client, name) for name in ("prod", "backup", "staging")] == [b"one", b"one", b"two"]
    assert [listed(client)[name]["frozen"] for name in ("prod", "staging")] == [True, False]
    assert put(client, "prod", adapter()).status_code == 409

    load(client, "prod", "sql", frozen=True, load_inplace=True)
    client.delete("/adapters/sql")
    assert root.served(client, "prod") == b"two"
    unload(client, "prod")
    assert root.served(client, "prod") is None


def test_deleting_unloads_an_id_that_was_pinned(folder, engine):
    client = folder.serve()
    put(client, "sql", adapter())
    load(client, "sql", "sql", pinned=True)
    put(client, "sql", adapter(b"two"))
    assert (folder.served(client, "sql"), engine.pinned) == (b"two", [engine.jobs[-1].adapter])
    client.delete("/adapters/sql")
    assert (folder.served(client, "sql"), engine.pinned) == (None, [])
