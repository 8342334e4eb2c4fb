"""From a snapshot of the pod to what it should do next about its memory. Decisions only: `controller` acts on them.

The operator plans ahead for the whole deployment. This planner is for when one pod cannot wait: a request needs a
model that is absent, memory is nearly full, or a step has run out of it.

A model's size is a prediction, and freed memory does not always go back to the system. So a plan moves memory at most
once, in its last action, and the next plan starts from a new measurement.

A load goes on in the background, with its memory reserved. The plans that are made meanwhile serve the resident models,
and begin no other load.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from quartet_server.contract.eviction import CEILING, enough_of, eviction_order, release_order
from quartet_server.contract.report import ModelReport
from quartet_server.worker.residency import accounting, turns
from quartet_server.worker.residency.actions import (
    Action,
    Drain,
    DropAdapters,
    DropHostCopy,
    Evict,
    EvictionReason,
    Fail,
    Grant,
    Load,
    OpenPool,
    Pause,
    Refuse,
    Release,
    Restore,
    Resume,
    SetTurn,
    SkipPreload,
    SkipWarmUp,
    WarmUp,
)
from quartet_server.worker.residency.reports import model_reports
from quartet_server.worker.residency.snapshot import ModelSnapshot, PodSnapshot, State

HEAD_START_SECONDS = 5
"""Each waiter counts as this much more waiting for its model, since one load then serves more requests."""
MOST_HEAD_STARTS = 6
"""Waiters past this number add nothing, so that a crowd cannot keep a lone request waiting for ever."""


def plan(pod: PodSnapshot) -> list[Action]:
    """The pod's next actions, in the order in which to carry them out.

    The most urgent need goes first: a replica that has restarted, then memory above the ceiling, then requests that
    wait, and last the models that are to be loaded and warmed up ahead of need.
    """
    urgent = (
        _restore_replicas(pod)
        or _shed_adapters(pod)
        or _stay_under_ceiling(pod)
        or _relieve_host(pod)
        or _skip_warm_up(pod)
    )
    if urgent:
        return [urgent]
    actions, turn = _serve_waiters(pod)
    if calls_for_another_plan(actions):
        return actions
    pod = _after_answers(pod, actions)
    if turn is None:
        return actions + _drain_only(pod, []) + (_preload(pod) or _warm_up(pod))
    actions += _make_room(pod, turn)
    if calls_for_another_plan(actions):
        return actions
    return actions + _preload(pod)


def calls_for_another_plan(actions: Sequence[Action]) -> bool:
    """Tells whether there may be more to do straight after these actions. If not, the pod waits for a change."""
    return any(not isinstance(action, Grant | Refuse | Drain | Pause | SetTurn) for action in actions)


def plan_relief(
    pod: PodSnapshot, remedy: Literal["release", "evict"], sparing: str | None = None
) -> list[Release | Evict]:
    """What to free for work that has run out of memory: every release that is possible, or else one eviction.

    The model of a failed step is busy, and so is left alone. The model of a failed load is not: name it in `sparing`.
    """
    reports = _reports_except(pod, sparing)
    if remedy == "release":
        return [Release(name) for name in release_order(reports)]
    idle = [name for name in eviction_order(reports, 0, for_request=True) if not reports[name].busy]
    return [Evict(idle[0], "out_of_memory")] if idle else []


def plan_pool(pod: PodSnapshot, model: ModelSnapshot) -> OpenPool:
    """The action that makes a resident model able to answer. A model that has a pool already keeps its size."""
    return OpenPool(model.name, model.pool or accounting.pool_size(pod, model))


def may_evict(model: ModelSnapshot, reason: EvictionReason) -> bool:
    """Tells whether the model may be unloaded now, whoever asks for that."""
    if model.state is not State.RESIDENT or model.holds or model.releasing or model.restoring:
        return False
    if reason == "spec":  # the model is no longer listed, so its pin is void
        return True
    if reason == "operator" and model.waiters:  # the operator decided from a report that is now stale
        return False
    return not model.settings.pinned


def should_park(pod: PodSnapshot, model: ModelSnapshot, reason: EvictionReason) -> bool:
    """Parking would wait for a load that is under way. A step that lacks memory cannot wait for a first copy either."""
    if reason == "spec" or pod.loading or (reason == "out_of_memory" and not model.has_host_copy):
        return False
    return accounting.has_room_to_park(pod, model)


def may_release(model: ModelSnapshot) -> bool:
    """Tells whether the model is idle and has optional memory to give up."""
    has_some = bool(model.optional.releasable or model.optional.reserved or model.optional.on_host)
    return model.state is State.RESIDENT and not model.holds and has_some


def _restore_replicas(pod: PodSnapshot) -> Restore | None:
    """A replica that has restarted is empty, and gets the resident models back one at a time."""
    if pod.loading:
        return None
    for model in pod.models:
        if model.lost_by_a_replica and not model.releasing:
            return Restore(model.name)
    return None


def drop_adapters(pod: PodSnapshot) -> list[DropAdapters]:
    """Idle adapters are the first memory to go, since one is quick to read again."""
    return [DropAdapters(model.name) for model in pod.models if model.optional.idle_adapters]


def _shed_adapters(pod: PodSnapshot) -> DropAdapters | None:
    """They go at the high watermark, which is where the operator would begin to release and evict."""
    pressure = pod.memory.used - sum(map(accounting.pool_bytes_on_gpu, pod.in_memory()))
    is_pressed = pod.memory.over_ceiling or pressure > pod.policy.high_watermark * pod.memory.budget
    return next(iter(drop_adapters(pod)), None) if is_pressed else None


def _stay_under_ceiling(pod: PodSnapshot) -> Release | Evict | None:
    """Above the ceiling the pod frees what it can without the operator, but it disturbs no request."""
    if not pod.memory.over_ceiling:
        return None
    reports = model_reports(pod)
    release = _next_release(reports, reservations=False)
    if release:
        return release
    idle = [name for name in eviction_order(reports, 0) if not reports[name].busy]
    return Evict(idle[0], "full") if idle else None


def _relieve_host(pod: PodSnapshot) -> DropHostCopy | Release | None:
    """A pod whose models are on a GPU can still fill the host's memory. Parked weights go first, and then caches."""
    if not pod.memory.host_over_ceiling:
        return None
    by_last_use = sorted(pod.models, key=lambda model: model.last_used)
    for model in by_last_use:
        if model.has_host_copy and model.state in (State.ABSENT, State.RESIDENT):
            return DropHostCopy(model.name)
    releasable = (
        model for model in by_last_use if model.optional.on_host and may_release(model) and not model.releasing
    )
    return next((Release(model.name) for model in releasable), None)


