"""Runs a server's models: those that it starts with, and those that are launched and terminated later."""

import asyncio
import gc
import logging
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from lorikeet_router.config import NetworkConfig, RuntimeConfig
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.errors import LaunchError
from lorikeet_router.models import Models
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.startup.inspection import inspect_model
from lorikeet_router.startup.model import LocalModel, fetch_model, log_loading, spawn_shards
from lorikeet_router.startup.shared_memory import share_memory
from lorikeet_router.storage.disk import on_own_thread
from lorikeet_router.utils.sizes import format_size

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_MOST_ENDED = 64  # launches that failed or were cancelled, and are still reported

# Makes a launched model's config from the flags that the server has chosen, and those that its caller sent.
Configure = Callable[[Mapping[str, object], Mapping[str, object]], RuntimeConfig]
Loading = Sequence[tuple[LocalModel, ShardProcesses]]


@dataclass(eq=False)
class Instance:
    """A model from its launch to its end. The statuses are Xinference's."""

    name: str
    model_id: str
    status: Literal["CREATING", "READY", "TERMINATING", "TERMINATED", "ERROR"] = "CREATING"
    stage: str = "fetching the files"
    progress: float = 0.0
    created: int = field(default_factory=lambda: int(time.time()))
    error: Exception | None = None
    runtime: ModelRuntime | None = None
    promised: Callable[[], int] = int  # the bytes that it may still take
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it is ready, or never will be
    task: asyncio.Task[None] = field(init=False)


