import asyncio

from quartet_operator.kube.queue import KeyedQueue


async def run(passes, *keys):
    """Until every key's pass has returned None."""
    async with asyncio.TaskGroup() as tasks:
        queue = KeyedQueue(tasks, lambda key: lambda changed: passes(queue, key, changed), retry_seconds=(0, 0))
        for key in keys:
            queue.wake(key)
    return queue


async def test_wakes_during_a_pass_make_one_more_pass_after_it():
    log = []

    async def passes(queue, key, changed):
        log.append("start")
        if len(log) == 1:
            for _ in range(3):
                queue.wake(key)
                await asyncio.sleep(0)
        log.append("end")

    queue = await run(passes, "a", "a")
    assert log == ["start", "end", "start", "end"]
    assert queue.oldest_pass_age() == 0


async def test_a_pass_knows_a_timer_from_a_wake_and_a_failure_counts_as_a_wake():
    outcomes, seen = iter([0, OSError("the API server is away"), 0, None]), []

    async def passes(queue, key, changed):
        seen.append(changed)
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    await run(passes, "a")
    assert seen == [True, False, True, False]


async def test_a_slow_key_holds_up_no_other():
    finished, other_done = [], asyncio.Event()

    async def passes(queue, key, changed):
        if key == "slow":
            await other_done.wait()
        finished.append(key)
        other_done.set()

    await run(passes, "slow", "quick")
    assert finished == ["quick", "slow"]
