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

from google.protobuf import json_format

from lorikeet.errors import LaunchError
from lorikeet_proto.shard_pb2 import Settings

_EXIT_SECONDS = 5.0
# A socket's path may have about 100 bytes, and gRPC reads it as a URL, where %, ? and # have a meaning.
_USABLE_TEMP_FOLDER = re.compile(r"[\w ./+-]{1,70}", re.ASCII)


class ShardProcesses:
    def __init__(self, processes: list[subprocess.Popen[str]], socket_paths: list[Path]) -> None:
        self.socket_paths = socket_paths
        self._processes = processes

    def wait_until_ready(self) -> None:
        """Listens to all at once, since the others would wait for a failed one without end."""
        starting = [process.stdout for process in self._processes if process.stdout]
        while starting:
            for pipe in select.select(starting, [], [])[0]:
                starting.remove(pipe)
                if (status := pipe.readline().strip()) != "ready":
                    raise LaunchError(status or self.explain_exit())

    def explain_exit(self) -> str:
        deadline = time.monotonic() + _EXIT_SECONDS
        while not (codes := [code for each in self._processes if (code := each.poll()) is not None]):
            if time.monotonic() > deadline:
                return "the connection to the shard was lost; start the server again"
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
    socket_paths = [folder / f"shard{rank}" for rank in range(settings.shards)]
    with ExitStack() as stack:
        stack.callback(rmtree, folder, ignore_errors=True)
        processes = []
        for rank, socket_path in enumerate(socket_paths):
            settings.rank, settings.socket_path = rank, str(socket_path)
            processes.append(stack.enter_context(_spawn(settings, log)))
        try:
            yield ShardProcesses(processes, socket_paths)
        finally:
            for process in processes:
                process.kill()


def server_command(module: str, settings: Settings) -> list[str]:
    # -P keeps the current folder, which may be a stranger's checkpoint, out of the import path.
    return [sys.executable, "-P", "-m", module, json_format.MessageToJson(settings, indent=None)]


def _spawn(settings: Settings, log: int | None) -> subprocess.Popen[str]:
    command = server_command("lorikeet_server", settings)
    # In a session of its own, a terminal's Ctrl-C doesn't reach it before running requests are answered.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
    )
