"""Running one request's steps side by side."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")

AHEAD = 256  # items that wait for a slow client


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """The first failure cancels the other tasks and is raised as it is, since a client can be told of only one."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def together(steps: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with task_group() as group:
        tasks = [group.create_task(step) for step in steps]
    return [task.result() for task in tasks]


@asynccontextmanager
async def side_by_side(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncIterator[AsyncIterator[tuple[int, T]]]:
    """Their items as they come, each with its stream's number. Leaving the block closes them all."""
    queue: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(AHEAD)
    async with _running(_pump(number, stream, queue) for number, stream in enumerate(streams)):
        yield _drain([queue] * len(streams))


@asynccontextmanager
async def in_order(
    streams: Sequence[AsyncGenerator[T, None]], at_once: int
) -> AsyncIterator[AsyncIterator[tuple[int, T]]]:
    """The same, but all of one stream's before the next one's, although several run."""
    queues: list[asyncio.Queue[tuple[int, T] | Exception | None]] = [asyncio.Queue() for _ in streams]
    turns = asyncio.Semaphore(at_once)

    async def in_turn(number: int) -> None:
        async with turns:
            await _pump(number, streams[number], queues[number])

    async with _running(map(in_turn, range(len(streams)))):
        yield _drain(queues)


@asynccontextmanager
async def _running(steps: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _pump(
    number: int, stream: AsyncGenerator[T, None], queue: asyncio.Queue[tuple[int, T] | Exception | None]
) -> None:
    """A failure takes its place in the queue, so that what came before it is not lost."""
    try:
        async with aclosing(stream):
            async for item in stream:
                await queue.put((number, item))
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)


async def _drain(queues: list[asyncio.Queue[tuple[int, T] | Exception | None]]) -> AsyncIterator[tuple[int, T]]:
    for queue in queues:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
