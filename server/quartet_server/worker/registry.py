"""The pod's models: the state of each, and the requests that it has."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from quartet_server.contract.report import ModelReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import WorkerModel
from quartet_server.wire.errors import ServingError
from quartet_server.worker.commands import Load, Loaded
from quartet_server.worker.sources import fetch
from quartet_server.worker.supervisor import Rank

log = logging.getLogger(__name__)

MOST_WAITING = 512
FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 300
MOST_ERROR_CHARACTERS = 600


@dataclass(eq=False)
class Ticket:
    running: bool = False


@dataclass
class Model:
    settings: WorkerModel
    loaded: Loaded | None = None
    error: str | None = None
    tickets: set[Ticket] = field(default_factory=set)

    def report(self) -> ModelReport:
        if self.loaded is None:
            return ModelReport(state="failed" if self.error else "loading", error=self.error)
        running = sum(ticket.running for ticket in self.tickets)
        return ModelReport(
            state="ready",
            parts=self.loaded.stages,
            fingerprint=self.loaded.fingerprint,
            weight_bytes=sum(self.loaded.weight_bytes.values()),
            running=running,
            waiting=len(self.tickets) - running,
        )


class Registry:
    def __init__(self, role: Role, models: list[WorkerModel], rank: Rank) -> None:
        self.models = {model.name: Model(model) for model in models}
        self._role = role
        self._rank = rank

    @property
    def settled(self) -> bool:
        """Every model has loaded, or has failed to."""
        return all(model.loaded or model.error for model in self.models.values())

    async def load(self, name: str) -> None:
        """Tries until it works: a hub comes back, and a volume gets its files."""
        model, delay = self.models[name], FIRST_RETRY_SECONDS
        while True:
            try:
                folder = await asyncio.to_thread(fetch, model.settings.source)
                with self._rank.job() as job:
                    job.send(Load(job.id, name, str(folder)))
                    model.loaded = await job.next(Loaded)
            except ServingError as error:
                model.error = " ".join(error.message.split())[:MOST_ERROR_CHARACTERS]
                log.error('Model "%s" cannot be loaded on %s: %s', name, self._role, model.error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, LAST_RETRY_SECONDS)
            else:
                if model.loaded.stages:
                    log.info('Model "%s" is ready for %s.', name, ", ".join(model.loaded.stages))
                return

    def loaded(self, name: str, stage: Role) -> Loaded:
        if (model := self.models.get(name)) is None:
            raise ServingError(503, f'The {self._role} pod has no model "{name}".', code="model_unavailable")
        if model.loaded is None:
            raise ServingError(503, model.error or f'Model "{name}" is still loading.', code="model_unavailable")
        if stage not in model.loaded.stages:
            raise ServingError(400, f'Model "{name}" has no {stage} stage on the {self._role} pod.')
        return model.loaded

    @contextlib.contextmanager
    def use(self, name: str, stage: Role, fingerprint: str) -> Iterator[Ticket]:
        if self.loaded(name, stage).fingerprint != fingerprint:
            raise ServingError(503, f'The {self._role} pod has other weights for "{name}".', code="weights_differ")
        tickets, ticket = self.models[name].tickets, Ticket()
        if sum(not other.running for other in tickets) >= MOST_WAITING:
            raise ServingError(429, f'{MOST_WAITING} requests already wait for "{name}" on {stage}.', code="overloaded")
        tickets.add(ticket)
        try:
            yield ticket
        finally:
            tickets.remove(ticket)