def _skip_warm_up(pod: PodSnapshot) -> SkipWarmUp | None:
    """A warm-up would hold up every request, for many passes of which it needs only a few."""
    due = next((model for model in pod.models if model.wants_warm_up), None)
    return SkipWarmUp(due.name) if due and pod.has_requests else None


def _warm_up(pod: PodSnapshot) -> list[Action]:
    """Warms a model up once all that are to be loaded are there, since only then is the size of its pool known."""
    due = next((model for model in pod.models if model.wants_warm_up), None)
    if due is None or pod.loading or any(model.wants_preload or model.inspecting for model in pod.models):
        return []
    if not pod.all_replicas_up:
        return []
    if accounting.room_to_make(pod, due) > 0:
        return [SkipWarmUp(due.name)]
    return [WarmUp(due.name, plan_pool(pod, due).pool)]


def _serve_waiters(pod: PodSnapshot) -> tuple[list[Action], ModelSnapshot | None]:
    """Goes down the line of wanted models, and serves each one that needs no room made for it.

    Returns the actions, and the first model in line that does need room. That model has the turn, and keeps it until
    it has its room. Meanwhile no model behind it may load weights, or leave a drain, since either would take the room
    that is being made. A resident model may still open its pool, if that fits.
    """
    line = _wanted_in_order(pod)
    misfits = accounting.misfits(pod) if line else {}
    actions: list[Action] = []
    turn: ModelSnapshot | None = None
    for model in line:
        if model.name in misfits:
            if model.waiters:
                actions.append(Refuse(model.name, misfits[model.name]))
        elif _in_transition(pod, model) or (model.draining and turn is not None):
            continue
        elif model.can_answer:
            actions.append(Grant(model.name))
        elif (turn is None or model.state is State.RESIDENT) and accounting.room_to_make(pod, model) <= 0:
            return [*actions, *_set_turn(pod, turn), _bring_in(pod, model)], turn
        elif turn is None:
            turn = model
    return actions + _set_turn(pod, turn), turn


