"""Files wait for room in a pod, unread."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from quartet_server.wire.messages import Encode, Pull
from quartet_server.worker.bodies import BodyBudget, ByteQueue

MIB = 1 << 20


@pytest.mark.parametrize("seed", range(20))
async def test_no_more_is_lent_than_there_is_and_every_borrower_is_served_in_order(seed):
    rng = random.Random(seed)
    queue = ByteQueue(100)
    held = {}
    served = []

    async def borrow(number, size, turns):
        async with queue.borrow(size):
            held[number] = size
            served.append(number)
            try:
                assert sum(held.values()) <= 100 or len(held) == 1
                for _ in range(turns):
                    await asyncio.sleep(0)
            finally:
                del held[number]

    tasks = [asyncio.create_task(borrow(number, rng.randrange(1, 130), rng.randrange(5))) for number in range(40)]
    leavers = rng.sample(range(40), 12)
    for number in leavers:
        await asyncio.sleep(0)
        tasks[number].cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert served == sorted(served)
    assert set(served) >= set(range(40)) - set(leavers)
    async with asyncio.timeout(5), queue.borrow(60), queue.borrow(40):  # all was given back
        pass


async def test_large_files_wait_for_each_other_and_a_photo_passes_them():
    budget = BodyBudget(2048 * MIB)
    async with AsyncExitStack() as first, AsyncExitStack() as others:
        await budget.reserve(Encode, 45 * MIB, first)
        second = asyncio.create_task(budget.reserve(Encode, 45 * MIB, others))
        await asyncio.sleep(0)
        await budget.reserve(Encode, 3 * MIB, others)
        await budget.reserve(Pull, 100, others)
        assert not second.done()
        await first.aclose()
        await second
