"""The decoding pool's policy, on simulated tasks."""

import random
from collections import Counter

import pytest

from quartet_server.media import pool
from quartet_server.media.pool import LARGE_SHARE, THREADS_PER_LANE, DecodingPool, Task, next_task
from quartet_server.media.preparation import Cost
from quartet_server.wire.errors import ServingError
from tests.support.deployment import eventually

ROOM = 100


@pytest.mark.parametrize("seed", range(20))
def test_memory_and_threads_stay_bounded_and_no_task_starves(seed):
    """New claimants never stop coming with small tasks, and yet every one of the first tasks starts."""
    generator = random.Random(seed)

    def task(turn, small, most):
        return Task(generator.choice(["image", "audio"]), f"{turn}", small, generator.randint(1, most), turn=turn)

    first = [task(turn, generator.random() < 0.5, int(LARGE_SHARE * ROOM)) for turn in range(20)]
    waiting = list(first)
    started = []
    for turn in range(20, 400):
        if len(waiting) < 30:
            waiting.append(task(turn, True, 30))
        while (chosen := next_task(waiting, started, ROOM)) is not None:
            waiting.remove(chosen)
            started.append(chosen)
            chosen.running = True
        assert sum(task.size for task in started) <= ROOM
        assert sum(task.size for task in started if not task.small) <= LARGE_SHARE * ROOM
        assert max(Counter(task.lane for task in started).values()) <= THREADS_PER_LANE
        started.remove(generator.choice(started))
    assert not set(first) & set(waiting)


def test_a_small_task_passes_a_large_one_that_waits_for_memory():
    running = Task("image", "a", False, 70, running=True)
    large = Task("image", "b", False, 70, turn=1)
    small = Task("image", "c", True, 25, turn=2)
    assert next_task([large, small], [running], ROOM) is small


def test_claimants_take_turns():
    decoding = DecodingPool()
    order = []

    def submit(claimant, size):
        return decoding.submit("image", claimant, Cost(size, True), 0, lambda _: order.append(claimant) or size)

    alone = pool.LEAST_ROOM_BYTES  # so that they start one at a time
    tasks = [submit("many", alone) for _ in range(4)] + [submit("one", alone)]
    for _ in tasks:
        eventually(lambda: not decoding.stalled_seconds())
        decoding.release(*decoding._started)
    assert order.index("one") <= 2


def test_work_that_takes_too_long_gets_a_400(monkeypatch):
    monkeypatch.setattr(pool, "MAX_DECODING_SECONDS", -1)
    errors = []

    def work(keep_going):
        try:
            keep_going()
        except ServingError as error:
            errors.append((error.status, error.code))
        return 0

    DecodingPool().submit("audio", "a", Cost(1, True), 0, work)
    eventually(lambda: errors == [(400, "invalid_audio")])
