"""Loads and unloads adapters beside the steps, in the order that their memory needs."""

import asyncio
import time
from collections.abc import Callable

from lorikeet_router.engine.shard import Shards
from lorikeet_router.errors import AdapterError
from lorikeet_router.jobs import AdapterRef
from lorikeet_router.scheduling.plan import AdapterLoad, AdapterUnload

# Takes the adapter, its digest or why it failed, and the seconds that loading took.
OnLoad = Callable[[AdapterRef, bytes | AdapterError, float], None]


class Loads:
    def __init__(self, shards: Shards, tasks: asyncio.TaskGroup, on_load: OnLoad) -> None:
        self._shards = shards
        self._tasks = tasks
        self._on_load = on_load
        self._last_unload: asyncio.Task[None] | None = None

    def start(self, move: AdapterLoad | AdapterUnload) -> None:
        if isinstance(move, AdapterUnload):
            self._last_unload = self._tasks.create_task(self._unload(move, self._last_unload))
        else:
            self._tasks.create_task(self._load(move, self._last_unload))

    async def _unload(self, unload: AdapterUnload, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await after
        await self._shards.unload_adapter(unload)

    async def _load(self, load: AdapterLoad, after: asyncio.Task[None] | None) -> None:
        began = time.monotonic()
        if after is not None:
            await after
        result: bytes | AdapterError
        try:
            result = await self._shards.load_adapter(load)
        except AdapterError as error:
            result = error
        self._on_load(load.ref, result, time.monotonic() - began)
