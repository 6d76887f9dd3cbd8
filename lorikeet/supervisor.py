"""Replaces shards that have died or hung, with ones that give the same answers."""

import asyncio
import logging
import time
from pathlib import Path

from lorikeet.errors import LaunchError
from lorikeet.shard_process import ShardProcesses
from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.engine.shard import ShardLostError, Shards

logger = logging.getLogger(__name__)

_MOST_FAILED_STARTS = 5
_LONGEST_PAUSE = 30.0  # seconds
_STABLE_AFTER = 60.0  # seconds; the death of a shard that old is met with no pause
_POLL_SECONDS = 0.02
_MODEL_FILES = ("config.json", "*.safetensors", "*.bin", "*.index.json")


class Supervisor:
    def __init__(self, processes: ShardProcesses, info: InfoResponse, timeout: float) -> None:
        self._processes = processes
        self._info = info
        self._timeout = timeout
        self._files = _describe_files(Path(processes.settings.model_folder))
        self._start_seconds = timeout + 10 * (time.monotonic() - processes.started_at)
        self._pause = 0.0
        # The router has promised its requests these pools, whatever memory is free later.
        processes.settings.cache_tokens = info.block_count * info.block_size
        processes.settings.adapter_memory = info.adapter_memory

    async def restart(self, loss: ShardLostError) -> Shards:
        """Raises LaunchError once there is no hope."""
        cause = loss.cause or await asyncio.to_thread(self._processes.explain_exit)
        if time.monotonic() - self._processes.started_at > _STABLE_AFTER:
            self._pause = 0.0
        for _ in range(_MOST_FAILED_STARTS):
            logger.error("Restarting the shard in %g s, because %s", self._pause, cause)
            await asyncio.to_thread(self._processes.stop)
            await asyncio.sleep(self._pause)
            self._pause = min(max(1.0, 2 * self._pause), _LONGEST_PAUSE)
            if _describe_files(Path(self._processes.settings.model_folder)) != self._files:
                raise LaunchError("the model's files have changed since the start; start the server again")
            try:
                return await self._start()
            except LaunchError as error:
                cause = str(error)
            except ShardLostError as error:
                cause = error.cause or await asyncio.to_thread(self._processes.explain_exit)
        raise LaunchError(f"the shard failed to start {_MOST_FAILED_STARTS} times: {cause}")

    async def _start(self) -> Shards:
        try:
            self._processes.start()
        except OSError as error:  # after a kill for lack of memory, there may be none for a process either
            raise LaunchError(f"the shard's process can't be started ({error})") from error
        while not await asyncio.to_thread(self._processes.wait_until_ready, _POLL_SECONDS):
            if time.monotonic() - self._processes.started_at > self._start_seconds:
                raise LaunchError(f"the shard wasn't ready after {self._start_seconds:.0f} s")
        shards = Shards(self._processes.socket_paths, self._timeout)
        try:
            if (info := await shards.info()) != self._info:
                raise LaunchError(
                    f"the new shard, on {info.kernels}, differs from the old; check the devices"
                )
        except BaseException:
            await shards.close()
            raise
        logger.info("The shard is back, and open requests go on")
        return shards


def _describe_files(folder: Path) -> dict[str, tuple[int, int]]:
    files = [path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.exists()]
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}
