"""The rules of the gateway's memory budget."""

import asyncio
import random

import pytest

from quartet_server.gateway import memory
from quartet_server.gateway.memory import MemoryBudget, request_capacity
from quartet_server.wire.errors import ServingError

MIB = 1 << 20


@pytest.mark.parametrize(
    ("available", "has_limit", "largest_request", "capacity"),
    [
        (2048, True, 192, 1024),
        (256, True, 192, 128),
        (64_000, False, 192, 512),
        (64_000, False, 3072, 6144),
        (600, False, 192, 300),
    ],
)
def test_requests_get_half_of_the_limit(monkeypatch, available, has_limit, largest_request, capacity):
    monkeypatch.setattr(memory, "memory_budget", lambda environment: available * MIB)
    environment = {"QUARTET_MEMORY_LIMIT": str(available * MIB)} if has_limit else {}
    assert request_capacity(largest_request * MIB, environment) == capacity * MIB


@pytest.mark.parametrize("seed", range(5))
def test_large_requests_never_take_the_room_of_a_smaller_one(seed):
    generator = random.Random(seed)
    budget = MemoryBudget(512 * MIB)
    smallest = generator.randrange(MIB, 100 * MIB)
    accounts = []
    for _ in range(300):
        account = memory.MemoryAccount(budget)
        size = generator.randrange(smallest, 3 * smallest)
        if account.has_room(size):
            account.charge(size, "A body")
            accounts.append(account)
        elif generator.random() < 0.2:
            accounts.pop(generator.randrange(len(accounts))).close()
        assert budget.used == sum(account.held for account in accounts) <= budget.capacity
        assert memory.MemoryAccount(budget).has_room(smallest // 4)


def test_what_can_never_fit_is_a_400_and_what_does_not_fit_now_is_a_429():
    budget = MemoryBudget(100 * MIB)
    with budget.account() as first, budget.account() as second:
        first.charge(50 * MIB, "The first")
        with pytest.raises(ServingError, match="The second would bring this request to 80") as never:
            second.charge(80 * MIB, "The second")
        with pytest.raises(ServingError) as not_now:
            second.charge(50 * MIB, "The second")
    assert never.value.status == 400
    assert not_now.value.status == 429
    assert budget.used == 0


async def test_a_request_waits_until_another_has_ended():
    budget = MemoryBudget(100 * MIB)
    with budget.account() as second:
        with budget.account() as first:
            first.charge(50 * MIB, "The first")
            waiting = asyncio.create_task(second.wait_for_room(50 * MIB))
            await asyncio.sleep(0)
            first.release(MIB)
            await asyncio.sleep(0)
            assert budget.waiting == 1
        await waiting
        second.charge(50 * MIB, "The second")
    assert budget.waiting == 0