def _wanted_in_order(pod: PodSnapshot) -> list[ModelSnapshot]:
    """The models that requests wait for, and the pinned ones that are absent.

    The model that has the turn comes first, then a pinned one that nobody waits for, and then the others by the length
    of their wait, so that none starves.
    """

    def place_in_line(model: ModelSnapshot) -> tuple[bool, float]:
        head_start = HEAD_START_SECONDS * min(model.waiters, MOST_HEAD_STARTS)
        since = model.waited_since - head_start if model.waiters else -math.inf
        return model.name != pod.turn, since

    wanted = [model for model in pod.models if model.waiters or (model.settings.pinned and model.state is State.ABSENT)]
    return sorted(wanted, key=place_in_line)


def _make_room(pod: PodSnapshot, model: ModelSnapshot) -> list[Action]:
    """One step toward room for the model that has the turn. The remedies are tried from the cheapest to the dearest.

    1. Drop idle adapters, and then release an idle model's optional memory. Both are quick to build again.
    2. Drain busy models whose pools could shrink by enough. They are then released, and come back with smaller ones.
    3. Evict the victims: the first models in the eviction order whose sizes cover the shortfall. If one of them is
       busy, all of them drain first, and none is evicted until all are idle. `turns` says when their generations are
       paused.
    4. If evicting all that may go would not be enough, see `_wait_for_more_victims`.
    5. If nothing is left to free, see `_load_or_fail`.

    An empty list means that the model has to wait for something that is under way.
    """
    if drop_adapters(pod):
        return [drop_adapters(pod)[0]]
    others = _reports_except(pod, model.name)
    release = _next_release(others, reservations=True)  # an untouched pool is free to give up, and counts as taken
    if release:
        return [release]
    if any(other.state is State.UNLOADING or other.warming_up for other in pod.in_memory()):
        return []  # memory is about to come back, and may be enough

    shortfall = accounting.room_to_make(pod, model)
    surplus = {other.name: accounting.pool_surplus(other) for other in pod.models if other is not model}
    if sum(surplus.values()) >= shortfall > 0:
        return _drain_only(pod, enough_of(sorted(surplus, key=lambda name: -surplus[name]), surplus, shortfall))
    evictable = eviction_order(others, pod.policy.min_residency, for_request=True)
    sizes = {name: other.weight_bytes + other.releasable_bytes + other.reserved_bytes for name, other in others.items()}
    victims = enough_of(evictable, sizes, shortfall)
    if sum(sizes[name] for name in victims) < shortfall:
        if pod.loading:
            return _drain_only(pod, [])  # the load's end frees some memory, and brings another victim
        staying = {name: other for name, other in others.items() if other.resident and name not in evictable}
        to_drain = _wait_for_more_victims(pod, victims, staying)
        if to_drain is not None:
            return _drain_only(pod, to_drain)
    if not victims:
        return [_load_or_fail(pod, model)]
    if any(others[name].busy for name in victims):
        return _drain_only(pod, victims)
    return [Evict(victims[0], "request")]  # only one, since the next measurement may spare the rest


def _wait_for_more_victims(
    pod: PodSnapshot, victims: list[str], staying: Mapping[str, ModelReport]
) -> list[str] | None:
    """The models to drain while the victims would free too little, or None if waiting cannot help.

    `staying` are the resident models that may not be evicted now. Time alone frees more if one of them is still within
    its `min_residency` or in a release, or if a retired model has yet to go. Nobody need be held up for that.

    Otherwise they are all pinned. A pinned model keeps its weights but not its pool, so one that has a pool drains
    beside the victims, and is released when it is idle.
    """
    if pod.retired or any(model.releasing or not model.pinned for model in staying.values()):
        return []
    with_pool = [name for name, model in staying.items() if model.releasable_bytes or model.reserved_bytes]
    return victims + with_pool if with_pool else None


def _load_or_fail(pod: PodSnapshot, model: ModelSnapshot) -> Action:
    """The last resort, when only pinned weights are left and the model still does not fit under the ceiling.

    The model is no misfit, so it did fit when the pod's own size was measured, and the pod has grown since. The share
    of the budget above the ceiling is there for that.
    """
    if accounting.shortfall(pod, model, share=1) <= 0:
        return _bring_in(pod, model)
    in_memory = pod.in_memory()
    pinned = [other for other in in_memory if other is not model]
    base_bytes = pod.memory.used - sum(other.weight_bytes for other in in_memory)
    return Fail(model.name, accounting.no_room_message(pod, model, pinned, base_bytes))


