import asyncio
import os
import resource
import signal

import psutil
import pytest
import uvloop

from lorikeet_router.utils.helper_process import (
    Helper,
    HelperLostError,
    HelperPool,
    RemoteError,
    call_blocking,
)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_large_calls_in_flight_get_their_own_replies_even_if_one_fails_or_is_cancelled(run):
    async def main():
        helper = Helper.start("operator:add")
        calls = [asyncio.create_task(helper.call(letter * 10**6, "!")) for letter in ("a", "b", 1, "c")]
        await asyncio.sleep(0)
        calls[1].cancel()
        first, _, failed, last = await asyncio.gather(*calls, return_exceptions=True)
        assert (first, failed.kind, last) == ("a" * 10**6 + "!", "TypeError", "c" * 10**6 + "!")
        assert helper.is_alive and not helper.is_busy
        helper.kill()

    run(main())


def test_a_stalled_helper_is_killed():
    async def main():
        helper = Helper.start("os:getpid")
        process = psutil.Process(await helper.call())
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(HelperLostError, match=r"gave no answer in 0\.05 s"):
            await helper.call(stall_seconds=0.05)
        while process.is_running():
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(main(), 60))
    with pytest.raises(HelperLostError, match="gave no answer"):
        call_blocking("time:sleep", 600, timeout=0.05)


def test_a_blocking_call_names_each_failure():
    assert call_blocking("builtins:print", "noise") is None
    with pytest.raises(HelperLostError, match="exited with status 7"):
        call_blocking("os:_exit", 7)
    with pytest.raises(RemoteError, match="No module named 'absent'"):
        call_blocking("absent:function")


def test_descriptors_above_1024_work():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    try:
        assert (
            asyncio.run(HelperPool("operator:add", 1).call(1, 2)) == call_blocking("operator:add", 1, 2) == 3
        )
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
