"""Carries out the planner's actions on the ranks, and makes requests wait until their model can answer.

One task makes room, and begins and ends each load, so no two loads count on the same bytes. It does not wait while the
ranks read the weights.

Releases and evictions also come from other tasks (the operator's orders, and steps that run out of memory), so each one
checks again that it is allowed.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from typing import Literal, NamedTuple, NoReturn, assert_never

from quartet_server.contract.backoff import Backoff
from quartet_server.contract.eviction import CEILING, size_text
from quartet_server.contract.limits import MAX_QUEUE_SECONDS
from quartet_server.contract.report import MemoryOrder
from quartet_server.contract.settings import MemoryPolicy, WorkerModel
from quartet_server.storage.errors import SourceError
from quartet_server.wire.errors import ServingError
from quartet_server.wire.rank_messages import PoolSize
from quartet_server.worker.residency import accounting, actions, planner, reports
from quartet_server.worker.residency.actions import Action, EvictionReason
from quartet_server.worker.residency.entry import ModelEntry, Ranks, Waiter
from quartet_server.worker.residency.inventory import ModelInventory
from quartet_server.worker.residency.snapshot import State

log = logging.getLogger(__name__)

# Memory use sends no event when it changes, so it is measured this often, with requests in the pod and without.
BUSY_POLL_SECONDS = 0.2
IDLE_POLL_SECONDS = 2.0
DRAIN_GRACE_SECONDS = 1.0
"""How long a draining model still takes the requests that another pod has admitted."""
RELEASE_SECONDS = 5
"""The longest that anybody waits for a release."""
PREPARE_BACKOFF = Backoff(first_seconds=10, longest_seconds=300)
MOST_ERROR_CHARACTERS = 600


class _Load(NamedTuple):
    """A load, a restarted replica's reload or a warm-up that is under way."""

    model: ModelEntry
    since: float
    task: asyncio.Task[ServingError | None]


