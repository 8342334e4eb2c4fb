"""`python -m quartet_server.worker --settings FILE`"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from quartet_server.contract.settings import WorkerSettings
from quartet_server.wire.client import WorkerClient
from quartet_server.wire.process import RefusedError, Service, run
from quartet_server.worker.pod import Pod
from quartet_server.worker.routes import create_app
from quartet_server.worker.supervisor import start_rank


@contextlib.asynccontextmanager
async def start(settings: WorkerSettings, token: str) -> AsyncIterator[Service]:
    if (ranks := settings.data_parallel * settings.tensor_parallel) > 1:
        raise RefusedError(
            f"{settings.role} was given {ranks} ranks (dataParallel {settings.data_parallel} x tensorParallel "
            f"{settings.tensor_parallel}), but this release runs one rank in a pod. Set both to 1, and use replicas."
        )
    async with start_rank(settings) as rank, WorkerClient(token) as client, asyncio.TaskGroup() as group:
        pod = Pod(settings, rank, client)
        tasks = [group.create_task(work) for work in (rank.listen(), *map(pod.registry.load, pod.registry.models))]
        yield Service(create_app(pod, token), pod.drain)
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    run(WorkerSettings, start)