def _preload(pod: PodSnapshot) -> list[Action]:
    """Loads or skips the most important model that is to be loaded ahead of need. Nothing is evicted for one."""
    candidates = [model for model in pod.models if model.wants_preload and not _has_predecessor(pod, model)]
    if not candidates or pod.loading:
        return []
    if any(model.inspecting and not model.error for model in pod.models):
        return []  # that model is about to be a candidate too, and may have a higher priority
    model = max(candidates, key=lambda candidate: candidate.settings.priority)
    pools_share = sum(map(accounting.pool_bytes_on_gpu, pod.in_memory())) / pod.memory.budget
    share = min(pod.policy.low_watermark + pools_share, CEILING)
    if not pod.in_memory():  # an empty pod takes any model that fits
        share = CEILING
    requests_wait = any(other.waiters and other.profile for other in pod.models)
    if model.state is not State.ABSENT or requests_wait:
        return [SkipPreload(model.name)]
    shortfall = accounting.shortfall(pod, model, share)
    if shortfall <= 0:
        return [Load(model.name)]
    if pools_share and accounting.shortfall(pod, model, pod.policy.low_watermark + pools_share) <= 0:
        if any(other.releasing for other in pod.models):
            return []
        idle = [other for other in pod.models if may_release(other) and accounting.pool_surplus(other)]
        if sum(map(accounting.pool_surplus, idle)) >= shortfall:  # pools that fill a GPU are all that is in the way
            return [Release(max(idle, key=accounting.pool_surplus).name)]
    return [SkipPreload(model.name)]


def _bring_in(pod: PodSnapshot, model: ModelSnapshot) -> Load | OpenPool:
    return Load(model.name) if model.state is State.ABSENT else plan_pool(pod, model)


def _next_release(reports: Mapping[str, ModelReport], *, reservations: bool) -> Release | None:
    names = [name for name in release_order(reports, reservations=reservations) if not reports[name].releasing]
    return Release(names[0]) if names else None


def _drain_only(pod: PodSnapshot, names: Sequence[str]) -> list[Action]:
    """The actions after which these models drain, and no others do. Their generations are paused in time."""
    actions: list[Action] = []
    for model in pod.models:
        if model.name in names and not model.draining:
            actions.append(Drain(model.name))
        elif model.name not in names and model.draining:
            actions.append(Resume(model.name))
        elif model.draining:
            generations = turns.generations_to_pause(model, pod.now)
            if generations:
                actions.append(Pause(model.name, generations))
    return actions


def _set_turn(pod: PodSnapshot, model: ModelSnapshot | None) -> list[Action]:
    name = None if model is None else model.name
    return [] if name == pod.turn else [SetTurn(name)]


def _after_answers(pod: PodSnapshot, actions: Sequence[Action]) -> PodSnapshot:
    """The pod once these actions have answered their waiters. A model that was just granted is busy, not a victim."""
    models = {model.name: model for model in pod.models}
    for action in actions:
        if isinstance(action, Grant):
            model = models[action.model]
            models[action.model] = replace(model, holds=model.holds + model.waiters, waiters=0, draining=False)
        elif isinstance(action, Refuse):
            models[action.model] = replace(models[action.model], waiters=0)
    return replace(pod, models=tuple(models.values()))


def _in_transition(pod: PodSnapshot, model: ModelSnapshot) -> bool:
    """Tells whether something that is under way has to end before the model can be served."""
    if model.releasing or _has_predecessor(pod, model):
        return True
    if model.state is State.ABSENT:
        return pod.loading
    if model.state is State.RESIDENT:
        return (model.restoring or model.lost_by_a_replica) and not model.can_answer
    return True


def _has_predecessor(pod: PodSnapshot, model: ModelSnapshot) -> bool:
    """The ranks know a model by its name, so a retired model of that name has to be gone before this one loads."""
    return any(retired.name == model.name for retired in pod.retired)


def _reports_except(pod: PodSnapshot, name: str | None) -> dict[str, ModelReport]:
    return {other: report for other, report in model_reports(pod).items() if other != name}
