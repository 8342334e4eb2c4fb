"""A request's way into the pod: a place in its model's queue, the model in memory, and a replica to run it on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TypeVar

from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import StageSettings, WorkerSettings
from quartet_server.wire.affinity import PrefixHashes
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.errors import ServingError, overloaded
from quartet_server.wire.messages import Isolated, Reply, Tokens
from quartet_server.wire.rank_messages import Outcome
from quartet_server.worker.adapters.memory import AdapterMemory
from quartet_server.worker.queues import Place, StageQueues
from quartet_server.worker.ranks.data_parallel import DataParallelRanks
from quartet_server.worker.ranks.group import DataParallelReplica
from quartet_server.worker.ranks.isolation import TRIAL_TOKENS
from quartet_server.worker.ranks.jobs import Job
from quartet_server.worker.residency.controller import ResidencyController
from quartet_server.worker.residency.entry import ModelEntry

EventT = TypeVar("EventT", bound=Outcome)

SendReply = Callable[[Reply], Awaitable[None]]
"""Sends one frame of the reply to the caller."""


@dataclass
class AdmittedRequest:
    """A request that holds its model and has a job on a replica. It counts as queued until the job's first event."""

    job: Job
    replica: DataParallelReplica
    place: Place
    deadline: float | None
    """The event loop's time by which the job must be running."""
    send: SendReply
    trial: AsyncExitStack
    """While the job is isolated, this keeps other requests out of its replica."""
    trial_tokens: int = 0

    async def wait_until_running(self, *expected: type[EventT]) -> EventT:
        """Waits for the request's turn in the rank's own queue, and returns the job's first event."""
        try:
            async with asyncio.timeout_at(self.deadline):
                event = await self.job.next(*expected)
        except TimeoutError:
            if not self.place.request_has_begun:
                raise _waited_too_long(self.place.stage) from None
            event = await self.job.next(*expected)
        self.place.begin_running()
        return event

    async def stream(self, reply: Reply) -> None:
        """Sends one of a stream's replies. An isolated stream that has come this far shares its replica again."""
        await self.send(reply)
        if self.job.isolated and isinstance(reply, Tokens):
            self.trial_tokens += len(reply.ids)
            if self.trial_tokens >= TRIAL_TOKENS:
                await self.end_trial()

    async def end_trial(self) -> None:
        """Lets other requests into the replica again, if this one has been isolated in it."""
        if self.job.isolated:
            self.job.isolated = False
            await self.trial.aclose()
            await self.send(Isolated(False))


class AdmissionControl:
    """Checks that the pod can serve a request, bounds the queues, and spreads the requests over the replicas."""

    def __init__(
        self,
        settings: WorkerSettings,
        ranks: DataParallelRanks,
        residency: ResidencyController,
        adapters: AdapterMemory,
    ) -> None:
        self._adapters = adapters
        self.residency = residency
        self._settings = settings
        self._ranks = ranks
        self._queues = StageQueues()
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
        send: SendReply,
        *,
        adapter: str = "",
        also_runs: Collection[Role] = (),
        resumed: bool = False,
        admitted_elsewhere: bool = False,
        admitted_here: bool = False,
        on_load: Callable[[], object] | None = None,
    ) -> AsyncIterator[AdmittedRequest]:
        """Queues a request until its model can answer, and opens a job for it. Leaving the block frees both.

        The job is isolated if the request's claim asks for that in `stage`, or in a stage that the job `also_runs`. A
        `resumed` request is one whose answer has begun, so no bound on the queue turns it away. The job's replica
        has the `adapter` with this fingerprint. The other options are those of `ResidencyController.hold`.
        """
        claim = current_claim.get() or Claim()
        isolated = claim.is_isolated_in(stage, *also_runs)
        max_waiting = None if resumed else self.stage_settings(stage).max_waiting
        with self._queues.place(model, stage, claim.claimant, max_waiting, claim.caller.name) as place:
            while True:
                hold = self.residency.hold(
                    model, admitted_elsewhere=admitted_elsewhere, admitted_here=admitted_here, on_load=on_load
                )
                async with hold, AsyncExitStack() as adapter_hold, AsyncExitStack() as trial:
                    replica = self._choose_replica(model, prefix_hashes)
                    deadline = None if resumed else asyncio.get_running_loop().time() + MAX_QUEUE_SECONDS
                    try:
                        async with asyncio.timeout_at(deadline):
                            if adapter:
                                await adapter_hold.enter_async_context(self._adapters.hold(model, adapter, replica))
                            if isolated:
                                await trial.enter_async_context(replica.gate.trial())
                                await replica.displace_all_but(claim.claimant)
                            else:
                                await replica.gate.wait_until_open()
                    except TimeoutError:
                        raise _waited_too_long(stage) from None
                    if not self._ranks.ready(model)[replica.index]:
                        continue  # another request's trial has crashed the replica, which is no fault of this one
                    with replica.job() as job:
                        job.assign(model.name, stage, claim, isolated)
                        if isolated:
                            await send(Isolated(True))
                        yield AdmittedRequest(job, replica, place, deadline, send, trial)
                    return

    def _choose_replica(self, model: ModelEntry, prefix_hashes: PrefixHashes) -> DataParallelReplica:
        """The replica with the fewest jobs, allowing for the prefix that each is likely to have cached."""
        readiness = zip(self._ranks.replicas, self._ranks.ready(model), strict=True)
        replicas = [replica for replica, ready in readiness if ready]
        if not replicas:
            raise ServingError(503, "The pod's ranks are restarting.", code="worker_lost")
        self._rotation += 1  # equals take turns, which spreads the caches too

        def cost(replica: DataParallelReplica) -> tuple[bool, tuple[float, int], int]:
            place_in_rotation = (replica.index - self._rotation) % len(replicas)
            load = replica.affinity.cost(len(replica.jobs), prefix_hashes)
            return replica.gate.closed, load, place_in_rotation

        chosen = min(replicas, key=cost)
        chosen.affinity.note(prefix_hashes)
        return chosen


def _waited_too_long(stage: Role) -> ServingError:
    return overloaded(f"The request waited {MAX_QUEUE_SECONDS} seconds for its turn in {stage}.")
