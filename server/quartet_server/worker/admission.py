"""A request's way into the pod: a place in its model's queue, the model in memory, and a group of ranks to run it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Stage, WorkerSettings
from quartet_server.wire.affinity import PrefixHashes
from quartet_server.wire.errors import ServingError, overloaded
from quartet_server.wire.rank_messages import Outcome
from quartet_server.worker.ranks.data_parallel import DataParallelGroup
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.entry import ModelEntry

E = TypeVar("E", bound=Outcome)


@dataclass
class Ticket:
    job: Job
    model: ModelEntry
    stage: Role
    urgent: bool
    running: bool = False

    async def turn(self, expected: type[E]) -> E:
        """The first event, which ends the wait."""
        try:
            async with asyncio.timeout(None if self.urgent else MAX_QUEUE_SECONDS):
                event = await self.job.next(expected)
        except TimeoutError:
            raise overloaded(f"The request waited {MAX_QUEUE_SECONDS} seconds for its turn in {self.stage}.") from None
        self.running = True
        self.model.waiting[self.stage] -= 1
        self.model.running += 1
        return event


class Registry:
    def __init__(self, settings: WorkerSettings, crew: DataParallelGroup, residency: ResidencyController) -> None:
        self.residency = residency
        self._settings = settings
        self._crew = crew
        self._turns = 0

    def stage(self, role: Role) -> Stage:
        return self._settings.stages[role]

    def model(self, name: str, stage: Role | None = None, fingerprint: str | None = None) -> ModelEntry:
        """One whose facts are known."""
        role = self._settings.role
        if (model := self.residency.models.get(name)) is None:
            raise ServingError(503, f'The {role} pod has no model "{name}".', code="model_unavailable")
        if model.profile is None:
            raise ServingError(503, model.error or f'Model "{name}" is still loading.', code="model_unavailable")
        if fingerprint not in (None, model.profile.fingerprint):
            raise ServingError(503, f'The {role} pod has other weights for "{name}".', code="weights_differ")
        if stage and stage not in model.profile.stages:
            raise ServingError(400, f'Model "{name}" has no {stage} stage on the {role} pod.')
        return model

    @contextlib.asynccontextmanager
    async def use(
        self,
        model: ModelEntry,
        stage: Role,
        marks: PrefixHashes,
        *,
        urgent: bool = False,
        passing: bool = False,
        on_load: Callable[[], object] | None = None,
    ) -> AsyncIterator[Ticket]:
        """An urgent request is one whose answer has begun. No bound on the queue turns it away."""
        if not urgent and model.waiting[stage] >= (most := self.stage(stage).max_waiting):
            raise overloaded(f'{most} requests already wait for "{model.name}" in {stage}.')
        ticket = None
        model.waiting[stage] += 1
        try:
            async with self.residency.hold(model, passing=passing, on_load=on_load):
                with self._group(model, marks).job() as job:
                    job.model = model.name
                    yield (ticket := Ticket(job, model, stage, urgent))
        finally:
            if ticket and ticket.running:
                model.running -= 1
            else:
                model.waiting[stage] -= 1

    def _group(self, model: ModelEntry, marks: PrefixHashes) -> DataParallelReplica:
        groups = [group for group, ready in zip(self._crew.groups, self._crew.ready(model), strict=True) if ready]
        if not groups:
            raise ServingError(503, "The pod's ranks are restarting.", code="worker_lost")
        self._turns += 1  # equals take turns, which spreads the caches too
        group = min(
            groups, key=lambda it: (it.history.cost(len(it.jobs), marks), (it.index - self._turns) % len(groups))
        )
        group.history.note(marks)
        return group
