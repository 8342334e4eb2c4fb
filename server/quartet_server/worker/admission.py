"""A request's way into the pod: a place in its model's queue, the model in memory, and a replica to run it on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import StageSettings, WorkerSettings
from quartet_server.wire.affinity import PrefixHashes
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.errors import ServingError, overloaded
from quartet_server.wire.rank_messages import Outcome
from quartet_server.worker.ranks.data_parallel import DataParallelRanks
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.entry import ModelEntry

EventT = TypeVar("EventT", bound=Outcome)


@dataclass
class AdmittedRequest:
    """A request that holds its model and has a job on a replica. It counts as queued until the job's first event."""

    job: Job
    model: ModelEntry
    stage: Role
    resumed: bool
    running: bool = False

    async def wait_until_running(self, *expected: type[EventT]) -> EventT:
        """Waits for the request's turn in the rank's own queue, and returns the job's first event."""
        try:
            async with asyncio.timeout(None if self.resumed else MAX_QUEUE_SECONDS):
                event = await self.job.next(*expected)
        except TimeoutError:
            raise overloaded(f"The request waited {MAX_QUEUE_SECONDS} seconds for its turn in {self.stage}.") from None
        self.running = True
        self.model.begin_running(self.stage)
        return event


class AdmissionControl:
    """Checks that the pod can serve a request, bounds the queues, and spreads the requests over the replicas."""

    def __init__(self, settings: WorkerSettings, ranks: DataParallelRanks, residency: ResidencyController) -> None:
        self.residency = residency
        self._settings = settings
        self._ranks = ranks
        self._rotation = 0

    def stage_settings(self, stage: Role) -> StageSettings:
        return self._settings.stages[stage]

    def find_model(self, name: str, stage: Role | None = None, fingerprint: str | None = None) -> ModelEntry:
        """The model of this name, whose profile is known. It must have the stage and the fingerprint, if given."""
        role = self._settings.role
        model = self.residency.models.get(name)
        if model is None:
            raise ServingError(503, f'The {role} pod has no model "{name}".', code="model_unavailable")
        if model.profile is None:
            raise ServingError(503, model.error or f'Model "{name}" is still loading.', code="model_unavailable")
        if fingerprint not in (None, model.profile.fingerprint):
            raise ServingError(503, f'The {role} pod has other weights for "{name}".', code="weights_differ")
        if stage and stage not in model.profile.stages:
            raise ServingError(400, f'Model "{name}" has no {stage} stage on the {role} pod.')
        return model

    @contextlib.asynccontextmanager
    async def admit(
        self,
        model: ModelEntry,
        stage: Role,
        prefix_hashes: PrefixHashes,
        *,
        resumed: bool = False,
        admitted_elsewhere: bool = False,
        on_load: Callable[[], object] | None = None,
    ) -> AsyncIterator[AdmittedRequest]:
        """Queues a request until its model can answer, and opens a job for it. Leaving the block frees both.

        A `resumed` request is one whose answer has begun, so no bound on the queue turns it away. The other options
        are those of `ResidencyController.hold`.
        """
        max_waiting = self.stage_settings(stage).max_waiting
        if not resumed and model.queued[stage] >= max_waiting:
            raise overloaded(f'{max_waiting} requests already wait for "{model.name}" in {stage}.')
        request = None
        model.enter_queue(stage)
        try:
            async with self.residency.hold(model, admitted_elsewhere=admitted_elsewhere, on_load=on_load):
                with self._choose_replica(model, prefix_hashes).job() as job:
                    job.model = model.name
                    job.claimant = (current_claim.get() or Claim()).claimant
                    request = AdmittedRequest(job, model, stage, resumed)
                    yield request
        finally:
            if request and request.running:
                model.finish_running()
            else:
                model.leave_queue(stage)

    def _choose_replica(self, model: ModelEntry, prefix_hashes: PrefixHashes) -> DataParallelReplica:
        """The replica with the fewest jobs, allowing for the prefix that each is likely to have cached."""
        readiness = zip(self._ranks.replicas, self._ranks.ready(model), strict=True)
        replicas = [replica for replica, ready in readiness if ready]
        if not replicas:
            raise ServingError(503, "The pod's ranks are restarting.", code="worker_lost")
        self._rotation += 1  # equals take turns, which spreads the caches too

        def cost(replica: DataParallelReplica) -> tuple[tuple[float, int], int]:
            place_in_rotation = (replica.index - self._rotation) % len(replicas)
            return replica.affinity.cost(len(replica.jobs), prefix_hashes), place_in_rotation

        chosen = min(replicas, key=cost)
        chosen.affinity.note(prefix_hashes)
        return chosen
