"""The pod's models: the state of each, the requests that it has, and which group of ranks gets the next."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.report import ModelReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import Stage, WorkerModel, WorkerSettings
from quartet_server.wire.affinity import Marks
from quartet_server.wire.errors import ServingError
from quartet_server.worker.commands import Load, Loaded, Outcome
from quartet_server.worker.jobs import Job
from quartet_server.worker.sources import fetch
from quartet_server.worker.supervisor import Group

E = TypeVar("E", bound=Outcome)

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 300
LOAD_SECONDS = 300
SLOWEST_VOLUME = 10 << 20  # bytes a second
MOST_ERROR_CHARACTERS = 600


@dataclass
class Model:
    settings: WorkerModel
    folder: Path | None = None
    """Kept once a group has loaded it, so that a moving branch gives a restarted group the same weights."""
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)
    tried: set[int] = field(default_factory=set)
    """The groups whose first load has ended."""
    waiting: Counter[Role] = field(default_factory=Counter)
    running: int = 0


@dataclass
class Ticket:
    """A request's place in a queue."""

    job: Job
    model: Model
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


def overloaded(message: str) -> ServingError:
    return ServingError(429, message, code="overloaded")


class Registry:
    def __init__(self, settings: WorkerSettings, groups: list[Group]) -> None:
        self.models = {model.name: Model(model) for model in settings.models}
        self._settings = settings
        self._groups = groups
        self._turns = 0

    @property
    def settled(self) -> bool:
        """Every group has tried every model once, and one of them is up."""
        tried = all(len(model.tried) == len(self._groups) for model in self.models.values())
        return tried and any(group.settled for group in self._groups)

    def stage(self, role: Role) -> Stage:
        return self._settings.stages[role]

    def report(self, name: str) -> ModelReport:
        model, held = self.models[name], [group.loaded[name] for group in self._groups if name in group.loaded]
        errors = [group.errors[name] for group in self._groups if name in group.errors]
        if not held or len(model.tried) < len(self._groups):
            return ModelReport(state="failed", error=errors[0]) if errors and not held else ModelReport(state="loading")
        return ModelReport(
            state="ready",
            parts=held[0].stages,
            fingerprint=held[0].fingerprint,
            notes=[*held[0].notes, *(f"One of its groups failed to load it: {error}" for error in errors[:1])],
            weight_bytes=sum(sum(rank.values()) for loaded in held for rank in loaded.weight_bytes),
            running=model.running,
            waiting=model.waiting.total(),
        )

    async def load_all(self, group: Group) -> None:
        await asyncio.gather(*(self._load(name, group) for name in self.models))

    async def _load(self, name: str, group: Group) -> None:
        """Tries until it works: a hub comes back, and a volume gets its files."""
        model, role, delay = self.models[name], self._settings.role, FIRST_RETRY_SECONDS
        while name not in group.loaded:
            try:
                async with model.fetching:
                    folder = model.folder or await asyncio.to_thread(fetch, model.settings.source)
                size = await asyncio.to_thread(_checkpoint_bytes, folder)
                with group.job() as job:
                    job.patience = LOAD_SECONDS + size / SLOWEST_VOLUME
                    job.send(Load(job.id, name, str(folder)))
                    group.loaded[name] = loaded = await job.next(Loaded)
            except ServingError as error:
                group.errors[name] = " ".join(error.message.split())[:MOST_ERROR_CHARACTERS]
                model.tried.add(group.index)
                log.error('Model "%s" cannot be loaded on %s: %s', name, role, group.errors[name])
                await asyncio.sleep(delay)
                delay = min(2 * delay, LAST_RETRY_SECONDS)
        group.errors.pop(name, None)
        model.tried.add(group.index)
        model.folder = folder
        if loaded.stages:
            log.info('Model "%s" is ready for %s.', name, ", ".join(loaded.stages))
        for note in loaded.notes:
            log.warning('Model "%s" on %s: %s', name, role, note)

    def groups(self, name: str, stage: Role, fingerprint: str | None = None) -> list[Group]:
        """Those that can run this now, of which there is at least one."""
        role = self._settings.role
        if name not in self.models:
            raise ServingError(503, f'The {role} pod has no model "{name}".', code="model_unavailable")
        if not (groups := [group for group in self._groups if name in group.loaded]):
            message = self.report(name).error or f'Model "{name}" is still loading.'
            raise ServingError(503, message, code="model_unavailable")
        if stage not in groups[0].loaded[name].stages:
            raise ServingError(400, f'Model "{name}" has no {stage} stage on the {role} pod.')
        if not (groups := [group for group in groups if fingerprint in (None, group.loaded[name].fingerprint)]):
            raise ServingError(503, f'The {role} pod has other weights for "{name}".', code="weights_differ")
        return groups

    @contextlib.contextmanager
    def use(self, name: str, stage: Role, fingerprint: str, marks: Marks, *, urgent: bool = False) -> Iterator[Ticket]:
        """An urgent request is one whose answer has begun. No bound on the queue turns it away."""
        groups, model = self.groups(name, stage, fingerprint), self.models[name]
        if not urgent and model.waiting[stage] >= (most := self.stage(stage).max_waiting):
            raise overloaded(f'{most} requests already wait for "{name}" in {stage}.')
        self._turns += 1  # equals take turns, which spreads the caches too
        group = min(
            groups, key=lambda it: (it.history.cost(len(it.jobs), marks), (it.index - self._turns) % len(groups))
        )
        group.history.note(marks)
        with group.job() as job:
            ticket = Ticket(job, model, stage, urgent)
            model.waiting[stage] += 1
            try:
                yield ticket
            finally:
                if ticket.running:
                    model.running -= 1
                else:
                    model.waiting[stage] -= 1


def _checkpoint_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors") if file.is_file())
