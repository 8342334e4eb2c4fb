"""When the work queue runs a pass, and what it tells the pass."""

import asyncio

from quartet_operator.kube.queue import KeyedQueue
from quartet_server.contract.backoff import Backoff


async def run(reconcile, *keys):
    """Wakes these keys, and runs the queue until the pass over each has returned None."""
    async with asyncio.TaskGroup() as tasks:
        queue = KeyedQueue(tasks, lambda key: lambda changed: reconcile(queue, key, changed), backoff=Backoff(0, 0))
        for key in keys:
            queue.wake(key)
    return queue


async def test_wakes_during_a_pass_make_one_more_pass_after_it():
    log = []

    async def reconcile(queue, key, changed):
        log.append("start")
        if len(log) == 1:
            for _ in range(3):
                queue.wake(key)
                await asyncio.sleep(0)
        log.append("end")

    queue = await run(reconcile, "a", "a")
    assert log == ["start", "end", "start", "end"]
    assert queue.oldest_pass_age() == 0


async def test_a_pass_knows_a_timer_from_a_wake_and_a_failure_counts_as_a_wake():
    outcomes = iter([0, OSError("the API server is away"), 0, None])
    told_of_change = []

    async def reconcile(queue, key, changed):
        told_of_change.append(changed)
        outcome = next(outcomes)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    await run(reconcile, "a")
    assert told_of_change == [True, False, True, False]


async def test_a_slow_key_holds_up_no_other():
    finished = []
    other_done = asyncio.Event()

    async def reconcile(queue, key, changed):
        if key == "slow":
            await other_done.wait()
        finished.append(key)
        other_done.set()

    await run(reconcile, "slow", "quick")
    assert finished == ["quick", "slow"]
