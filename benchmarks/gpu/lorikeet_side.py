"""The router's engine on a real shard process: all of Lorikeet but HTTP and text."""

import asyncio
import gc
from pathlib import Path

from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import DTYPE, MIXES, Throughput, measure
from benchmarks.workloads import ModelFiles, adapter_names
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request
from lorikeet_proto.shard_pb2 import Settings
from lorikeet_router.config.model import DEFAULT_GRAPH_SIZES
from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import AdapterRef, Job
from lorikeet_router.engine.processes import start_shards
from lorikeet_router.engine.shard_client import Shards


class Router:
    async def start(self, socket_paths: list[Path], batch_size: int, folders: list[Path]) -> None:
        shards = Shards(socket_paths)
        self.engine = Engine(shards, await shards.info(), batch_size)
        self._running = asyncio.create_task(self.engine.run())
        self._adapters = {
            folder.name: AdapterRef(folder, "", (await self.engine.check_adapter(folder)).size_bytes)
            for folder in folders
        }

    async def stop(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])

    async def serve(self, requests: list[Request]) -> None:
        await asyncio.gather(*map(self._complete, requests))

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
    settings = Settings(
        model_folder=str(files.model),
        dtype=DTYPE,
        device=sizes.device,
        kernels="gpu",
        shards=1,
        batch_size=workload.concurrency,
        cuda_memory_fraction=1,
        graph_sizes=DEFAULT_GRAPH_SIZES,
    )
    folders = [files.adapter_root / name for name in adapter_names(workload.adapters)]
    with start_shards(settings) as processes, asyncio.Runner() as runner:
        processes.wait_until_ready()
        runner.run(router.start(processes.socket_paths, workload.concurrency, folders))
        gc.freeze()  # as the server does
        speeds = measure(lambda batch: runner.run(router.serve(batch)), files, workload, MIXES, sizes.rounds)
        runner.run(router.stop())
    engine = router.engine
    return Throughput(speeds, f"{engine.info.kernels}; {engine.eager_fallbacks} steps fitted no graph")
