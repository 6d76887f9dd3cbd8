"""Starts the shards' processes, and sees to it that they end with this one."""

import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import rmtree
from typing import IO

from google.protobuf import json_format

from lorikeet.errors import LaunchError
from lorikeet_proto.shard_pb2 import Settings

_EXIT_SECONDS = 5.0
# A socket's path may have about 100 bytes, and gRPC reads it as a URL, where %, ? and # have a meaning.
_USABLE_TEMP_FOLDER = re.compile(r"[\w ./+-]{1,70}", re.ASCII)


class ShardProcesses:
    def __init__(self, settings: Settings, folder: Path, log: int | None = None) -> None:
        self.settings = settings
        self.socket_paths = [folder / f"shard{rank}" for rank in range(settings.shards)]
        self.started_at = time.monotonic()
        self._folder = folder
        self._log = log
        self._processes: list[subprocess.Popen[str]] = []
        self._starting: list[IO[str]] = []

    def start(self) -> None:
        self.started_at = time.monotonic()
        for left in self._folder.iterdir():  # earlier shards' sockets, and the file where they met
            left.unlink()
        for rank, socket_path in enumerate(self.socket_paths):
            self.settings.rank, self.settings.socket_path = rank, str(socket_path)
            self._processes.append(_spawn(self.settings, self._log))
        self._starting = [process.stdout for process in self._processes if process.stdout]

    def stop(self) -> None:
        stopping, self._processes = self._processes, []
        with ExitStack() as waiting:
            for process in stopping:
                waiting.enter_context(process).kill()

    def wait_until_ready(self, seconds: float | None = None) -> bool:
        """False if none answers in time. Listens to all, since they would wait for a failed one for ever."""
        while self._starting:
            if not (answered := select.select(self._starting, [], [], seconds)[0]):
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
def start_shards(settings: Settings, log: int | None = None) -> Iterator[ShardProcesses]:
    """A shard exits when its standard input closes, so even SIGKILL leaves no process behind."""
    parent = None if _USABLE_TEMP_FOLDER.fullmatch(tempfile.gettempdir()) else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="lorikeet-", dir=parent))  # for this user alone
    processes = ShardProcesses(settings, folder, log)
    try:
        processes.start()
        yield processes
    finally:
        processes.stop()
        rmtree(folder, ignore_errors=True)


def server_command(module: str, settings: Settings) -> list[str]:
    # -P keeps the current folder, which may be a stranger's checkpoint, out of the import path.
    return [sys.executable, "-P", "-m", module, json_format.MessageToJson(settings, indent=None)]


def _spawn(settings: Settings, log: int | None) -> subprocess.Popen[str]:
    command = server_command("lorikeet_server", settings)
    # In a session of its own, a terminal's Ctrl-C doesn't reach it before running requests are answered.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
    )
