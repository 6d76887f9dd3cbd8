"""Puts the parrot engine in place of a real model, for `LLM` and `run-batch`, which start their own."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.startup.named_adapters import with_adapters_resolved
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter
from tests.support.live_app import TEMPLATE, ParrotEngine
from tests.support.tiny_tokenizers import write_tokenizer


def use_parrot(patch, folder):
    """Return the engine. The model is `folder`/model, and the adapters a and b in `folder`/adapters."""
    engine = ParrotEngine(write_tokenizer(folder / "model"))
    for name in "ab":
        if not (folder / "adapters" / name).exists():
            write_adapter(folder / "adapters" / name, f"I am {name}".encode())

    @asynccontextmanager
    async def start(config):
        config = replace(
            with_adapters_resolved(config),
            limits=replace(config.limits, max_input_tokens=199, max_total_tokens=200),
            sources=replace(
                config.sources, adapter_cache=folder / "copies", allowed_adapter_sources=("local",)
            ),
        )
        runtime = ModelRuntime(config, engine, Tokenizer.load(Path(folder, "model"), chat_template=TEMPLATE))
        runtime.engine_task = asyncio.create_task(asyncio.Event().wait())
        try:
            await runtime.registry.preload()
            yield runtime
        finally:
            runtime.engine_task.cancel()

    patch.setattr(ModelRuntime, "start", start)
    return engine
