"""Which models are in the pod's memory.

The operator plans ahead. This acts when the pod cannot wait: a request needs a model that is absent, memory is nearly
full, or a step has run out of it. One task makes room and loads, so no two loads count on the same bytes.
"""

import asyncio
import contextlib
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Literal, NoReturn

from quartet_server.contract.eviction import CEILING, enough_of, eviction_order, release_order, size_text
from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.report import MemoryOrder
from quartet_server.contract.settings import MemoryPolicy, WorkerModel
from quartet_server.wire.errors import ServingError
from quartet_server.worker.residency.accounting import MemoryAccounting, notes
from quartet_server.worker.residency.entry import ModelEntry, Ranks, State, Waiter
from quartet_server.worker.residency.release import release

log = logging.getLogger(__name__)

BUSY_SECONDS, IDLE_SECONDS = 0.2, 2.0  # between two looks at the memory, which announces nothing itself
PASSING_SECONDS = 1.0
HEAD_START_SECONDS, MOST_HEAD_STARTS = 5, 6
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 10, 300
MOST_ERROR_CHARACTERS = 600

Reason = Literal["request", "full", "out_of_memory", "operator", "spec"]


class ResidencyController:
    def __init__(self, ledger: MemoryAccounting, ranks: Ranks, tasks: asyncio.TaskGroup) -> None:
        self.ledger = ledger
        self.models = ledger.models
        self.evictions: Counter[tuple[str, Reason]] = Counter()
        self._ranks = ranks
        self._tasks = tasks
        self._preparing: dict[ModelEntry, asyncio.Task[None]] = {}
        self._first: ModelEntry | None = None
        self._changed = asyncio.Event()
        self._now = asyncio.get_running_loop().time

    def wake(self) -> None:
        self._changed.set()

    def configure(self, entries: list[WorkerModel], policy: MemoryPolicy) -> None:
        """An entry that has changed in more than its place in the order is a new model, and the old one drains."""
        self.ledger.policy, old = policy, dict(self.models)
        self.models.clear()
        for entry in entries:
            if entry.name in old and _same_weights(old[entry.name], entry):
                self.models[entry.name] = old.pop(entry.name)
                self.models[entry.name].settings = entry
            else:
                self.models[entry.name] = model = ModelEntry(entry, self._now())
                self._preparing[model] = self._tasks.create_task(self._prepare(model))
        for model in old.values():
            self._preparing.pop(model).cancel()
            self._refuse(model, f'Model "{model.name}" was changed or removed.', "model_unavailable")
            self.ledger.retired.append(model)
        self.wake()

    @contextlib.asynccontextmanager
    async def hold(
        self, model: ModelEntry, *, passing: bool = False, on_load: Callable[[], object] | None = None
    ) -> AsyncIterator[None]:
        """Entered once the model can answer, which it then can until the block is left.

        A request that is `passing` was admitted in another pod, perhaps before this model began to drain.
        """
        draining = model.yielding is not None and not (passing and self._now() - model.yielding < PASSING_SECONDS)
        if self._usable(model) and not draining:
            model.holds += 1
        else:
            await self._wait(model, on_load)
        try:
            yield
        finally:
            self._let_go(model)

    async def release(self, model: ModelEntry) -> int:
        try:
            return await release(model, self._ranks)
        finally:
            self.wake()

    async def evict(self, model: ModelEntry, reason: Reason) -> int | None:
        """The bytes that it had, or None if it may not go now."""
        if model.state is not State.RESIDENT or model.holds or model.releasing:
            return None
        if reason != "spec" and (model.settings.pinned or (reason == "operator" and model.waiters)):
            return None
        size = model.weight_bytes + self._ranks.optional_bytes(model)[0]
        model.state, model.pool, model.yielding = State.UNLOADING, None, None
        await asyncio.shield(self._tasks.create_task(self._unload(model)))
        self.evictions[model.name, reason] += 1
        log.info('Evicted model "%s" from %s (%s; cause: %s).', model.name, self.ledger.role, size_text(size), reason)
        return size

    async def obey(self, order: MemoryOrder) -> int | None:
        """The bytes that it concerned, or None if it was not carried out."""
        if (model := self.models.get(order.model)) is None or model.profile is None:
            return None
        if order.action == "release":
            return await self.release(model) or None
        if order.action == "evict":
            return await self.evict(model, "operator")
        if model.state is not State.ABSENT:
            return None
        model.ahead = True
        self.wake()
        return model.weight_bytes or model.profile.weight_bytes

    async def relieve(self, remedy: Literal["release", "evict"], sparing: ModelEntry | None = None) -> None:
        """For work that ran out of memory. A step's own model is busy, and so is left alone."""
        reports = {name: it for name, it in self.ledger.reports().items() if self.models[name] is not sparing}
        if remedy == "release":
            await asyncio.gather(*(self.release(self.models[name]) for name in release_order(reports)))
        elif idle := [name for name in eviction_order(reports, 0, for_request=True) if not reports[name].busy]:
            await self.evict(self.models[idle[0]], "out_of_memory")

    async def run(self) -> NoReturn:
        try:
            while True:
                self._changed.clear()
                if not (all(self._ranks.up) and await self._act()):
                    active = any(model.holds or model.waiters for model in self.models.values())
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(BUSY_SECONDS if active else IDLE_SECONDS):
                            await self._changed.wait()
        finally:
            for task in self._preparing.values():
                task.cancel()

    async def _act(self) -> bool:
        """Does the one most urgent thing, if there is any."""
        for model in list(self.ledger.retired):
            await self.evict(model, "spec")
            if not model.in_memory:
                self.ledger.retired.remove(model)
        for model in self.models.values():
            if model.state is State.RESIDENT and not all(self._ranks.ready(model)) and not model.releasing:
                await self._apply(model)  # a group has restarted
                return True
        return await self._stay_under_the_ceiling() or await self._serve() or await self._load_ahead()

    async def _stay_under_the_ceiling(self) -> bool:
        if (room := self._ranks.room()).used <= CEILING * room.budget:
            return False
        reports = self.ledger.reports()
        if names := [name for name in release_order(reports) if not reports[name].releasing]:
            await self.release(self.models[names[0]])
            return True
        names = [name for name in eviction_order(reports, 0) if not reports[name].busy]
        return bool(names) and await self.evict(self.models[names[0]], "full") is not None

    async def _serve(self) -> bool:
        """One model at a time has room made for it, and keeps its turn until it has that."""
        wanted = [it for it in self.models.values() if it.waiters or (it.settings.pinned and it.state is State.ABSENT)]
        misfits = self.ledger.misfits() if wanted else {}
        first = None
        for model in sorted(wanted, key=lambda it: (it is not self._first, _turn(it))):
            if model.name in misfits:
                self._refuse(model, misfits[model.name], "model_failed")
            elif (
                model.state not in (State.ABSENT, State.RESIDENT)
                or model.releasing
                or self._replacing(model)
                or (model.yielding is not None and first)
            ):
                continue
            elif self._usable(model):
                model.yielding = None
                self._grant(model)
            elif (first is None or model.state is State.RESIDENT) and self.ledger.shortfall(model) <= 0:
                self._first = first
                await self._load(model)
                return True
            else:
                first = first or model
        self._first = first
        if first is None:
            self._drain([])
        return first is not None and await self._make_room(first)

    async def _make_room(self, model: ModelEntry) -> bool:
        reports = {name: report for name, report in self.ledger.reports().items() if name != model.name}
        if names := [name for name in release_order(reports, reservations=True) if not reports[name].releasing]:
            await self.release(self.models[names[0]])
            return True
        if any(it.state is State.UNLOADING for it in self.ledger.in_memory()):
            return False
        shortfall = self.ledger.shortfall(model)
        order = eviction_order(reports, self.ledger.policy.min_residency, for_request=True)
        sizes = {name: it.weight_bytes + it.releasable_bytes + it.reserved_bytes for name, it in reports.items()}
        victims = enough_of(order, sizes, shortfall)
        if sum(sizes[name] for name in victims) < shortfall:
            kept = {name: it for name, it in reports.items() if it.resident and name not in order}
            if self.ledger.retired or any(it.releasing or not it.pinned for it in kept.values()):
                return self._drain([])  # more may go later
            if pooled := [name for name, it in kept.items() if it.releasable_bytes or it.reserved_bytes]:
                return self._drain([*victims, *pooled])  # a pinned model keeps its weights, but not its pool
        if not victims and self.ledger.shortfall(model, share=1) <= 0:  # the pod has grown since the model was judged
            await self._load(model)
            return True
        if not victims:
            pinned = [it for it in self.ledger.in_memory() if it is not model]
            base = self._ranks.room().used - sum(it.weight_bytes for it in self.ledger.in_memory())
            await self._fail(model, self.ledger.no_room(model, pinned, base))
            return True
        if any(reports[name].busy for name in victims):
            return self._drain(victims)
        await self.evict(self.models[victims[0]], "request")  # and then measure again
        return True

    def _drain(self, names: list[str]) -> bool:
        """These stop admitting, and the others go on. Returns whether any that was draining now does."""
        resumed = False
        for name, model in self.models.items():
            if name not in names:
                resumed |= model.yielding is not None
                model.yielding = None
            elif model.yielding is None:
                model.yielding = self._now()
        return resumed

    async def _load_ahead(self) -> bool:
        ahead = [model for model in self.models.values() if model.ahead and not self._replacing(model)]
        if not ahead or any(model.reading for model in self.models.values()):  # so that the first go by priority
            return False
        model = min(ahead, key=lambda it: -it.settings.priority)
        share = self.ledger.policy.low_watermark if self.ledger.in_memory() else CEILING
        wanted = any(it.waiters and it.profile for it in self.models.values())
        if model.state is State.ABSENT and not wanted and self.ledger.shortfall(model, share) <= 0:
            await self._load(model)
        else:
            model.ahead, model.tried, model.error = False, True, None
        return True

    async def _load(self, model: ModelEntry) -> None:
        if model.state is State.ABSENT:
            for waiter in model.waiters:
                if waiter.on_load:
                    waiter.on_load()
            model.state = State.LOADING
            if not await self._apply(model):
                return
            model.state, model.loaded_at, model.loads = State.RESIDENT, self._now(), model.loads + 1
            model.ahead, model.tried, model.error, model.failures = False, True, None, 0
            stages = ", ".join(model.profile.stages if model.profile else ())
            log.info('Model "%s" is ready for %s.', model.name, stages)
        if model.waiters:
            model.pool = model.pool or self.ledger.pool(model)
            if await self._apply(model):
                self._grant(model)

    async def _apply(self, model: ModelEntry) -> bool:
        model.holds += 1  # so that nothing takes it away meanwhile
        try:
            await self._ranks.apply(model)
            model.crashes = 0
            return True
        except ServingError as error:
            problem = error
        finally:
            model.holds -= 1
        model.crashes += 1
        if problem.code not in ("worker_lost", "out_of_memory") or model.crashes > 1:  # once may be chance
            await self._fail(model, problem.message)
            return False
        if model.state is State.LOADING:
            await self._unload(model)
        if problem.code == "out_of_memory":
            if model.pool and not model.holds:
                model.pool = model.least_pool
            await self.relieve("release", sparing=model)
            await self.relieve("evict", sparing=model)
        return False

    async def _unload(self, model: ModelEntry) -> None:
        await self._ranks.unload(model)
        model.state = State.ABSENT
        self.wake()

    async def _prepare(self, model: ModelEntry) -> None:
        """Tries until it works: a hub comes back, and a volume gets its files."""
        while True:
            try:
                profile = await self._ranks.inspect(model)
                self.ledger.note_base()
                model.least_pool = self.ledger.least_pool(model, profile)
            except (ServingError, ValueError) as error:
                await self._fail(model, str(error))
            else:
                model.profile, model.ahead = profile, bool(profile.stages)
                model.state = State.ABSENT if profile.stages else State.PREPARING
                if not profile.stages:
                    model.tried, model.error = True, None
                for note in notes(model):
                    log.warning('Model "%s" on %s: %s', model.name, self.ledger.role, note)
            self.wake()
            await model.broken.wait()
            model.broken.clear()
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2 ** min(model.failures - 1, 8), LAST_RETRY_SECONDS))

    async def _fail(self, model: ModelEntry, message: str) -> None:
        model.error = " ".join(message.split())[:MOST_ERROR_CHARACTERS]
        log.error('Model "%s" cannot be loaded on %s: %s', model.name, self.ledger.role, model.error)
        self._refuse(model, model.error, "model_failed")
        if model.in_memory:
            model.state, model.pool = State.UNLOADING, None
            await self._ranks.unload(model)
        model.state, model.profile, model.folder, model.ahead, model.tried = State.PREPARING, None, None, False, True
        model.failures += 1
        model.broken.set()

    def _replacing(self, model: ModelEntry) -> bool:
        """The ranks know a model by its name, so the one before it must be gone."""
        return any(old.name == model.name for old in self.ledger.retired)

    def _usable(self, model: ModelEntry) -> bool:
        whole = model.state is State.RESIDENT and (model.pool is not None or model.least_pool is None)
        return whole and any(self._ranks.ready(model))

    async def _wait(self, model: ModelEntry, on_load: Callable[[], object] | None) -> None:
        if self.models.get(model.name) is not model:
            raise ServingError(503, f'Model "{model.name}" was changed or removed.', code="model_unavailable")
        if model.error:
            raise ServingError(503, model.error, code="model_failed")
        model.waiters.append(waiter := Waiter(self._now(), asyncio.get_running_loop().create_future(), on_load))
        if on_load and model.state is State.LOADING:
            on_load()
        self.wake()
        try:
            await asyncio.wait([waiter.granted], timeout=MAX_QUEUE_SECONDS)
        except asyncio.CancelledError:
            if waiter.granted.done() and not waiter.granted.exception():
                self._let_go(model)
            raise
        finally:
            if waiter in model.waiters:
                model.waiters.remove(waiter)
                self.wake()
        if not waiter.granted.done():
            message = (
                f'Model "{model.name}" could not be loaded on {self.ledger.role} within {MAX_QUEUE_SECONDS} seconds.'
            )
            raise ServingError(503, message, code="model_not_ready")
        waiter.granted.result()

    def _grant(self, model: ModelEntry) -> None:
        model.holds += len(model.waiters)
        for waiter in model.waiters:
            waiter.granted.set_result(None)
        model.waiters = []

    def _refuse(self, model: ModelEntry, message: str, code: str) -> None:
        for waiter in model.waiters:
            waiter.granted.set_exception(ServingError(503, message, code=code))
        model.waiters = []

    def _let_go(self, model: ModelEntry) -> None:
        model.holds -= 1
        model.last_used = self._now()
        if not model.holds:
            self.wake()


def _turn(model: ModelEntry) -> float:
    """The longest wait goes first, so none starves. A crowd gets a head start, since one load then serves more."""
    if not model.waiters:
        return -math.inf
    return model.waiters[0].since - HEAD_START_SECONDS * min(len(model.waiters), MOST_HEAD_STARTS)


def _same_weights(model: ModelEntry, new: WorkerModel) -> bool:
    """One that is still being fetched is checked against the commit when that has ended."""
    moved = bool(new.commit and model.commit and new.commit != model.commit)
    same = {"pinned": new.pinned, "priority": new.priority, "commit": new.commit}
    return not moved and model.settings.model_copy(update=same) == new
