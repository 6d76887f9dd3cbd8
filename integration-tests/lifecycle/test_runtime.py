"""ModelRuntime in the caller's own process, with no server around it."""

import asyncio
import logging
import signal

import psutil
import pytest

from lorikeet.config.parsing import settings_from_keywords
from lorikeet_router.engine.interface import Job
from lorikeet_router.errors import LaunchError
from lorikeet_router.runtime import ModelRuntime


def shards():
    return [child for child in psutil.Process().children() if "lorikeet_server" in child.cmdline()]


@pytest.fixture
def start(toy, tmp_path):
    def start(**flags):
        small = {"model": toy, "adapter_cache": tmp_path, "max_batch_total_tokens": 256}
        return ModelRuntime.start(settings_from_keywords(**small | flags).runtime)

    return start


def test_two_models_run_side_by_side_and_leave_no_process(start):
    async def generate(runtime):
        return [token.id async for token in runtime.engine.submit(Job((5, 6, 7), 4))]

    async def run():
        handler = signal.getsignal(signal.SIGTERM)
        async with start(max_total_tokens=32) as first:
            async with start(max_total_tokens=64) as second:
                assert (first.config.limits.max_input_tokens, second.config.limits.max_input_tokens) == (
                    31,
                    63,
                )
                tokens = await generate(second)
                assert (len(tokens), len(shards()), signal.getsignal(signal.SIGTERM)) == (4, 2, handler)
                assert sum(first.counts.steps.values()) == 0 < sum(second.counts.steps.values())
            assert not second.engine.healthy and len(shards()) == 1
            assert await generate(first) == tokens

    asyncio.run(run())
    assert not shards()


def test_a_start_that_is_cancelled_leaves_no_process(start):
    async def run():
        starting = asyncio.create_task(start().__aenter__())
        while not (shards() or starting.done()):
            await asyncio.sleep(0.01)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting

    asyncio.run(run())
    assert not shards()


def test_a_start_that_fails_leaves_no_process_and_the_shards_log_keeps_its_level(start, tmp_path, caplog):
    async def run():
        async with start(lora_modules=f"empty={tmp_path}", dtype="float16", device="cpu", json_output=True):
            pass

    caplog.set_level(logging.INFO, "lorikeet_server")
    with pytest.raises(LaunchError, match="can't preload"):
        asyncio.run(run())
    assert not shards()
    line = "Using bfloat16, since the CPU kernels have no float16"
    assert ("lorikeet_server", logging.INFO, line) in caplog.record_tuples
