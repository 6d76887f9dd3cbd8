"""Runs the programs that these tests need beside Lorikeet."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import httpx

from ..support.server import PATIENCE

LOOPBACK = "127.0.0.1"


def found(command):
    program, *arguments = map(str, command)
    path = shutil.which(program)
    assert path, f"{program} isn't on the PATH; docs/guides/kubernetes.md says what 'make test-deploy' needs"
    return [path, *arguments]


def run(*command, **options):
    return subprocess.run(found(command), capture_output=True, text=True, timeout=PATIENCE, **options)


def output(*command, **options):
    """Of a command that must succeed, and without a warning."""
    done = run(*command, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@contextmanager
def running(*command, **options):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(found(command), stdout=log, stderr=log, **options)
        try:
            yield process
        finally:
            process.terminate()
            process.wait(PATIENCE)
            log.seek(0)
            print(log.read()[-5000:])  # pytest shows it if the test has failed


def free_ports(count):
    listeners = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def status(url, **options):
    """None if nothing answers."""
    try:
        return httpx.get(url, timeout=PATIENCE, trust_env=False, **options).status_code
    except httpx.TransportError:
        return None
