"""Running one request's steps side by side."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

MAX_QUEUED_ITEMS = 8  # how far the streams may run ahead of a slow client. One item can be a sentence's sound.

# Each stream puts in its numbered items, and then either its error or None for its end.
_ItemQueue: TypeAlias = asyncio.Queue[tuple[int, T] | Exception | None]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises only its first failure, unwrapped, since a client can be told of only one."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def together(steps: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the steps at once and returns their results in order. The first failure cancels the others."""
    async with task_group() as group:
        tasks = [group.create_task(step) for step in steps]
    return [task.result() for task in tasks]


@asynccontextmanager
async def side_by_side(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncIterator[AsyncIterator[tuple[int, T]]]:
    """Gives the streams' items as they come, each with its stream's number. Leaving the block closes them all."""
    if len(streams) == 1:  # as most are. A queue and a second task would double what each item costs the event loop.
        async with aclosing(streams[0]) as stream:
            yield ((0, item) async for item in stream)
        return
    queue: _ItemQueue[T] = asyncio.Queue(MAX_QUEUED_ITEMS)
    async with _running(_pump(number, stream, queue) for number, stream in enumerate(streams)):
        yield _drain([queue] * len(streams))  # the one queue gets an end from every stream


@asynccontextmanager
async def in_order(
    streams: Sequence[AsyncGenerator[T, None]], at_once: int
) -> AsyncIterator[AsyncIterator[tuple[int, T]]]:
    """Like `side_by_side`, but gives all of one stream's items before the next one's, while `at_once` of them run."""
    queues: list[_ItemQueue[T]] = [asyncio.Queue() for _ in streams]
    turns = asyncio.Semaphore(at_once)

    async def pump_in_turn(number: int) -> None:
        async with turns:
            await _pump(number, streams[number], queues[number])

    async with _running(map(pump_in_turn, range(len(streams)))):
        yield _drain(queues)


@asynccontextmanager
async def _running(steps: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Runs the steps in the background until the block is left."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _pump(number: int, stream: AsyncGenerator[T, None], queue: _ItemQueue[T]) -> None:
    """Copies a stream into a queue. A failure takes its place there, so that what came before it is not lost."""
    try:
        async with aclosing(stream):
            async for item in stream:
                await queue.put((number, item))
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)


async def _drain(queues: list[_ItemQueue[T]]) -> AsyncIterator[tuple[int, T]]:
    """Reads each queue in turn up to a stream's end."""
    for queue in queues:
        while True:
            item = await queue.get()
            if item is None:
                break
            if isinstance(item, Exception):
                raise item
            yield item
