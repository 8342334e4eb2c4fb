"""A worker pod's state, and its life from start to drain."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator

from quartet_server.contract.report import DeviceReport, WorkerReport
from quartet_server.contract.settings import WorkerSettings
from quartet_server.wire.client import WorkerClient
from quartet_server.worker import resources
from quartet_server.worker.embeddings import embedding_caches
from quartet_server.worker.registry import Registry
from quartet_server.worker.stages import Stages
from quartet_server.worker.supervisor import Group

NOTICE_SECONDS = 2  # gateways read each report once a second


class Pod:
    def __init__(self, settings: WorkerSettings, client: WorkerClient) -> None:
        self._budget = resources.memory_budget()
        self.groups = [Group(index, settings) for index in range(settings.data_parallel)]
        self.registry = Registry(settings, self.groups)
        self.stages = Stages(self.registry, client, embedding_caches(settings, self._budget))
        self._settings = settings
        self._draining = False
        self._calls = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def ready(self) -> bool:
        return self.registry.settled and not self._draining

    def report(self) -> WorkerReport:
        used = resources.memory_used(os.getpid(), *(pid for group in self.groups for pid in group.pids))
        devices = [DeviceReport(device="cpu", budget_bytes=self._budget, used_bytes=used)]
        for name, total, used in (accelerator for group in self.groups for accelerator in group.accelerators):
            devices.append(DeviceReport(device=name, budget_bytes=total, used_bytes=used))
        return WorkerReport(
            pod=socket.gethostname(),
            role=self._settings.role,
            stages=list(self._settings.stages),
            draining=self._draining,
            devices=devices,
            models={name: self.registry.report(name) for name in self.registry.models},
        )

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self._calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    async def drain(self) -> None:
        """The socket stays open meanwhile, since a request that is under way may still call: to pull, for one."""
        self._draining = True
        await asyncio.sleep(NOTICE_SECONDS)
        await self._idle.wait()
