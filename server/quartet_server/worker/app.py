"""Wiring: a worker pod's parts, behind HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime import tracing
from quartet_server.runtime.process import Service
from quartet_server.wire.client import WorkerClient
from quartet_server.worker.nodes.follower import Follower
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.nodes.place import GroupPlace
from quartet_server.worker.pod import Worker
from quartet_server.worker.routes import create_app, create_follower_app

STALL_SECONDS = 600  # a gateway reads no faster than its client, and has its own, shorter deadline for that


@contextlib.asynccontextmanager
async def start(settings: WorkerSettings, token: str) -> AsyncIterator[Service[WorkerSettings]]:
    """Starts the pod's ranks and its residency controller, and stops them when the block is left."""
    place = GroupPlace.read(settings.nodes)
    with tracing.exporting(settings.role):
        async with WorkerClient(token) as client, asyncio.TaskGroup() as background:
            if place.node:
                follower = Follower(settings, place, client)
                yield Service(create_follower_app(follower, token), follower.drain, lambda _: None)
                follower.stop()
                return
            pod = Worker(settings, client, FollowerPods(settings, place, client, token), background)
            yield Service(create_app(pod, token), pod.drain, pod.configure, STALL_SECONDS)
            for task in pod.tasks:
                task.cancel()