class ModelManager:
    """Each model runs in a task of its own, so that its failure or its end touches no other."""

    def __init__(self, network: NetworkConfig, configure: Configure | None = None) -> None:
        """With `configure`, models may be launched."""
        self.models = Models(can_change=configure is not None)
        self.configure = configure
        self.instances: dict[str, Instance] = {}
        self._network = network
        self._loading = asyncio.Lock()  # a plan is right only while no other model is taking memory
        self._has_failed = asyncio.Event()

    async def adopt(self, loading: Loading) -> None:
        """Serve models whose shards are loading, and return once all are ready. Raises LaunchError."""
        self.models.launching.update(model.config.listed_names[0] for model, _ in loading)
        for model, processes in loading:
            instance = self._start(model.config, partial(self._serve, model, processes, lambda: None))
            await instance.settled.wait()
            if instance.error:
                raise instance.error

    def launch(self, config: RuntimeConfig) -> Instance:
        """Begin to fetch and load a model, whose name must not be in use."""
        return self._start(config, partial(self._fetch_and_serve, config))

    async def terminate(self, instance: Instance) -> None:
        """Cancel a launch, or stop a model once its open requests have ended. Returns with its memory."""
        if instance.status != "TERMINATING":
            instance.status = "TERMINATING"
            await self._drain(instance)
            instance.task.cancel()
        await asyncio.wait([instance.task])
        self.models.launching.discard(instance.name)
        instance.status = "TERMINATED"
        instance.settled.set()
        if self.instances.get(instance.name) is instance:
            del self.instances[instance.name]
            logger.info("The model %r is terminated", instance.name)
        _release(instance)

    async def run(self) -> None:
        """Wait until the models have failed for good, and raise the reason. Cancelling it stops them."""
        try:
            await self._has_failed.wait()
        finally:
            await self.close()
        raise next(one.error for one in reversed(self.instances.values()) if one.error)

    async def close(self) -> None:
        tasks = [one.task for one in self.instances.values()]
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut its clean-up short
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _start(self, config: RuntimeConfig, work: Callable[[Instance], Awaitable[None]]) -> Instance:
        ended = [one for one in self.instances.values() if one.task.done() and not one.runtime]
        for old in ended[:-_MOST_ENDED]:
            del self.instances[old.name]
        name = config.listed_names[0]
        instance = self.instances[name] = Instance(name, config.model.model_id)
        instance.task = asyncio.create_task(self._watch(instance, work))
        self.models.launching.add(name)
        return instance

    async def _watch(self, instance: Instance, work: Callable[[Instance], Awaitable[None]]) -> None:
        try:
            with suppress(asyncio.CancelledError):  # a cancelled task would keep the model's frames alive
                await work(instance)
        except Exception as error:
            if instance.status != "TERMINATING":
                instance.status = "ERROR"
            instance.error = error
            if not self.models.are_live:
                self._has_failed.set()
            elif self.models.are_several:
                trace = None if isinstance(error, LaunchError) else error
                logger.error("The model %r has failed: %s", instance.name, error, exc_info=trace)
                if instance.runtime:
                    instance.runtime.failure = str(error) or type(error).__name__
            if self.models.can_change:  # its frames would keep the model's tables in memory
                instance.error = error.with_traceback(None)
                error.__cause__ = error.__context__ = None
        finally:
            self.models.launching.discard(instance.name)
            instance.promised = int
            instance.settled.set()

    async def _fetch_and_serve(self, config: RuntimeConfig, instance: Instance) -> None:
        model = await on_own_thread(partial(fetch_model, config))
        instance.progress, instance.stage = 0.5, "planning the memory"
        with ExitStack() as turn:
            await self._loading.acquire()
            turn.callback(self._loading.release)
            found = await on_own_thread(partial(inspect_model, model.config, model.folder))
            (model,) = share_memory([(model, found)], self._promised(), more_may_come=True)
            instance.progress, instance.stage = 0.6, "loading the weights"
            log_loading(model)
            with spawn_shards(model) as processes:
                await self._serve(model, processes, turn.close, instance)

    async def _serve(
        self, model: LocalModel, processes: ShardProcesses, on_ready: Callable[[], None], instance: Instance
    ) -> None:
        async with ModelRuntime.attach(model, processes) as runtime:
            instance.promised = partial(_untouched, model, runtime, processes, processes.resident_bytes())
            instance.runtime, instance.status = runtime, "READY"
            instance.progress, instance.stage = 1.0, "ready"
            self.models.launching.discard(instance.name)
            self.models.add(runtime)
            self._log_limits(runtime)
            instance.settled.set()
            on_ready()
            await asyncio.wait([runtime.engine_task])

    def _log_limits(self, runtime: ModelRuntime) -> None:
        model, limits = runtime.engine.info, runtime.config.limits
        types = model.dtype + (f", with weights in {model.quantize}" if model.quantize else "")
        types += ", with the KV cache in int8" * (model.kv_cache_dtype == "int8")
        types += ", with adapters in int8" * (model.adapter_dtype == "int8")
        name = f" {runtime.name}" if self.models.are_several or self.models.launching else ""
        logger.info("Model%s: %s in %s; kernels: %s", name, model.model_type, types, model.kernels)
        logger.info(
            "Limits: %d tokens a request (%d of them input), %d requests at once, "
            "%d tokens of KV cache, %s of adapters",
            limits.max_total_tokens,
            limits.max_input_tokens,
            self._network.max_concurrent_requests,
            model.block_count * model.block_size,
            format_size(model.adapter_memory),
        )

    def _promised(self) -> Counter[str]:
        by_device: Counter[str] = Counter()
        for instance in self.instances.values():
            if instance.runtime:
                by_device[instance.runtime.engine.info.device] += instance.promised()
        return by_device

    async def _drain(self, instance: Instance) -> None:
        if runtime := instance.runtime:
            self.models.remove(runtime)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._network.graceful_termination_timeout):
                    while runtime.open_requests:
                        await asyncio.sleep(_POLL_SECONDS)


def _untouched(model: LocalModel, runtime: ModelRuntime, processes: ShardProcesses, at_start: int) -> int:
    """The part of a model's pools that the machine still counts as free."""
    info = runtime.engine.info
    if info.device != "cpu":  # a GPU's KV cache is allocated at the start
        return info.adapter_memory - runtime.engine.occupancy().adapter_bytes
    pools = (model.cache_bytes + info.adapter_memory) * model.config.hardware.num_shard
    return max(0, pools - (processes.resident_bytes() - at_start))


def _release(instance: Instance) -> None:
    """Free a model's tables, threads and helper processes, which all end when nothing refers to them."""
    if instance.runtime is None:
        return
    pipeline, instance.runtime = weakref.ref(instance.runtime.pipeline), None
    gc.collect()
    if pipeline() is not None:  # the server's start has hidden the models of that time from the collector
        gc.unfreeze()
        gc.collect()
        gc.freeze()
