"""Running one request's steps side by side."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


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
