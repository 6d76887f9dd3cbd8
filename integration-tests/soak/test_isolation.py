"""A quiet tenant's answers stay right and keep coming, beside a hostile tenant and on failing disks.

Each trouble is kept up until the quiet tenant has had its answers, so a trouble that blocks them fails the
test, however fast the machine is.
"""

import fcntl
import itertools
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from ..support.models import write_toy_adapter
from ..support.server import SERVE, completion, serve, wait_until

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20")) / 40  # for which each test repeats its trouble
OPEN_FILES = 1600  # so that descriptors pass 1,023, the last that select() takes
POOL, DISK = 4, 40  # in adapters
TENANTS = """version = 1
[tenants.quiet]
keys = ["quiet"]
adapters = ["quiet/"]
[tenants.hostile]
keys = ["hostile"]
adapters = ["hostile/"]
"""
DIGITS = {"ignore_eos": False, "response_format": {"type": "regex", "value": "[0-9]{8}"}}
# A disk of its own, for the cache and the temporary folder, which only this server sees.
PRIVATE_MOUNTS = "unshare", "--map-root-user", "--mount"
MOUNT = 'mount -t tmpfs -o size="$1" none "$0" && shift && exec "$@"'


class Site:
    """A server, its quiet tenant, and the hostile tenant's connections."""

    def __init__(self, server, root, disk):
        self.server, self.quiet, self.root, self.disk = server, server.with_key("quiet"), root, disk
        self.connections = ExitStack()
        self._numbers = itertools.count()
        self._bodies = [completion("Once"), completion("Once", "quiet/a"), completion("Once", **DIGITS)]
        self._expected = [self.quiet.complete(body) for body in self._bodies]
        assert self._expected[0].ids != self._expected[1].ids

    def new_adapter(self, tenant):
        """The name of a copy of `quiet/a` that the server has never seen, and whose files are at rest."""
        name = f"{tenant}/new{next(self._numbers)}"
        for path in shutil.copytree(self.root / "quiet/a", self.root / name).iterdir():
            os.utime(path, (1, 1))
        return name

    def assert_answers(self):
        assert [self.quiet.complete(body) for body in self._bodies] == self._expected
        assert self.server.get("/ready").status_code == 200

    def assert_new_adapters_answer(self, count=1):
        for name in [self.new_adapter("quiet") for _ in range(count)]:
            assert self.quiet.complete(completion("Once", name)) == self._expected[1]

    def assert_new_adapter_blames_the_disk(self):
        response = self.quiet.post("/v1/completions", completion("Once", self.new_adapter("quiet")))
        assert response.status_code != 200 and "disk" in response.json()["error"]["message"], response.text

    def kill_shard(self):
        restarts = self.server.log.count("The shard is back")
        (shard,) = [each for each in self.server.children() if "lorikeet_server" in each.cmdline()]
        shard.kill()
        self.server.wait_for(f"(?s)(The shard is back.*?){{{restarts + 1}}}")

    def connect(self):
        connection = self.connections.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", urlsplit(self.server.url).port))
        return connection

    def send(self, body, path="/v1/completions", withheld=0):
        """Send the hostile tenant's request but for its last `withheld` bytes, and read nothing."""
        content, connection = json.dumps(body).encode(), self.connect()
        head = (
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer hostile\r\n"
            f"content-type: application/json\r\ncontent-length: {len(content)}\r\n\r\n"
        )
        with suppress(ConnectionError):  # it may be refused early
            connection.sendall(head.encode() + content[: len(content) - withheld])
        return connection

    def rounds(self):
        until = time.monotonic() + SECONDS
        while True:
            with closing(self.connections):
                yield
            if time.monotonic() > until:
                return


@pytest.fixture
def site(toy, tmp_path):
    root, disk, tenants = (
        tmp_path / "adapters",
        Path(f"/tmp/lorikeet-disk-{os.getpid()}"),
        tmp_path / "tenants",
    )
    for seed, name in enumerate(["quiet/a", *(f"hostile/{number}" for number in range(POOL))]):
        write_toy_adapter(root / name, seed, scale=32)  # enough to change the tokens
    size = (root / "quiet/a/adapter_model.safetensors").stat().st_size
    tenants.write_text(TENANTS)
    if sys.platform != "linux" or subprocess.run([*PRIVATE_MOUNTS, "true"]).returncode:
        pytest.skip("needs Linux's user namespaces, to give the server a small disk")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * OPEN_FILES), hard))
    command = "prlimit", f"--nofile={OPEN_FILES}", *PRIVATE_MOUNTS, "sh", "-c", MOUNT, disk, str(DISK * size)
    flags = "--model-id", toy, "--adapter-root", root, "--tenant-keys", tenants
    small = "--adapter-memory", f"{POOL * size}B", "--adapter-cache", disk / "cache"
    disk.mkdir()
    try:
        with serve(*flags, *small, command=(*command, *SERVE), env={"TMPDIR": disk}) as server:
            site = Site(server, root, Path(f"/proc/{server.process.pid}/root{disk}"))
            with site.connections:
                yield site
            assert "Traceback" not in server.log
    finally:
        disk.rmdir()


