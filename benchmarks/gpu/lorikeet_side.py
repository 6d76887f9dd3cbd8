"""The router's engine on a real shard process: all of Lorikeet but HTTP and text."""

import asyncio
import gc
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import MIXES, Throughput, measure, shard_settings
from benchmarks.workloads import ModelFiles, adapter_names
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request
from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import AdapterRef, Job
from lorikeet_router.engine.processes import start_shards
from lorikeet_router.engine.shard_client import Shards


class Router:
    async def start(self, socket_paths: list[Path], batch_size: int, folders: list[Path]) -> None:
        shards = Shards(socket_paths)
        self.engine = Engine(shards, await shards.connect(), batch_size)
        self._running = asyncio.create_task(self.engine.run())
        self._adapters = {
            folder.name: AdapterRef(folder, "", (await self.engine.check_adapter(folder)).size_bytes)
            for folder in folders
        }

    async def stop(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])

    async def serve(self, requests: list[Request], streams: int) -> None:
        waiting = iter(requests)

        async def stream() -> None:
            for request in waiting:
                await self._complete(request)

        await asyncio.gather(*(stream() for _ in range(streams)))

    async def _complete(self, request: Request) -> None:
        adapter = self._adapters[request.adapter] if request.adapter else None
        stream = self.engine.submit(Job(tuple(request.prompt), request.new_tokens, adapter=adapter))
        tokens = [token async for token in stream]
        if len(tokens) != request.new_tokens:
            raise BenchmarkError(f"Lorikeet generated {len(tokens)} tokens instead of {request.new_tokens}.")
        if stream.cached_tokens:
            raise BenchmarkError("A prompt came from the prefix cache, which flatters Lorikeet.")


def time_lorikeet(sizes: Sizes, files: ModelFiles) -> Throughput:
    workload, router = sizes.workload, Router()
    folders = [files.adapter_root / name for name in adapter_names(workload.adapters)]
    settings = shard_settings(sizes, files)
    settings.self_test = not sizes.toy  # as in a server, which would refuse to start if it failed
    with start_shards(settings) as processes, asyncio.Runner() as runner:
        processes.wait_until_ready()
        runner.run(router.start(processes.socket_paths, workload.concurrency, folders))
        gc.freeze()  # as the server does

        def serve(requests: list[Request]) -> None:
            runner.run(router.serve(requests, workload.concurrency))

        speeds = measure(serve, files, workload, MIXES, sizes.rounds)
        longer = replace(workload, requests=workload.requests * sizes.steady_batches)
        mixes = ["distinct"] if sizes.toy else ["base", "distinct"]
        steady = measure(serve, files, longer, mixes, -(-sizes.rounds // 3), staggered=True)
        speeds |= {f"{mix}, steady": each for mix, each in steady.items()}
        runner.run(router.stop())
    engine = router.engine
    return Throughput(speeds, f"{engine.info.kernels}; {engine.eager_fallbacks} steps fitted no graph")
