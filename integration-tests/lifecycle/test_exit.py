"""However a server ends, it leaves no process and no socket folder. `wait_for_exit` checks both."""

import signal

import pytest

from tests.support.mock_hub import run_mock_hub

from ..support.server import completion, launch, serve, wait_until

ENDLESS = completion("Once", max_tokens=None)
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


@pytest.fixture
def loading(toy, tmp_path):
    """A server whose shard never gets past importing torch."""
    (tmp_path / "torch.py").write_text("import time\nprint('stuck', flush=True)\ntime.sleep(3600)")
    with launch("--model-id", toy, env={"PYTHONPATH": tmp_path}) as server:
        server.wait_for("stuck")
        yield server


def stop(server, number):
    assert server.children()
    assert server.socket_folders
    server.process.send_signal(number)
    return server.wait_for_exit()


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_while_serving(toy, number):
    with serve("--model-id", toy) as server:
        server.complete(completion("Once"))
        assert stop(server, number) == (-number if number == signal.SIGKILL else 0)
        assert all(" INFO " in line for line in server.log.splitlines())


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_while_loading(loading, number):
    assert stop(loading, number) == -number
    assert loading.log.endswith("stuck\n")


def test_ctrl_c_during_a_stalled_download(tmp_path):
    with run_mock_hub() as hub:
        hub.publish("org/model", {"config.json": b"{}", "model.safetensors": b"weights"})
        hub.flowing.clear()
        with launch("--model-id", "org/model", env=hub.environment(tmp_path)) as server:
            wait_until(lambda: hub.downloads)
            server.process.send_signal(signal.SIGINT)
            assert server.wait_for_exit() == -signal.SIGINT
            assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_stop_is_told_so(toy):
    with serve("--model-id", toy) as server, server.stream(ENDLESS) as events:
        server.children()
        server.process.terminate()
        server.wait_for("Stopping")
        server.process.terminate()  # the second one ends the grace period
        *_, last = events
        assert "the server is stopping" in last["error"]["message"]
        assert server.wait_for_exit() == 0
        (warning,) = [line for line in server.log.splitlines() if " INFO " not in line]
        assert "WARNING POST /v1/completions" in warning and "error=generation" in warning


def test_after_a_signal_running_requests_finish_and_new_ones_are_refused(toy):
    with serve("--model-id", toy) as server, server.stream(completion("Once", max_tokens=2000)) as events:
        (shard,) = server.children()
        shard.suspend()
        server.process.terminate()
        server.wait_for("Stopping after 1 open")
        assert [server.get(path).status_code for path in ("/ready", "/live")] == [503, 200]
        refusal = server.post("/v1/completions", completion("Once"))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        shard.resume()
        assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 2000
        assert server.wait_for_exit() == 0


def test_the_death_of_the_shard_while_it_loads(loading):
    (shard,) = loading.children()
    shard.kill()
    assert loading.wait_for_exit() == 1
    assert loading.log.splitlines()[-1].startswith("lorikeet: the shard was killed")
