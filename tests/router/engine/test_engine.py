"""The engine's calls beside the steps, on the simulation's shard, while shards die or lag."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.engine import engine as engine_module
from lorikeet_router.engine.engine import Engine
from lorikeet_router.engine.interface import AdapterTraits, Job
from lorikeet_router.engine.shard_client import ShardLostError
from lorikeet_router.errors import AdapterError, GenerationError, InvalidRequestError
from tests.support.simulation import KILLER, FakeShard, ShardDiedError, adapter, digest_of, limits

INFO = InfoResponse(
    block_size=4, block_count=64, adapter_memory=100, step_tokens=32, keys_per_token=999, attention_span=999
)
TRAITS = AdapterTraits(10, 8, 50)
LATE = ShardLostError("it gave no answer; raise --shard-timeout")


class Shards:
    """A check outlasts a few steps. The folder's name says if it kills, hangs the shard, or is only slow."""

    def __init__(self, is_first):
        self.stalled = False
        self._is_first = is_first
        self._shard, self._sent, self._dead = FakeShard(limits()), asyncio.Queue(), asyncio.Event()

    async def check_adapter(self, folder, blend):
        if folder.name == "slow":
            raise LATE
        if folder.name == "amid a hang" and self._is_first:
            self.stalled = True
            asyncio.get_running_loop().call_soon(self.kill)
            raise LATE
        if folder.name == "fatal":
            self.kill()
        for _ in range(50):
            await asyncio.sleep(0)
        if self._dead.is_set():
            raise ShardLostError
        return TRAITS

    async def host_tier(self):
        return set()

    async def load_adapter(self, load):
        if load.ref.version == "broken":
            raise AdapterError("broken")
        self._shard.begin_load(load)
        self._shard.loaded.add(load.adapter)
        return digest_of(load.ref)

    async def unload_adapter(self, unload):
        self._shard.unload(unload.adapter)

    def kill(self):
        self._dead.set()

    async def watch(self):
        await self._dead.wait()
        raise ShardLostError

    async def close(self):
        self.kill()

    def send(self, step):
        self._sent.put_nowait(step)

    async def answers(self):
        while True:
            await asyncio.sleep(0)
            try:
                yield self._shard.run(await self._sent.get())
            except ShardDiedError:
                raise ShardLostError from None


@pytest.fixture(autouse=True)
def poll_every_turn(monkeypatch):
    monkeypatch.setattr(engine_module, "_POLL_SECONDS", 0, raising=False)


@asynccontextmanager
async def running(on_restart=lambda engine: None):
    async def restart(loss):
        on_restart(engine)
        await asyncio.sleep(0.06)
        return Shards(is_first=False)

    engine = Engine(Shards(is_first=True), INFO, batch_size=8)
    task = asyncio.create_task(engine.run(restart))
    await asyncio.sleep(0)
    try:
        async with asyncio.timeout(10):
            yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])


def outcomes(*calls):
    async def run():
        async with running() as engine:
            return await asyncio.gather(*(call(engine) for call in calls), return_exceptions=True)

    return asyncio.run(run())


def check(name):
    return lambda engine: engine.check_adapter(Path(name))


def test_a_check_outlives_a_request_that_kills_shards():
    traits, error = outcomes(check("good"), lambda engine: anext(engine.submit(Job((KILLER,), 1))))
    assert traits == TRAITS
    assert "on this request" in str(error)


def test_a_check_that_kills_shards_fails_alone():
    error, traits = outcomes(check("fatal"), check("good"))
    assert isinstance(error, GenerationError)
    assert traits == TRAITS


def test_a_slow_check_is_refused_as_such():
    (error,) = outcomes(check("slow"))
    assert isinstance(error, AdapterError)
    assert "--shard-timeout" in str(error)


def test_a_check_that_runs_out_of_time_on_a_hung_shard_goes_to_the_next():
    assert outcomes(check("amid a hang")) == [TRAITS]


