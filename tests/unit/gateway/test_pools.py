"""Work on threads: which work waits for which, and what becomes of it when its request ends."""

import asyncio
import contextvars
import threading
import weakref

import pytest

from quartet_server.gateway.pools import MEDIUM_BYTES, SMALL_BYTES, WorkPool, stop_if_abandoned
from tests.unit.gateway.scripted import until

LARGE = MEDIUM_BYTES + 1


@pytest.fixture
def gate():
    """What blocked work waits for. It is opened at the end, so that no thread outlives a failed test."""
    gate = threading.Event()
    yield gate
    gate.set()


async def test_work_passes_all_that_is_larger_or_of_another_kind(gate):
    pool = WorkPool("test")
    blocked = [asyncio.create_task(pool.run(size, gate.wait)) for size in [LARGE, SMALL_BYTES + 1] * 50]
    await asyncio.sleep(0)

    assert await pool.run(SMALL_BYTES, str.upper, "small") == "SMALL"
    assert await WorkPool("other").run(LARGE, str.upper, "large") == "LARGE"
    assert not any(task.done() for task in blocked)
    gate.set()
    await asyncio.gather(*blocked)


async def test_work_that_has_not_begun_is_dropped_with_what_it_holds(gate):
    pool = WorkPool("test")
    done = []
    first = asyncio.create_task(pool.run(LARGE, gate.wait))
    body = {"large"}
    held = weakref.ref(body)
    waiting = asyncio.create_task(pool.run(LARGE, done.append, body))
    await asyncio.sleep(0)

    waiting.cancel()
    await asyncio.wait([waiting])
    del body, waiting
    await until(lambda: held() is None)

    gate.set()
    await first
    await pool.run(LARGE, done.append, "next")
    assert done == ["next"]


async def test_work_that_has_begun_stops_before_its_next_piece(gate):
    pool = WorkPool("test")
    pieces = []

    def work():
        for piece in range(100):
            stop_if_abandoned()
            pieces.append(piece)
            gate.wait()

    running = asyncio.create_task(pool.run(LARGE, work))
    await until(lambda: pieces)
    running.cancel()
    await asyncio.wait([running])
    gate.set()

    await pool.run(LARGE, stop_if_abandoned)
    assert pieces == [0]


async def test_work_sees_its_requests_context():
    request_id = contextvars.ContextVar("request_id")
    request_id.set("mine")
    assert await WorkPool("test").run(0, request_id.get) == "mine"
