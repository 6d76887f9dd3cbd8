"""Shards that die or hang under open streams."""

import itertools
import os
import shutil

import pytest

from .server import Answer, completion, serve, wait_until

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
        assert Answer.of(parts) == expected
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
