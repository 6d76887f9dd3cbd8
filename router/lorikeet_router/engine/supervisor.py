"""Replaces shards that have died or hung, with ones that give the same answers."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.engine.shard_client import ShardLostError, Shards
from lorikeet_router.errors import LaunchError
from lorikeet_router.utils.descriptors import reserved_descriptors

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_MOST_FAILED_STARTS = 5
_LONGEST_PAUSE = 30.0  # seconds
_STABLE_AFTER = 60.0  # seconds; the death of a shard that old is met with no pause
_POLL_SECONDS = 0.2
_MODEL_FILES = ("config.json", "*.safetensors", "*.bin", "*.index.json")


class _ModelChangedError(LaunchError):
    """New shards would give other answers, so trying again is no use."""


class Supervisor:
    def __init__(self, processes: ShardProcesses, info: InfoResponse, timeout: float) -> None:
        self._processes = processes
        self._info = info
        self._timeout = timeout
        self._files = self._describe_files()
        # The default pool may be stuck on a disk, and a restart must not wait for it.
        self._threads = ThreadPoolExecutor(_MOST_FAILED_STARTS, "supervisor")
        self._start_seconds = timeout + 10 * (time.monotonic() - processes.started_at)
        self._pause = 0.0
        # The router has promised its requests these pools, whatever memory is free later.
        processes.settings.cache_tokens = info.block_count * info.block_size
        processes.settings.window_block_count = info.window_block_count
        processes.settings.slot_count = info.slot_count
        processes.settings.adapter_memory = info.adapter_memory

    async def restart(self, loss: ShardLostError) -> Shards:
        """Start new shards and connect to them. Raises LaunchError once there is no hope."""
        cause = loss.cause or await self._in_thread(self._processes.explain_exit)
        if time.monotonic() - self._processes.started_at > _STABLE_AFTER:
            self._pause = 0.0
        for _ in range(_MOST_FAILED_STARTS):
            logger.error("Restarting the shard in %g s, because %s", self._pause, cause)
            try:
                return await self._replace()
            except _ModelChangedError:
                raise
            except LaunchError as error:
                cause = str(error)
            except OSError as error:  # after a kill for lack of memory, there may be none for a process
                cause = f"the shard's process can't be started ({error})"
            except ShardLostError as error:
                cause = error.cause or await self._in_thread(self._processes.explain_exit)
        raise LaunchError(f"the shard failed to start {_MOST_FAILED_STARTS} times: {cause}")

    async def _replace(self) -> Shards:
        pause, self._pause = self._pause, min(max(1.0, 2 * self._pause), _LONGEST_PAUSE)
        await self._in_thread(self._processes.stop)
        await asyncio.sleep(pause)
        with reserved_descriptors():
            if await self._in_thread(self._describe_files) != self._files:
                raise _ModelChangedError(
                    "the model's files have changed since the start; start the server again"
                )
            await self._in_thread(self._processes.start)
        while not await self._in_thread(lambda: self._processes.wait_until_ready(_POLL_SECONDS)):
            if time.monotonic() - self._processes.started_at > self._start_seconds:
                raise LaunchError(f"the shard wasn't ready after {self._start_seconds:.0f} s")
        with reserved_descriptors():
            shards = Shards(self._processes.socket_paths, self._timeout)
        try:
            with reserved_descriptors():
                info = await shards.connect()
            if info.HasField("self_test"):  # it has passed again, but took another time
                info.self_test.CopyFrom(self._info.self_test)
            if info != self._info:
                raise LaunchError(
                    f"the new shard, on {info.kernels}, differs from the old; check the devices"
                )
        except BaseException:
            await shards.close()
            raise
        logger.info("The shard is back, and open requests go on")
        return shards

    async def _in_thread(self, call: Callable[[], _Result]) -> _Result:
        done = asyncio.get_running_loop().run_in_executor(self._threads, call)
        try:
            return await asyncio.wait_for(done, self._start_seconds + 60)
        except TimeoutError:
            raise LaunchError("the disk of the model or of the temporary folder doesn't answer") from None

    def _describe_files(self) -> dict[str, tuple[int, int]]:
        """The size and the modification time of each file that the answers depend on."""
        paths = [path for path in self._processes.model_files() if any(map(path.match, _MODEL_FILES))]
        return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()}