class ResidencyController:
    """Keeps the models that are needed in memory, within the pod's budget."""

    def __init__(self, inventory: ModelInventory, ranks: Ranks, tasks: asyncio.TaskGroup) -> None:
        self.inventory = inventory
        self.models = inventory.models
        self.evictions: Counter[tuple[str, EvictionReason]] = Counter()
        self._ranks = ranks
        self._tasks = tasks
        self._preparing: dict[ModelEntry, asyncio.Task[None]] = {}
        self._load: _Load | None = None
        self._changed = asyncio.Event()
        self._now = asyncio.get_running_loop().time

    def wake(self) -> None:
        """Has the next plan made at once, and not at the next poll."""
        self._changed.set()

    def configure(self, listed: list[WorkerModel], policy: MemoryPolicy) -> None:
        """Follows new settings. A model that they change or remove first finishes the requests that hold it."""
        self.inventory.policy = policy
        added, retired = self.inventory.relist(listed)
        for model in added:
            self._preparing[model] = self._tasks.create_task(self._keep_prepared(model))
        for model in retired:
            self._preparing.pop(model).cancel()
            model.refuse_waiters(_retired_message(model), "model_unavailable")
        self.wake()

    # Requests

    @contextlib.asynccontextmanager
    async def hold(
        self,
        model: ModelEntry,
        *,
        admitted_elsewhere: bool = False,
        admitted_here: bool = False,
        on_load: Callable[[], object] | None = None,
    ) -> AsyncIterator[None]:
        """Waits until the model can answer, and keeps it so until the block is left.

        A request that another pod has admitted may have set out before this model began to drain, so it is let in for
        a moment longer. One whose media this pod is encoding is let in all the same, or it would need the model loaded
        twice. `on_load` is called if the request has to wait for the weights to load.
        """
        if model.can_answer(self._ranks) and (admitted_here or self._admits(model, admitted_elsewhere)):
            model.take_hold()
        else:
            await self._wait_for_hold(model, on_load)
        try:
            yield
        finally:
            self._drop_hold(model)

    def _admits(self, model: ModelEntry, admitted_elsewhere: bool) -> bool:
        if model.draining_since is None:
            return True
        return admitted_elsewhere and self._now() - model.draining_since < DRAIN_GRACE_SECONDS

    async def _wait_for_hold(self, model: ModelEntry, on_load: Callable[[], object] | None) -> None:
        if not self.inventory.is_listed(model):
            raise ServingError(503, _retired_message(model), code="model_unavailable")
        if model.error:
            raise ServingError(503, model.error, code="model_failed")
        waiter = Waiter(self._now(), asyncio.get_running_loop().create_future(), on_load)
        model.add_waiter(waiter)
        self.wake()
        try:
            await asyncio.wait([waiter.granted], timeout=MAX_QUEUE_SECONDS)
        except asyncio.CancelledError:
            if waiter.granted.done() and not waiter.granted.exception():  # the hold came just as the caller left
                self._drop_hold(model)
            raise
        finally:
            if waiter in model.waiters:
                model.remove_waiter(waiter)
                self.wake()
        if not waiter.granted.done():
            role = self.inventory.role
            message = f'Model "{model.name}" could not be loaded on {role} within {MAX_QUEUE_SECONDS} seconds.'
            raise ServingError(503, message, code="model_not_ready")
        waiter.granted.result()  # raises a refusal

    def _drop_hold(self, model: ModelEntry) -> None:
        model.drop_hold(self._now())
        if not model.holds:
            self.wake()

    # The loop: measure, plan, act

    async def run(self) -> NoReturn:
        """Plans and acts for as long as the pod lives. Nothing is planned while a replica is down."""
        try:
            while True:
                self._changed.clear()
                if self._load and self._load.task.done():
                    await self._end_load(self._load)
                more_to_do = all(self._ranks.up) and await self._plan_and_act()
                if not more_to_do:
                    await self._wait_for_change()
        finally:
            for task in self._preparing.values():
                task.cancel()
            if self._load:
                self._load.task.cancel()

    async def _wait_for_change(self) -> None:
        busy = any(model.holds or model.waiters for model in self.models.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BUSY_POLL_SECONDS if busy else IDLE_POLL_SECONDS):
                await self._changed.wait()

    async def _plan_and_act(self) -> bool:
        """Carries out one plan, and returns whether the next should be made at once."""
        for model in list(self.inventory.retired):
            await self._evict(model, "spec")
            if not model.in_memory:
                await self._drop_host_copy(model)
                self.inventory.retired.remove(model)
        for model in list(self.models.values()):
            if model.has_host_copy and not self._ranks.has_host_copy(model) and model.state is not State.UNLOADING:
                await self._drop_host_copy(model)  # what is left of it would spare no load
        memory = self._ranks.measure()
        if self.inventory.at_rest(memory):
            return False
        plan = planner.plan(self.inventory.snapshot(memory))
        for action in plan:  # only the last one can suspend, so each meets the state that it was planned for
            await self._act(action)
        return planner.calls_for_another_plan(plan)

    async def _act(self, action: Action) -> None:
        if isinstance(action, actions.SetTurn):
            self.inventory.turn = action.model
            return
        model = self.models[action.model]
        match action:
            case actions.Load():
                self.inventory.measure_before_load()
                model.begin_load()
                self._begin_load(model, self._apply)
            case actions.OpenPool():
                await self._open_pool(model, action.pool)
            case actions.WarmUp():
                model.set_pool(action.pool)
                model.begin_warm_up()
                self._begin_load(model, self._warm_up)
            case actions.SkipWarmUp():
                model.end_warm_up()
            case actions.DropHostCopy():
                await self._drop_host_copy(model)
            case actions.Restore():
                self.inventory.measure_before_load()
                model.begin_restore()
                self._begin_load(model, self._apply)
            case actions.DropAdapters():
                await self._ranks.drop_idle_adapters(model)
            case actions.Release():
                await self._release(model)
            case actions.Evict():
                await self._evict(model, action.reason)
            case actions.Drain():
                model.begin_drain(self._now())
            case actions.Pause():
                self._ranks.pause(action.generations)
            case actions.Resume():
                model.end_drain()
            case actions.Grant():
                model.end_drain()
                model.grant_waiters()
            case actions.Refuse():
                model.refuse_waiters(action.message, "model_failed")
            case actions.Fail():
                await self._fail(model, ServingError(503, action.message))
            case actions.SkipPreload():
                model.end_preload()
            case _:
                assert_never(action)

    # Calls from other tasks

    def decoding_bytes(self) -> int:
        """The host memory that each replica may use for decoding files. The rank has a floor of its own."""
        return accounting.decoding_bytes(self.inventory.snapshot()) // len(self._ranks.up)

    async def obey(self, order: MemoryOrder) -> int | None:
        """Carries out an order from the operator. Returns the bytes that it concerned, or None if it was declined."""
        model = self.models.get(order.model)
        if model is None or model.profile is None:
            return None
        if order.action == "release":
            return await self._release(model) or None
        if order.action == "evict":
            return await self._evict(model, "operator")
        if model.state is not State.ABSENT:
            return None
        model.request_preload()
        self.wake()
        return model.weight_bytes or model.profile.weight_bytes

    async def relieve(self, remedy: Literal["release", "evict"], sparing: ModelEntry | None = None) -> None:
        """Frees memory for work that has run out of it, and leaves the model `sparing` alone."""
        await self._drop_idle_adapters()
        spared = sparing.name if sparing and self.inventory.is_listed(sparing) else None
        plan = planner.plan_relief(self.inventory.snapshot(), remedy, spared)
        if remedy == "release":  # side by side, so that their waits do not add up
            await asyncio.gather(*(self._release(self.models[action.model]) for action in plan))
        else:
            for action in plan:
                await self._act(action)

    async def make_room(self, size: int, model: ModelEntry) -> None:
        """Frees what is idle until so many more bytes fit beside a model that is in use, or raises."""

        def fits(share: float) -> bool:
            pod = self.inventory.snapshot()
            return pod.memory.used + accounting.reserved_bytes(pod) + size <= share * pod.memory.budget

        remedies: list[Callable[[], Awaitable[None]]] = [
            self._drop_idle_adapters,
            partial(self.relieve, "release", model),
            partial(self.relieve, "evict", model),
        ]
        for remedy in remedies:
            if fits(CEILING):
                return
            await remedy()
        if not fits(1):
            message = f"The {self.inventory.role} pod has no room for the {size_text(size)} of the request's adapter."
            raise ServingError(503, message, code="out_of_memory")

    async def _drop_idle_adapters(self) -> None:
        idle = [self.models[action.model] for action in planner.drop_adapters(self.inventory.snapshot())]
        for model in idle:
            await self._ranks.drop_idle_adapters(model)

    # Loading

    def _begin_load(
        self, model: ModelEntry, work: Callable[[ModelEntry], Coroutine[None, None, ServingError | None]]
    ) -> None:
        task = self._tasks.create_task(work(model))
        task.add_done_callback(lambda _: self.wake())
        self._load = _Load(model, self._now(), task)

    async def _end_load(self, load: _Load) -> None:
        self._load = None
        model = load.model
        model.end_restore()
        error = load.task.result()
        if error and model.warming_up and model.has_repeated_warm_up:
            await self._fail(model, error)
        elif error:
            await self._recover(model, error)
            if model.warming_up:
                model.repeat_warm_up()
        elif model.state is State.LOADING:
            await self._finish_load(model, self._now() - load.since)
        elif model.warming_up:
            model.end_warm_up()

    async def _finish_load(self, model: ModelEntry, seconds: float) -> None:
        model.finish_load(self._now(), seconds)
        stages = ", ".join(model.profile.stages if model.profile else ())
        log.info('Model "%s" is ready for %s.', model.name, stages)
        if model.waiters:  # they go in before the next plan, which could otherwise give their room to another model
            pod = self.inventory.snapshot()
            await self._act(planner.plan_pool(pod, pod.model(model.name)))

    async def _open_pool(self, model: ModelEntry, pool: PoolSize | None) -> None:
        model.set_pool(pool)
        error = await self._apply(model)
        if error:
            await self._recover(model, error)
        else:
            model.grant_waiters()

    async def _apply(self, model: ModelEntry) -> ServingError | None:
        """Gives every replica the model's weights and pool, and returns the error if that failed."""
        try:
            with model.applying():
                await self._ranks.apply(model)
        except Exception as error:
            return _as_serving_error(error)
        return None

    async def _warm_up(self, model: ModelEntry) -> ServingError | None:
        try:
            with model.applying():
                await self._ranks.apply(model)
                while await self._ranks.warm_up(model) and not self.inventory.snapshot().has_requests:
                    pass
        except Exception as error:
            return _as_serving_error(error)
        return None

    async def _recover(self, model: ModelEntry, error: ServingError) -> None:
        """Fails the model, or gets ready for a second try. One lost rank, or one lack of memory, may be chance."""
        if error.code not in ("worker_lost", "out_of_memory") or model.crashes > 1:
            await self._fail(model, error)
            return
        if model.state is State.LOADING:
            await self._unload(model)
        if error.code == "out_of_memory":
            model.shrink_pool()
            await self.relieve("release", sparing=model)
            await self.relieve("evict", sparing=model)

    async def _keep_prepared(self, model: ModelEntry) -> None:
        """Prepares the model, and again after each failure: a hub comes back, and a volume gets its files.

        A failure that is final ends that, until the spec names other files.
        """
        while True:
            await self._prepare(model)
            self.wake()
            await model.next_failure()
            if model.error_is_final:
                return
            await asyncio.sleep(PREPARE_BACKOFF.after(model.failures))

    async def _prepare(self, model: ModelEntry) -> None:
        try:
            profile = await self._ranks.inspect(model)
            self.inventory.measure_base()
            pod = self.inventory.snapshot()
            least_pool = accounting.least_pool(pod, pod.model(model.name), profile)
        except Exception as error:
            await self._fail(model, _as_serving_error(error))
            return
        model.finish_preparing(profile, least_pool)
        for note in reports.notes(profile, least_pool):
            log.warning('Model "%s" on %s: %s', model.name, self.inventory.role, note)

    async def _fail(self, model: ModelEntry, error: ServingError) -> None:
        message = " ".join(error.message.split())[:MOST_ERROR_CHARACTERS]
        log.error('Model "%s" cannot be loaded on %s: %s', model.name, self.inventory.role, message)
        model.begin_failure(message, error.outlook if isinstance(error, SourceError) else "lasting")
        if model.in_memory:
            await self._ranks.unload(model)
        await self._drop_host_copy(model)
        model.finish_failure()

    # Freeing

    async def _release(self, model: ModelEntry) -> int:
        """Frees the model's optional memory, or joins the release that is under way, and returns the bytes freed.

        A release never waits for a request, and never unloads the model.
        """
        try:
            if not model.releasing:
                before = model.snapshot(self._ranks)
                if not planner.may_release(before):
                    return 0
                model.begin_release(asyncio.ensure_future(self._release_on_ranks(model, before.optional.releasable)))
            assert model.release_task is not None
            async with asyncio.timeout(RELEASE_SECONDS):
                return await asyncio.shield(model.release_task)
        except TimeoutError:
            log.warning('Releasing the memory of model "%s" has taken over %g seconds.', model.name, RELEASE_SECONDS)
            return 0
        finally:
            self.wake()

    async def _release_on_ranks(self, model: ModelEntry, size: int) -> int:
        await self._ranks.release(model)
        return size

    async def _evict(self, model: ModelEntry, reason: EvictionReason) -> int | None:
        """Unloads the model, and returns the bytes that it had, or None if it may not go now."""
        before = model.snapshot(self._ranks)
        if not planner.may_evict(before, reason):
            return None
        size = before.weight_bytes + before.optional.releasable
        parks = planner.should_park(self.inventory.snapshot(), before, reason)
        model.begin_eviction()
        await asyncio.shield(self._tasks.create_task(self._unload(model, parks)))  # it ends even if the caller leaves
        self.evictions[model.name, reason] += 1
        role = self.inventory.role
        log.info('Evicted model "%s" from %s (%s; cause: %s).', model.name, role, size_text(size), reason)
        return size

    async def _unload(self, model: ModelEntry, parks: bool = False) -> None:
        if parks:
            await self._ranks.park(model)
        else:
            await self._ranks.unload(model)
            await self._drop_host_copy(model)
        model.note_host_copy(parks)
        model.finish_unload()
        self.wake()

    async def _drop_host_copy(self, model: ModelEntry) -> None:
        if model.has_host_copy:
            model.note_host_copy(False)
            await self._ranks.drop_host_copy(model)


def _as_serving_error(error: Exception) -> ServingError:
    """Words any error of one model as that model's failure, which must never end the pod."""
    if isinstance(error, ServingError):
        return error
    if isinstance(error, ValueError):
        return ServingError(503, str(error))
    log.error("A model failed.", exc_info=error)
    return ServingError(503, f"{type(error).__name__}: {error}")


def _retired_message(model: ModelEntry) -> str:
    return f'Model "{model.name}" was changed or removed.'
