import asyncio

from lorikeet_router.engine.interface import SampledToken
from lorikeet_router.engine.stream import OutputStream, Waker

FIRST, LAST = SampledToken(1, 0), SampledToken(2, 0, finish="length")


async def waiting_readers(count):
    """Each returns its tokens' ids, and for each whether another was there already."""

    async def read(stream):
        return [(token.id, stream.has_more) async for token in stream]

    waker = Waker()
    streams = [OutputStream(waker, cancel=lambda: None) for _ in range(count)]
    readers = [asyncio.create_task(read(stream)) for stream in streams]
    await asyncio.sleep(0)
    return streams, readers


def test_the_next_step_passes_the_readers_and_the_late_ones_get_both_tokens_at_once():
    async def run():
        streams, readers = await waiting_readers(100)
        for stream in streams:
            stream.put(FIRST)
        for _ in range(5):
            await asyncio.sleep(0)
        for stream in streams:
            stream.put(LAST)
        return await asyncio.wait_for(asyncio.gather(*readers), 60)

    earliest, *_, latest = asyncio.run(run())
    assert earliest == [(1, False), (2, False)]
    assert latest == [(1, True), (2, False)]


def test_a_reader_that_has_gone_holds_up_no_other():
    async def run():
        streams, readers = await waiting_readers(20)
        for stream in streams:
            stream.put(LAST)
        for reader in readers[:-1]:
            reader.cancel()
        return await asyncio.wait_for(readers[-1], 60)

    assert asyncio.run(run()) == [(2, False)]
