"""Starts the shard's process, and sees to it that it ends with this one."""

import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree

from google.protobuf import json_format

from lorikeet.errors import LaunchError
from lorikeet_proto.shard_pb2 import Settings

_EXIT_SECONDS = 5.0
# A socket's path may have about 100 bytes, and gRPC reads it as a URL, where %, ? and # have a meaning.
_USABLE_TEMP_FOLDER = re.compile(r"[\w ./+-]{1,70}", re.ASCII)


class ShardProcess:
    def __init__(self, process: subprocess.Popen[str], socket_path: Path) -> None:
        self.socket_path = socket_path
        self._process = process

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        status = self._process.stdout.readline().strip()
        if status != "ready":
            raise LaunchError(status or self.explain_exit())

    def explain_exit(self) -> str:
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "the connection to the shard was lost; start the server again"
        if code == -signal.SIGKILL:
            return (
                "the shard was killed, most likely for lack of memory; free some, "
                "or lower --max-batch-total-tokens and --adapter-memory"
            )
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"the shard {how}; any lines above have the cause"


@contextmanager
def start_shard(settings: Settings) -> Iterator[ShardProcess]:
    """The shard exits when its standard input closes, so even SIGKILL leaves no process behind."""
    parent = None if _USABLE_TEMP_FOLDER.fullmatch(tempfile.gettempdir()) else "/tmp"
    socket_path = Path(tempfile.mkdtemp(prefix="lorikeet-", dir=parent)) / "shard"  # for this user alone
    settings.socket_path = str(socket_path)
    # -P keeps the current folder, which may be a stranger's checkpoint, out of the import path.
    command = [
        sys.executable,
        "-P",
        "-m",
        "lorikeet_server",
        json_format.MessageToJson(settings, indent=None),
    ]
    # In a session of its own, a terminal's Ctrl-C doesn't reach it before running requests are answered.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield ShardProcess(process, socket_path)
        finally:
            process.kill()
            rmtree(socket_path.parent, ignore_errors=True)
