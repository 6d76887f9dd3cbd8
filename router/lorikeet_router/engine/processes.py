"""Starts the shards' processes, and sees to it that they end with this one."""

import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import IO

import psutil
from google.protobuf import json_format

from lorikeet_proto.shard_pb2 import Settings
from lorikeet_router.errors import LaunchError

_EXIT_SECONDS = 5.0
# A socket's path may have about 100 bytes, and gRPC reads it as a URL, where %, ? and # have a meaning.
_USABLE_TEMP_FOLDER = re.compile(r"[\w ./+-]{1,70}", re.ASCII)
_SPARE_TEMP_FOLDERS = ("/tmp", "/dev/shm", "/var/tmp")


class ShardProcesses:
    def __init__(
        self, settings: Settings, log: int | None = None, links: Mapping[str, Path] | None = None
    ) -> None:
        """With `links`, the shards read the model from a folder of links to those files."""
        self.settings = settings
        self.socket_paths: list[Path] = []
        self.started_at = time.monotonic()
        self._log = log
        self._links = links
        self._folder: Path | None = None
        self._processes: list[subprocess.Popen[str]] = []
        self._starting: list[IO[str]] = []
        self._is_closed = False

    def model_files(self) -> list[Path]:
        return list(self._links.values() if self._links else Path(self.settings.model_folder).iterdir())

    def start(self) -> None:
        """Start the processes. They get a new temporary folder, in case the last one was cleaned away."""
        self.started_at = time.monotonic()
        self._folder = folder = _private_folder()
        if self._links:
            (model := folder / "model").mkdir()
            self.settings.model_folder = str(model)
            for name, target in self._links.items():
                (model / name).symlink_to(target)
        self.socket_paths = [folder / f"shard{rank}" for rank in range(self.settings.shards)]
        for rank, socket_path in enumerate(self.socket_paths):
            self.settings.rank, self.settings.socket_path = rank, str(socket_path)
            self._processes.append(_spawn(self.settings, self._log, folder.parent))
        self._starting = [process.stdout for process in self._processes if process.stdout]
        if self._is_closed:  # a restart's thread has been overtaken by the model's end
            self.stop()

    def close(self) -> None:
        """Stop the processes for good."""
        self._is_closed = True
        self.stop()

    def resident_bytes(self) -> int:
        total = 0
        for process in self._processes:
            with suppress(psutil.Error):
                total += psutil.Process(process.pid).memory_info().rss
        return total

    def stop(self) -> None:
        stopping, self._processes = self._processes, []
        for process in stopping:
            process.kill()
        for process in stopping:
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver outlasts SIGKILL
                process.wait(_EXIT_SECONDS)
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
        if self._folder is not None:
            rmtree(self._folder, ignore_errors=True)

    def wait_until_ready(self, seconds: float | None = None) -> bool:
        """Return False on a timeout. All shards are watched, since the rest would wait for a failed one."""
        while self._starting:
            # select() takes no descriptor above 1023, and epoll needs a descriptor of its own.
            with selectors.PollSelector() as selector:
                for pipe in self._starting:
                    selector.register(pipe, selectors.EVENT_READ, pipe)
                answered = [key.data for key, _ in selector.select(seconds)]
            if not answered:
                return False
            for pipe in answered:
                self._starting.remove(pipe)
                if (status := pipe.readline().strip()) != "ready":
                    raise LaunchError(status or self.explain_exit())
        return True

    def explain_exit(self) -> str:
        deadline = time.monotonic() + _EXIT_SECONDS
        while not (codes := [code for each in self._processes if (code := each.poll()) is not None]):
            if time.monotonic() > deadline:
                return "the connection to the shard was lost"
            time.sleep(0.01)
        code = min(codes)  # a signal is the cause, and an exit may be only its effect on another shard
        if code == -signal.SIGKILL:
            return (
                "the shard was killed, most likely for lack of memory; free some, "
                "or lower --max-batch-total-tokens and --adapter-memory"
            )
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"the shard {how}; any lines above have the cause"


@contextmanager
def start_shards(
    settings: Settings, log: int | None = None, links: Mapping[str, Path] | None = None
) -> Iterator[ShardProcesses]:
    """Run shards for the length of the block. They exit when their standard input closes, as on SIGKILL."""
    processes = ShardProcesses(settings, log, links)
    try:
        processes.start()
        yield processes
    finally:
        processes.close()


def server_command(module: str, settings: Settings) -> list[str]:
    # -P keeps the current folder, which may be a stranger's checkpoint, out of the import path.
    return [sys.executable, "-P", "-m", module, json_format.MessageToJson(settings, indent=None)]


def _private_folder() -> Path:
    """Make a folder for the shards' sockets, for this user alone, on the first disk that takes a file."""
    problems = []
    parents = dict.fromkeys((os.environ.get("TMPDIR", ""), *_SPARE_TEMP_FOLDERS))
    for parent in filter(_USABLE_TEMP_FOLDER.fullmatch, parents):
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="lorikeet-", dir=parent)).absolute()
            (folder / "probe").write_bytes(bytes(16 << 10))  # a full disk may still take an empty folder
            (folder / "probe").unlink()
        except OSError as error:
            problems.append(f"{parent}: {error.strerror}")
            if folder is not None:
                rmtree(folder, ignore_errors=True)
        else:
            return folder
    raise LaunchError(
        f"no temporary folder can be written ({'; '.join(problems)}); free one of these disks, or set TMPDIR"
    )


def _spawn(settings: Settings, log: int | None, temp: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        server_command("lorikeet_server", settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        # torch writes to TMPDIR too. With LORIKEET_LOG_RECORDS, the shard logs in shard_log.py's format.
        env=os.environ | {"TMPDIR": str(temp), "LORIKEET_LOG_RECORDS": "" if log is None else "1"},
        start_new_session=True,  # so that Ctrl-C doesn't reach it before running requests are answered
    )
