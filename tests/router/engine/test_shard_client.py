"""The router's end of shard.proto, against scripted shards on real sockets."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import grpc
import pytest

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from lorikeet_proto.steps import LENGTH, framed, step_socket_path
from lorikeet_router.engine.interface import AdapterRef, SampledToken
from lorikeet_router.engine.shard_client import ShardLostError, Shards
from lorikeet_router.errors import AdapterError, GenerationError
from lorikeet_router.scheduling.plan import AdapterLoad, SchedulerOutput
from lorikeet_router.utils.fair_share import current_tenant

LOAD = AdapterLoad(7, AdapterRef(Path("/adapter"), "version", 100))


class Scripted(ShardServicer):
    def __init__(self, blocks=1, pool=1, size=1, digest=b"same", token=5):
        self.loaded = set()
        self._blocks, self._pool, self._size, self._digest, self._token = blocks, pool, size, digest, token

    async def Info(self, request, context):
        return messages.InfoResponse(block_count=self._blocks, adapter_memory=self._pool)

    async def CheckAdapter(self, request, context):
        return messages.CheckAdapterResponse(size_bytes=self._size)

    async def LoadAdapter(self, request, context):
        if self._digest is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "it is cut short")
        await asyncio.sleep(0.05)  # so that a refusal elsewhere comes first
        self.loaded.add(request.adapter)
        return messages.LoadAdapterResponse(digest=self._digest)

    async def UnloadAdapter(self, request, context):
        self.loaded.discard(request.adapter)
        return messages.UnloadAdapterResponse()

    async def steps(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
            while True:
                await reader.readexactly(*LENGTH.unpack(await reader.readexactly(LENGTH.size)))
                writer.write(
                    framed(messages.StepResponse(outcomes=[messages.Outcome(sequence=1, token=self._token)]))
                )


@asynccontextmanager
async def connected(scripts, timeout):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # tmp_path can be too long for a socket
        paths, servers = [Path(folder, str(rank)) for rank in range(len(scripts))], []
        listeners = []
        for script, path in zip(scripts, paths, strict=True):
            servers.append(grpc.aio.server())
            add_ShardServicer_to_server(script, servers[-1])
            servers[-1].add_insecure_port(f"unix:{path}")
            await servers[-1].start()
            listeners.append(await asyncio.start_unix_server(script.steps, step_socket_path(path)))
        shards = Shards(paths, timeout)
        try:
            yield shards
        finally:
            await shards.close()
            for listener in listeners:
                listener.close()
            for server in servers:
                await server.stop(None)


def ask(scripts, question, timeout=60):
    async def run():
        async with connected(scripts, timeout) as shards:
            return await question(shards)

    return asyncio.run(run())


async def first_answer(shards):
    await shards.connect()
    shards.send(SchedulerOutput([], [], []))
    return await anext(shards.answers())


def test_the_tightest_shard_sets_the_pools_and_an_adapters_size():
    scripts = [Scripted(blocks=9, pool=20, size=3), Scripted(blocks=8, pool=30, size=4)]
    info = ask(scripts, Shards.connect)
    assert (info.block_count, info.adapter_memory) == (8, 20)
    assert ask(scripts, lambda shards: shards.check_adapter(Path("/adapter"))).size_bytes == 4


def test_a_tenants_dropped_checks_keep_their_slots_and_hold_up_no_other_tenant():
    class Slow(Scripted):
        async def CheckAdapter(self, request, context):
            begun.append(request.folder)
            if request.folder == "/slow":
                await finish.wait()
            return messages.CheckAdapterResponse()

    async def check(shards, tenant, folder):
        current_tenant.set(tenant)
        await shards.check_adapter(Path(folder))

    async def flood_and_drop(shards):
        for _ in range(3):
            flood = [asyncio.create_task(check(shards, "loud", "/slow")) for _ in range(10)]
            await asyncio.create_task(check(shards, "quiet", "/quick"))
            for task in flood:
                task.cancel()
            await asyncio.wait(flood)
        finish.set()
        await check(shards, "loud", "/quick")

    begun, finish = [], asyncio.Event()
    ask([Slow()], flood_and_drop)
    assert (begun.count("/slow"), begun.count("/quick")) == (2, 4)


def test_an_adapter_is_loaded_on_every_shard():
    scripts = [Scripted(), Scripted()]
    assert ask(scripts, lambda shards: shards.load_adapter(LOAD)) == b"same"
    assert [script.loaded for script in scripts] == [{7}, {7}]


@pytest.mark.parametrize(("digest", "reason"), [(b"other", "changed while"), (None, "cut short")])
def test_an_adapter_that_one_shard_sees_otherwise_stays_on_none(digest, reason):
    scripts = [Scripted(), Scripted(digest=digest)]
    with pytest.raises(AdapterError, match=reason):
        ask(scripts, lambda shards: shards.load_adapter(LOAD))
    assert [script.loaded for script in scripts] == [set(), set()]


def test_a_token_counts_only_if_all_shards_chose_it():
    assert ask([Scripted(), Scripted()], first_answer) == [(1, SampledToken(5, 0))]
    with pytest.raises(GenerationError):
        ask([Scripted(), Scripted(token=6)], first_answer)


def test_a_shard_that_hangs_between_steps_is_found_out():
    class Hung(Scripted):
        async def Info(self, request, context):
            await asyncio.Event().wait()

    with pytest.raises(ShardLostError) as loss:
        ask([Scripted(), Hung()], Shards.watch, timeout=0.1)
    assert "--shard-timeout" in loss.value.cause


def test_calls_that_closing_cuts_off_or_precedes_report_the_loss():
    async def close_under_a_load(shards):
        under_way = asyncio.create_task(shards.load_adapter(LOAD))
        await asyncio.sleep(0)
        await shards.close()
        return await asyncio.gather(under_way, shards.load_adapter(LOAD), return_exceptions=True)

    assert list(map(type, ask([Scripted()], close_under_a_load))) == [ShardLostError] * 2
