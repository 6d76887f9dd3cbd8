"""One running model. The HTTP routes, the gRPC service and `inspect --verify` are each given a runtime."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self

from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.config import HardwareConfig, RuntimeConfig
from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import Job, TokenEngine
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.engine.shard_client import ShardLostError, Shards
from lorikeet_router.engine.supervisor import Supervisor
from lorikeet_router.errors import AdapterError, LaunchError, RequestError
from lorikeet_router.monitoring.counts import EngineCounts, RequestCounts
from lorikeet_router.pipeline.pipeline import Pipeline
from lorikeet_router.startup.inspection import resolve_limits
from lorikeet_router.startup.model import LocalModel, fetch_model, load_tokenizer, spawn_shards
from lorikeet_router.storage.disk import on_own_thread
from lorikeet_router.storage.files import MODEL_CONFIG
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# Version 0.1.0 served these, and their clients expect a model's thoughts in `content`.
_FIRST_FAMILIES = {"gemma2", "gemma3_text", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3"}
_FIRST_FAMILIES |= {"phi", "phi-msft", "mixformer-sequential"}


class ModelRuntime:
    """A model's engine, tokenizer, adapter registry and pipeline. It opens no port and handles no signal.

    `start` runs a real model. The plain constructor takes any engine, and starts nothing.
    """

    # Set by `start`. It ends if a lost shard can't be replaced, and cancelling it fails the open requests.
    engine_task: asyncio.Task[None]

    def __init__(
        self,
        config: RuntimeConfig,
        engine: TokenEngine,
        tokenizer: Tokenizer,
        counts: EngineCounts | None = None,
    ) -> None:
        """`counts` is the observer that the engine was given."""
        if config.generation.reasoning_parser is None and engine.info.model_type not in _FIRST_FAMILIES:
            config = replace(config, generation=replace(config.generation, reasoning_parser="auto"))
        self.config = config
        self.engine = engine
        self.tokenizer = tokenizer
        self.counts = counts or EngineCounts()
        self.requests = RequestCounts()
        self.open_requests = 0  # a termination waits for them
        self.failure = ""  # why the model has stopped for good, on a server that goes on without it
        self.registry = AdapterRegistry(config, engine, tokenizer)
        self.pipeline = Pipeline(config, engine, tokenizer, self.registry)

    @property
    def name(self) -> str:
        return self.config.listed_names[0]

    @classmethod
    @asynccontextmanager
    async def start(cls, config: RuntimeConfig) -> AsyncIterator[Self]:
        """Fetch and load a model, and run it for the length of the block. Raises LaunchError."""
        model = await on_own_thread(partial(fetch_model, config))
        with spawn_shards(model) as processes:
            async with cls.attach(model, processes) as runtime:
                yield runtime

    @classmethod
    @asynccontextmanager
    async def attach(cls, model: LocalModel, processes: ShardProcesses) -> AsyncIterator[Self]:
        """The second half of `start`, for a caller that spawned the shards before importing this module."""
        try:
            async with cls._connect(model, processes) as runtime:
                yield runtime
        finally:
            await on_own_thread(processes.close)  # a large process takes a second to end

    @classmethod
    @asynccontextmanager
    async def _connect(cls, model: LocalModel, processes: ShardProcesses) -> AsyncIterator[Self]:
        tokenizer = await _load_tokenizer(model, processes)
        await _wait_until_ready(processes)
        config, hardware = model.config, model.config.hardware
        shards = Shards(processes.socket_paths, hardware.shard_timeout)
        try:
            info, counts = await shards.connect(), EngineCounts()
            limits = resolve_limits(config.limits, info.context_length, info.block_count * info.block_size)
            _warn_of_idle_flags(config, info)
            engine = Engine(
                shards, info, limits.max_batch_size, limits.prefix_caching, hardware.speculate, counts
            )
            runtime = cls(replace(config, limits=limits), engine, tokenizer, counts)
            supervisor = Supervisor(processes, info, hardware.shard_timeout)
            task = runtime.engine_task = asyncio.create_task(engine.run(supervisor.restart))
            try:
                await runtime._preload()
                await runtime._check_embedding_dim()
                yield runtime
            finally:
                task.cancel()
                await asyncio.wait([task])
                runtime.pipeline.close()
            if not task.cancelled():
                task.result()
        except ShardLostError as error:
            raise LaunchError(await on_own_thread(processes.explain_exit)) from error
        finally:
            await shards.close()

    async def _preload(self) -> None:
        try:
            size = await self.registry.preload()
        except AdapterError as error:
            raise LaunchError(f"can't preload {error}") from error
        if size > self.engine.info.adapter_memory:
            logger.warning(
                "The preloaded adapters take %s, so not all stay in the pool; raise --adapter-memory",
                format_size(size),
            )

    async def _check_embedding_dim(self) -> None:
        """Only warn, since everything but embeddings works whatever the flag says."""
        if wanted := self.config.generation.embedding_dim:
            with suppress(RequestError):
                if wanted > (size := len(await self.engine.pool(Job((0,), 1, is_probe=True), "last"))):
                    logger.warning(
                        "--embedding-dim is %d and the model has %d dimensions, so a request for embeddings "
                        "fails unless it sets `dimensions`; lower the flag",
                        *(wanted, size),
                    )


async def _load_tokenizer(model: LocalModel, processes: ShardProcesses) -> Tokenizer:
    try:
        return await on_own_thread(partial(load_tokenizer, model.config, model.folder))
    except LaunchError:
        if not (model.folder / MODEL_CONFIG).exists():
            await _wait_until_ready(processes)  # the folder holds no model, which the shard explains better
        raise


async def _wait_until_ready(processes: ShardProcesses) -> None:
    """Wait in short spells, so that a cancellation leaves no thread behind."""
    while not await on_own_thread(partial(processes.wait_until_ready, _POLL_SECONDS)):
        pass


def _warn_of_idle_flags(config: RuntimeConfig, info: InfoResponse) -> None:
    hardware = config.hardware
    if lacks := config.model.lacks:
        logger.warning("transformers runs this model, one request at a time, and lacks %s", ", ".join(lacks))
    if hardware.speculate and len(info.step_costs) < 2:
        logger.warning("--speculate is ignored, since a step has no row for a guess; raise --max-batch-size")
    gpu_only = {
        "--cuda-memory-fraction": hardware.cuda_memory_fraction != HardwareConfig.cuda_memory_fraction,
        "--eager": hardware.eager,
        "--cuda-graphs": hardware.cuda_graphs not in (HardwareConfig.cuda_graphs, ()),
        "--adapter-host-memory": config.adapters.adapter_host_memory is not None,
    }
    for flag, is_given in gpu_only.items():
        if is_given and info.device == "cpu" and not info.kernels.startswith("gpu"):
            logger.warning("%s has no effect: the model runs on the CPU", flag)
