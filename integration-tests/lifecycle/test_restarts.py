"""Shards that die or hang under open streams."""

import itertools
import os
import shutil
import signal
import sys

import psutil
import pytest

from ..support.server import Completion, completion, serve, wait_until

BODY = completion("Once", "a", max_tokens=2500, temperature=0.9, seed=5)
ENDLESS = completion("Once", max_tokens=None)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_stream_goes_on_with_the_same_tokens(toy, toy_adapters, shards):
    body = BODY | {"max_tokens": 2500 // shards**3}
    flags = "--adapter-root", toy_adapters, "--num-shard", shards, "--speculate", 2
    with serve("--model-id", toy, *flags) as server:
        expected, old = server.complete(body), server.children()
        with server.stream(body) as events:
            for shard in old:
                shard.suspend()  # as NCCL would hold those that wait for a dead one
            old[-1].kill()
            wait_until(lambda: server.get("/ready").status_code == 503)
            assert server.get("/live").status_code == 200
            other = server.complete(completion("Once", "b"))  # a new adapter, while there is no shard
            parts = [event["choices"][0] for event in events]
        assert Completion.of(parts) == expected
        assert other == server.complete(completion("Once", "b"))
        assert server.get("/ready").status_code == 200
        assert len(server.children()) == shards and not set(old) & set(server.children())
        assert "Restarting the shard in 0 s, because the shard was killed" in server.log


def test_a_hung_shard_is_replaced_unless_the_model_has_changed(toy, tmp_path):
    model = shutil.copytree(toy, tmp_path / "model")
    with serve("--model-id", model, "--shard-timeout", 3) as server, server.stream(ENDLESS) as events:
        server.children()[0].suspend()
        server.wait_for(r"no answer to a step in 3 s(.|\n)*The shard is back")
        assert (
            server.complete(completion("Once")).ids
            == [
                token for event in itertools.islice(events, 16) for token in event["choices"][0]["token_ids"]
            ][:16]
        )

        os.utime(model / "config.json", (0, 0))
        server.children()[0].kill()
        *_, last = events
        assert last["error_type"] == "generation"
        assert server.wait_for_exit() == 1
        assert server.log.splitlines()[-1].startswith("lorikeet: the model's files have changed")


# A server whose default pool is stuck for good, and which on SIGUSR1 opens files until none is left.
STARVED = """
import asyncio, contextlib, os, resource, signal, threading
from lorikeet import cli
from lorikeet.commands.serve import server as serving

def take_all(*_):
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    print("all taken", flush=True)

async def answer(*arguments, answer=serving._serve_until_stopped):
    for _ in range(64):
        asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, take_all)
    await answer(*arguments)

resource.setrlimit(resource.RLIMIT_NOFILE, (1200, 1200))
serving._serve_until_stopped = answer
cli.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_a_restart_and_a_stop_need_no_free_descriptor_pool_thread_or_temporary_folder(toy):
    command = sys.executable, "-c", STARVED, "serve"
    with serve("--model-id", toy, "--weights-cache-override", toy, command=command) as server:
        expected = server.complete(body := BODY | {"model": None, "max_tokens": 1000})
        (shard,), (folder,) = server.children(), server.socket_folders
        with server.stream(body) as events:
            shard.suspend()
            shutil.rmtree(folder)
            server.process.send_signal(signal.SIGUSR1)
            server.wait_for("all taken")
            router = psutil.Process(server.process.pid)
            usual = router.rlimit(psutil.RLIMIT_NOFILE)
            shard.kill()
            # Between the new shard's start and the connection to it, take what the old one has left.
            wait_until(
                lambda: any("lorikeet_server" in new.cmdline() for new in set(server.children()) - {shard})
            )
            (new,) = set(server.children()) - {shard}
            new.suspend()
            wait_until(lambda: router.rlimit(psutil.RLIMIT_NOFILE) == usual)
            server.process.send_signal(signal.SIGUSR1)
            server.wait_for("(?s)all taken.*all taken")
            new.resume()
            server.wait_for("The shard is back")
            assert Completion.of([event["choices"][0] for event in events]) == expected
        server.children()
        server.process.terminate()
        assert server.wait_for_exit() == 0
