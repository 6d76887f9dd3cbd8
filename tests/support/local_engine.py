"""The real engine and scheduler, on a shard in this process."""

import asyncio
from contextlib import asynccontextmanager

from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import AdapterRef
from lorikeet_router.engine.messages import outcomes_of, step_message


class LocalShards:
    def __init__(self, shard):
        self.steps = []
        self._shard, self._sent = shard, asyncio.Queue()

    async def load_adapter(self, load):
        self._shard.load(load.ref.folder, load.adapter)
        return str(load.ref.folder).encode()

    async def watch(self):
        pass

    async def close(self):
        pass

    def send(self, step):
        self.steps.append(step)
        self._sent.put_nowait(step_message(step))

    async def answers(self):
        while True:
            await asyncio.sleep(0)
            yield outcomes_of(self._shard.step(await self._sent.get()))


@asynccontextmanager
async def running(shards, info, speculate=0):
    engine = Engine(shards, info, batch_size=8, speculate=speculate)
    task = asyncio.create_task(engine.run())
    await asyncio.sleep(0)
    try:
        yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()


async def answer(engine, job, pooling=None):
    """A vector, or the prompt's logprobs and the generated tokens."""
    if pooling:
        return await engine.pool(job, pooling)
    stream = engine.submit(job)
    tokens = [token async for token in stream]
    return stream.prompt_logprobs, tokens


def together(shard, *jobs, speculate=0):
    """Each is a Job, or a Job and a pooling. Returns their answers or errors, and the steps."""

    async def run():
        async with running(shards := LocalShards(shard), shard.model.info, speculate) as engine:
            calls = [answer(engine, *(job if isinstance(job, tuple) else [job])) for job in jobs]
            return await asyncio.gather(*calls, return_exceptions=True), shards.steps

    return asyncio.run(run())


def ref(shard, folder):
    traits = shard.loader.check(folder)
    return AdapterRef(folder, "", traits.size_bytes, tuple(traits.invocation))


class Cycle:
    """A constraint that allows the ids whose remainder by 3 is that of the last token plus one."""

    def __init__(self, vocab_size=96):
        self.taken = []
        self._vocab_size = vocab_size

    def allowed(self, taken):
        return range((taken[-1] + 1) % 3 if taken else 0, self._vocab_size, 3)

    async def masks(self, taken, drafts=()):
        self.taken += taken
        allowed = [self.allowed(self.taken)]
        for draft in drafts:
            if draft not in allowed[-1]:
                break
            allowed.append(self.allowed([draft]))
        size = -(-self._vocab_size // 8)
        return [sum(1 << token for token in each).to_bytes(size, "little") for each in allowed]