def test_shards_restart_while_connections_are_at_the_limit(site):
    for _ in site.rounds():
        for _ in range(2):
            for number in range(300):
                site.send(completion("Once", f"hostile/{number % POOL}", max_tokens=2000))
            for _ in range(OPEN_FILES):
                site.connect()
            wait_until(lambda: psutil.Process(site.server.process.pid).num_fds() > 1024)
            site.kill_shard()
            site.assert_answers()


def test_a_cache_that_another_process_has_locked(site):
    with (site.disk / "cache/v1/lock").open() as lock:
        for _ in site.rounds():
            fcntl.flock(lock, fcntl.LOCK_EX)
            for _ in range(40):
                site.send(completion("Once", site.new_adapter("hostile")))
            site.assert_new_adapter_blames_the_disk()
            site.assert_answers()
            site.kill_shard()
            site.assert_answers()
            fcntl.flock(lock, fcntl.LOCK_UN)
            site.connections.close()
            site.assert_new_adapters_answer()

        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(40):
            site.send(completion("Once", site.new_adapter("hostile")))
        site.assert_answers()
        site.server.process.terminate()
        assert site.server.wait_for_exit() == 0


def test_a_disk_that_is_small_then_full_then_wiped(site):
    for _ in site.rounds():
        site.assert_new_adapters_answer(DISK + 5)  # the cache's budget is far larger than its disk
        site.assert_answers()
        filler = site.disk / "filler"
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            for _ in range(10_000):
                file.write(bytes(4096))
        assert shutil.disk_usage(site.disk).free == 0
        site.kill_shard()
        site.assert_answers()

        filler.unlink()
        for folder in site.disk.iterdir():
            shutil.rmtree(folder)
        site.assert_answers()
        site.kill_shard()
        site.assert_answers()
        site.assert_new_adapters_answer()


def fill_the_pool_with_a_blend(site):
    blend = {"ids": ["hostile/0"] * POOL, "weights": [1] * POOL, "merge_strategy": "cat"}
    parameters = {"merged_adapters": blend, "max_new_tokens": 10**6, "ignore_eos_token": True}
    reply = site.send({"inputs": "Once", "parameters": parameters}, "/generate_stream").recv(4096)
    assert reply.startswith(b"HTTP/1.1 200"), reply


def fill_the_pool_with_long_requests(site):
    for number in range(POOL):
        reply = site.send(completion("Once", f"hostile/{number}", max_tokens=None, stream=True)).recv(4096)
        assert reply.startswith(b"HTTP/1.1 200"), reply


def leave_uploads_unfinished(site):
    for _ in range(150):
        site.send(completion("a" * 1_900_000), withheld=1)
    large = completion("Once", user="u" * 1_000_000)
    assert site.quiet.post("/v1/completions", large).status_code == 200


def drop_grammars_and_checks(site):
    for number in range(30):
        words = [f"{time.monotonic_ns()}-{number}-{word}" for word in range(5000)]
        site.send(
            completion("Once", ignore_eos=False, response_format={"type": "regex", "value": "|".join(words)})
        )
        site.send(completion("Once", site.new_adapter("hostile")))
    site.assert_answers()
    site.connections.close()


def leave_replies_unread(site):
    for _ in range(16):
        site.send({"inputs": "1 " * 50_000}, "/tokenize")


def test_a_hostile_tenant(site):
    troubles = [
        fill_the_pool_with_a_blend,
        fill_the_pool_with_long_requests,
        leave_uploads_unfinished,
        drop_grammars_and_checks,
        leave_replies_unread,
    ]
    for _ in site.rounds():
        for trouble in troubles:
            with closing(site.connections):
                trouble(site)
                site.assert_new_adapters_answer()
                site.assert_answers()
        wait_until(lambda: all(child.cpu_percent(0.1) < 20 for child in site.server.children()))