def test_an_adapter_that_is_unloaded_during_a_restart_leaves_with_its_last_user():
    ref = adapter("a")

    def unload(engine):
        streams.append(engine.submit(Job((1, 2), 3, adapter=ref)))
        engine.unload_adapter(ref)

    async def run():
        async with running(unload) as engine:
            await engine.check_adapter(Path("amid a hang"))
            assert len([token async for token in streams[0]]) == 3
            await anext(engine.submit(Job((1,), 1)))  # a later step, so the release has been answered
            return engine.occupancy().resident_adapters

    streams = []
    assert asyncio.run(run()) == frozenset()


def test_a_pinned_adapter_stays_loaded_and_comes_back_after_a_restart():
    ref = adapter("pinned", size=50)

    async def run():
        async with running() as engine:
            await engine.pin_adapter(ref)
            for name in "abc":
                await anext(engine.submit(Job((1,), 1, adapter=adapter(name, size=50))))
            assert await engine.locate_adapters([ref]) == [("device", 0, True)]
            await engine.check_adapter(Path("amid a hang"))
            while await engine.locate_adapters([ref]) != [("device", 0, True)]:
                await asyncio.sleep(0)
            engine.unpin_adapter(ref)
            await anext(engine.submit(Job((1,), 1, adapter=adapter("whole", size=100))))
            assert await engine.locate_adapters([ref]) == [("disk", 0, False)]

    asyncio.run(run())


def test_pins_leave_room_for_one_more_adapter_and_a_successor_takes_over():
    old, new = adapter("policy", "1", 50), adapter("policy", "2", 50)

    async def run():
        async with running() as engine:
            await engine.pin_adapter(old)
            with pytest.raises(InvalidRequestError, match=r"no room for others.*--adapter-memory"):
                await engine.pin_adapter(new)
            with pytest.raises(AdapterError, match="pinned adapters leave only"):
                engine.submit(Job((1,), 1, adapter=adapter("large", size=51)))
            with pytest.raises(AdapterError, match="broken"):
                await engine.pin_adapter(adapter("policy", "broken", 50), replaces=old)
            assert [each.pinned for each in await engine.locate_adapters([old, new])] == [True, False]
            await engine.pin_adapter(new, replaces=old)
            assert [each.pinned for each in await engine.locate_adapters([old, new])] == [False, True]

    asyncio.run(run())


def test_adapters_are_located_although_the_shard_does_not_answer(monkeypatch):
    monkeypatch.setattr(engine_module, "_HOST_TIER_SECONDS", 0.01)
    monkeypatch.setattr(Shards, "host_tier", lambda _: asyncio.Event().wait())
    assert outcomes(lambda engine: engine.locate_adapters([adapter("a")])) == [[("disk", 0, False)]]


def test_a_newcomer_gets_room_although_no_event_wakes_the_planner():
    class Stuck:
        async def masks(self, taken, drafts=()):
            if taken:
                await asyncio.Event().wait()
            return [bytes([1])]

    async def newcomer(engine):
        await anext(engine.submit(Job((1,), 9, adapter=adapter("whole", size=100), constraint=Stuck())))
        return len([token async for token in engine.submit(Job((1,), 3, adapter=adapter("new")))])

    assert outcomes(newcomer) == [3]


def test_it_tells_whether_any_job_has_had_a_token():
    async def run():
        async with running() as engine:
            await engine.pool(Job((1, 2), 1), "mean")
            before = engine.has_generated
            await anext(engine.submit(Job((1, 2), 1)))
            return before, engine.has_generated

    assert asyncio.run(run()) == (False, True)


@pytest.mark.parametrize("turns", range(6))
def test_a_stop_that_meets_a_shards_death_is_not_lost(turns):
    async def restart(loss):
        await asyncio.sleep(0.01)
        raise AssertionError("it went on after the stop")

    async def run():
        task = asyncio.create_task(Engine(shards := Shards(is_first=True), INFO, batch_size=8).run(restart))
        await asyncio.sleep(0.001)
        shards.kill()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()

    asyncio.run(run())
