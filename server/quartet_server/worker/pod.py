"""A worker pod's state, and its life from start to drain."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

from quartet_server.contract.report import MemoryOrder, MemoryResult, WorkerReport
from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime import resources
from quartet_server.wire.client import WorkerClient
from quartet_server.worker.admission import Registry
from quartet_server.worker.embedding_cache import embedding_caches
from quartet_server.worker.handlers import Stages
from quartet_server.worker.ranks.data_parallel import DataParallelGroup
from quartet_server.worker.residency.accounting import MemoryAccounting
from quartet_server.worker.residency.controller import ResidencyController

NOTICE_SECONDS = 2  # gateways read each report once a second


class Worker:
    def __init__(self, settings: WorkerSettings, client: WorkerClient, tasks: asyncio.TaskGroup) -> None:
        caches = embedding_caches(settings, resources.memory_budget())
        self.crew = DataParallelGroup(settings, caches.values())
        self.residency = ResidencyController(
            MemoryAccounting(settings.role, self.crew, settings.memory), self.crew, tasks
        )
        self.stages = Stages(Registry(settings, self.crew, self.residency), client, caches)
        self._settings = settings
        self._has_settled = False
        self._draining = False
        self._calls = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self.configure(settings)
        groups = (group.run(self.residency.wake, self.residency.relieve) for group in self.crew.groups)
        self.tasks = [tasks.create_task(work) for work in (self.residency.run(), *groups)]

    def configure(self, settings: WorkerSettings) -> None:
        """Takes what may change while the pod runs."""
        self._required = settings.required
        self.crew.gpu_budget = settings.memory.gpu_budget
        self.residency.configure(settings.models, settings.memory)

    @property
    def ready(self) -> bool:
        """Once each of its first models has been tried. One that is added later does not take the pod out."""
        if not self._has_settled and all(model.tried for model in self.residency.models.values()):
            reports = self.residency.ledger.reports()
            self._has_settled = not any(reports[name].error for name in self._required if name in reports)
        return self._has_settled and any(self.crew.up) and not self._draining

    def report(self) -> WorkerReport:
        report = WorkerReport(
            pod=socket.gethostname(),
            role=self._settings.role,
            stages=list(self._settings.stages),
            draining=self._draining,
            devices=self.crew.devices(),
            models=self.residency.ledger.reports(),
        )
        for name, model in report.models.items():
            model.kv_use, model.on_trial = self.crew.kv_use(name), name in self._required
        report.device.reserved_bytes = self.residency.ledger.reserved()
        return report

    async def obey(self, order: MemoryOrder) -> MemoryResult:
        size = await self.residency.obey(order)
        return MemoryResult(done=size is not None, size=size or 0, report=self.report())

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
