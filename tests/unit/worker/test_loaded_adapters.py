"""The adapters in one replica's memory, under random requests."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from quartet_server.worker.ranks.loaded_adapters import LoadedAdapters


@pytest.mark.looptime
@pytest.mark.parametrize("seed", range(30))
async def test_a_held_adapter_is_loaded_the_limit_holds_and_every_request_gets_its_turn(seed):
    chance = random.Random(seed)
    most = chance.randint(1, 4)
    in_rank = set()
    held = Counter()
    served = []

    def unload(name):
        assert not held[name]
        in_rank.remove(name)

    async def request(name):
        async def load():
            assert name not in in_rank
            await asyncio.sleep(chance.random())
            if chance.random() < 0.1:
                raise OSError
            in_rank.add(name)
            assert len(in_rank) <= most
            return 10

        await asyncio.sleep(20 * chance.random())
        with contextlib.suppress(OSError, TimeoutError):
            async with asyncio.timeout(chance.choice([0.5, 1000, 1000])), adapters.hold(name, most, load):
                held[name] += 1
                try:
                    assert name in in_rank
                    await asyncio.sleep(3 * chance.random())
                    assert name in in_rank
                finally:
                    held[name] -= 1
                served.append(name)

    adapters = LoadedAdapters(unload)
    async with asyncio.timeout(500):
        await asyncio.gather(*(request(str(chance.randrange(7))) for _ in range(60)))
    await asyncio.sleep(2)
    assert len(served) > 20
    assert adapters.idle_bytes == adapters.nbytes == 10 * len(in_rank)
    adapters.drop_idle()
    assert not in_rank


@pytest.mark.looptime
async def test_requests_that_overlap_for_ever_do_not_keep_another_adapter_out():
    async def use(name, seconds):
        async with adapters.hold(name, 1, lambda: asyncio.sleep(0, 10)):
            await asyncio.sleep(seconds)

    async def flood():
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(use("busy", 5))
                await asyncio.sleep(1)

    adapters = LoadedAdapters(lambda _: None)
    flooding = asyncio.create_task(flood())
    await asyncio.sleep(10)
    start = asyncio.get_running_loop().time()
    await asyncio.wait_for(use("other", 0), 60)
    assert asyncio.get_running_loop().time() - start <= 5.1
    flooding.cancel()
