"""A worker pod's parts put together, and its life from start to drain."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator

from quartet_server.contract.report import FEATURES, MemoryOrder, MemoryResult, WorkerReport
from quartet_server.contract.settings import WorkerSettings
from quartet_server.runtime import resources
from quartet_server.wire.client import WorkerClient
from quartet_server.worker.adapters.files import AdapterFiles
from quartet_server.worker.adapters.memory import AdapterMemory
from quartet_server.worker.admission import AdmissionControl
from quartet_server.worker.bodies import BodyBudget
from quartet_server.worker.embedding_cache import embedding_caches
from quartet_server.worker.handlers import Handlers
from quartet_server.worker.nodes.followers import FollowerPods
from quartet_server.worker.ranks.data_parallel import DataParallelRanks
from quartet_server.worker.residency import accounting
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.entry import ModelEntry
from quartet_server.worker.residency.inventory import ModelInventory
from quartet_server.worker.residency.reports import model_reports
from quartet_server.worker.residency.snapshot import State

DRAIN_NOTICE_SECONDS = 2
"""The time in which every gateway learns that the pod drains. Gateways read each report once a second."""

ADAPTER_WAIT_SECONDS = 30
"""After its models, a new pod waits so long for its adapters. A store that is down thus holds up no rollout."""


class Worker:
    """One worker pod. Making it starts the ranks and the residency controller, as `tasks`."""

    def __init__(
        self, settings: WorkerSettings, client: WorkerClient, followers: FollowerPods, tasks: asyncio.TaskGroup
    ) -> None:
        caches = embedding_caches(settings, resources.memory_budget())
        self.bodies = BodyBudget(resources.memory_budget())
        self.ranks = DataParallelRanks(settings, caches.values(), followers)
        self._inventory = ModelInventory(settings.role, self.ranks, settings.memory)
        self.residency = ResidencyController(self._inventory, self.ranks, tasks)
        self._adapter_files = AdapterFiles(settings, self.ranks, tasks)
        self.adapters = AdapterMemory(self._adapter_files, self.ranks, self.residency)
        self.handlers = Handlers(AdmissionControl(settings, self.ranks, self.residency, self.adapters), client, caches)
        self._settings = settings
        self._first_loads_over = False
        self._adapters_due_at: float | None = None
        self._draining = False
        self._open_calls = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self.configure(settings)
        self.tasks: list[asyncio.Task[None]] = [tasks.create_task(self.residency.run())]
        self.tasks[0].add_done_callback(lambda _: self._adapter_files.stop())
        for replica in self.ranks.replicas:
            self.tasks.append(tasks.create_task(replica.run(self.residency.wake, self.residency.relieve)))
        if followers:
            self.tasks += [tasks.create_task(followers.watch()), tasks.create_task(self._keep_group_whole())]

    def configure(self, settings: WorkerSettings) -> None:
        """Takes the settings that may change while the pod runs."""
        self._required_models = settings.required
        self.ranks.gpu_budget = settings.memory.gpu_budget
        self.residency.configure(settings.models, settings.memory)
        self._adapter_files.follow(self.residency.models)

    @property
    def ready(self) -> bool:
        """The answer to the readiness probe.

        The pod becomes ready once each of its first models has been tried, unless a required one has failed. A model
        that is added later does not take it out of service.
        """
        models = self.residency.models.values()
        if (
            not self._first_loads_over
            and all(model.first_load_over for model in models)
            and self._has_waited_for_adapters()
        ):
            reports = model_reports(self._inventory.snapshot())
            self._first_loads_over = not any(reports[name].error for name in self._required_models if name in reports)
        is_serving = any(self.ranks.up) and not any(map(self._awaits_its_group, models))
        return self._first_loads_over and is_serving and not self._is_draining

    def _has_waited_for_adapters(self) -> bool:
        self._adapters_due_at = self._adapters_due_at or time.monotonic() + ADAPTER_WAIT_SECONDS
        return self._adapter_files.all_were_tried or time.monotonic() >= self._adapters_due_at

    def _awaits_its_group(self, model: ModelEntry) -> bool:
        """A pod's successor has to download the model before any replica that it is part of can have it again."""
        is_loaded = any(model.name in replica.loaded for replica in self.ranks.replicas)
        has_parts = bool(model.profile and model.profile.stages)
        return bool(self.ranks.followers) and model.state is State.RESIDENT and has_parts and not is_loaded

    @property
    def _is_draining(self) -> bool:
        return self._draining or self.ranks.followers.draining

    def report(self) -> WorkerReport:
        devices = self.ranks.devices()
        snapshot = self._inventory.snapshot(self.ranks.use_of_models_device(devices))
        report = WorkerReport(
            pod=socket.gethostname(),
            role=self._settings.role,
            stages=list(self._settings.stages),
            features=list(FEATURES),
            draining=self._is_draining,
            devices=devices,
            models=model_reports(snapshot),
        )
        for name, model in report.models.items():
            model.adapters = self._adapter_files.reports(self.residency.models[name])
            model.kv_use = self.ranks.kv_use(name)
            model.notes += self.ranks.notes(name)
            model.on_trial = name in self._required_models
            if model.state == "ready" and self._awaits_its_group(self.residency.models[name]):
                report.models[name] = model.model_copy(update={"state": "loading"})
        report.device.reserved_bytes = accounting.reserved_bytes(snapshot)
        return report

    async def obey(self, order: MemoryOrder) -> MemoryResult:
        """Carries out an order from the operator, and answers with a fresh report."""
        size = await self.residency.obey(order)
        return MemoryResult(done=size is not None, size=size or 0, report=self.report())

    @contextlib.contextmanager
    def open_call(self) -> Iterator[None]:
        """Counts a call from another pod as open, so that `drain` waits for it."""
        self._open_calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._open_calls -= 1
            if not self._open_calls:
                self._idle.set()

    async def drain(self) -> None:
        """Tells the gateways to send nothing new, and waits for the open calls to end.

        The socket stays open meanwhile, since a request that is under way may still call, as it does for an embedding.
        """
        self._draining = True
        await self._finish_calls()

    async def _finish_calls(self) -> None:
        await asyncio.sleep(DRAIN_NOTICE_SECONDS)
        await self._idle.wait()

    async def _keep_group_whole(self) -> None:
        """Stops every replica when another pod of the group is lost, or has drained. They start again with the next."""
        followers = self.ranks.followers

        def is_broken() -> bool:
            return not followers.all_answer and not all(self.ranks.up)  # a late report alone proves nothing

        while True:
            await followers.until(lambda: followers.draining or is_broken())
            if not is_broken():
                await self._finish_calls()
            if followers.draining or is_broken():
                for replica in self.ranks.replicas:
                    replica.stop()
