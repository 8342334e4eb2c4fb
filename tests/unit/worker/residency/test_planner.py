"""The worker's planner by itself. The pod's budget is 1,000 bytes, its ceiling 950, and it uses 100 with no model."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from quartet_server.contract.eviction import CEILING
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import MemoryPolicy
from quartet_server.wire.rank_messages import PoolSize
from quartet_server.worker.residency import accounting
from quartet_server.worker.residency.actions import (
    Drain,
    DropAdapters,
    Evict,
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
)
from quartet_server.worker.residency.planner import calls_for_another_plan, may_evict, plan, plan_relief
from quartet_server.worker.residency.snapshot import (
    GenerationSnapshot,
    MemoryUse,
    ModelSnapshot,
    OptionalMemory,
    PodSnapshot,
    State,
)
from tests.support.simulated import BASE, BUDGET, POOL, entry, profile_of

NOW = 1000
ONE_PAGE = PoolSize(pages=1)
WITH_POOL = {"pool": ONE_PAGE, "optional": OptionalMemory(releasable=POOL), "can_answer": True}
WITH_UNTOUCHED_POOL = WITH_POOL | {"optional": OptionalMemory(reserved=POOL)}


def absent(name, weights, *, pinned=False, priority=0, **fields):
    """A model that was inspected and is not in memory. It needs a KV pool if its name begins with "kv"."""
    model_settings = entry(name, weights, pinned=pinned, priority=priority)
    profile = profile_of(model_settings)
    model = ModelSnapshot(
        settings=model_settings,
        state=State.ABSENT,
        profile=profile,
        least_pool=ONE_PAGE if profile.kv else None,
        first_load_over=True,
        waited_since=NOW,
    )
    return replace(model, **fields)


def resident(name, weights, **fields):
    """A model that was loaded long ago, and has no pool."""
    loaded = {"state": State.RESIDENT, "weight_bytes": weights, "can_answer": not name.startswith("kv")}
    return absent(name, weights, **(loaded | fields))


def pod_of(*models, extra=0, now=NOW, retired=(), turn=None):
    """A pod with these models, which uses `extra` bytes more than they and its base explain."""
    in_memory = [model for model in (*models, *retired) if model.in_memory]
    used = BASE + extra + sum(model.weight_bytes + model.optional.releasable for model in in_memory)
    return PodSnapshot(
        role=Role.DECODE,
        policy=MemoryPolicy(),
        now=now,
        memory=MemoryUse(BUDGET, used),
        base_bytes=BASE,
        models=models,
        retired=retired,
        turn=turn,
        other_bytes_before_load=BASE + extra,
    )


WANTED = absent("wanted", 500, waiters=1)
LOADING = absent("loading", 500, state=State.LOADING, holds=1)

QUEUED = GenerationSnapshot(0, 1)
IN_PREFILL = GenerationSnapshot(0, 2, admitted_at=NOW - 100)
AFTER_A_LONG_PREFILL = GenerationSnapshot(0, 3, admitted_at=NOW - 30, first_tokens_at=NOW - 10)
STREAMING = GenerationSnapshot(0, 4, admitted_at=NOW - 30, first_tokens_at=NOW - 29)
DRAINING = {"holds": 4, "draining": True, "generations": (QUEUED, IN_PREFILL, AFTER_A_LONG_PREFILL, STREAMING)}

PLANS = {
    "a pod at rest does nothing": (pod_of(resident("a", 300), absent("b", 300)), []),
    "a restarted replica comes before all else": (
        pod_of(resident("a", 300, lost_by_a_replica=True), WANTED, extra=600),
        [Restore("a")],
    ),
    "above the ceiling a release comes before an eviction and before waiters": (
        pod_of(resident("a", 300), resident("kv", 300, **WITH_POOL), WANTED, extra=220),
        [Release("kv")],
    ),
    "above the ceiling the least recently used idle model is evicted": (
        pod_of(resident("busy", 200, holds=1), resident("new", 200, last_used=9), resident("old", 200), extra=260),
        [Evict("old", "full")],
    ),
    "above the ceiling busy and pinned models are left alone": (
        pod_of(resident("busy", 300, holds=1), resident("pinned", 300, pinned=True), extra=300),
        [],
    ),
    "a wanted model that fits is loaded": (pod_of(resident("a", 350), WANTED), [Load("wanted")]),
    "a pinned model is wanted with no request": (pod_of(absent("a", 800, pinned=True)), [Load("a")]),
    "a resident model gets its pool": (pod_of(resident("kv", 300, waiters=1)), [OpenPool("kv", ONE_PAGE)]),
    "the longest wait goes first": (
        pod_of(absent("late", 100, waiters=1), absent("early", 100, waiters=1, waited_since=NOW - 1)),
        [Load("early")],
    ),
    "a crowd has a head start": (
        pod_of(absent("alone", 100, waiters=1, waited_since=NOW - 9), absent("crowd", 100, waiters=3)),
        [Load("crowd")],
    ),
    "the head start is bounded": (
        pod_of(absent("crowd", 100, waiters=500), absent("alone", 100, waiters=1, waited_since=NOW - 26)),
        [Load("alone")],
    ),
    "no weights are loaded past the model that has the turn": (
        pod_of(resident("a", 400), absent("small", 10, waiters=1, waited_since=0), WANTED, turn="wanted"),
        [Evict("a", "request")],
    ),
    "a pool may be opened past the model that has the turn": (
        pod_of(resident("kv", 400, waiters=1), WANTED, turn="wanted"),
        [OpenPool("kv", ONE_PAGE)],
    ),
    "a model waits for its retired namesake": (pod_of(WANTED, retired=(resident("wanted", 100, holds=1),)), []),
    "a model waits for its own release": (pod_of(resident("kv", 100, waiters=1, releasing=True)), []),
    "making room begins with a release, even of an untouched pool": (
        pod_of(resident("kv", 320, **WITH_UNTOUCHED_POOL), WANTED),
        [SetTurn("wanted"), Release("kv")],
    ),
    "making room waits for an unload": (
        pod_of(resident("a", 200), resident("going", 200, state=State.UNLOADING), WANTED),
        [SetTurn("wanted")],
    ),
    "making room evicts one model at a time, lowest priority first": (
        pod_of(resident("high", 300, priority=1), resident("low", 100), resident("lowest", 100, priority=-1), WANTED),
        [SetTurn("wanted"), Evict("lowest", "request")],
    ),
    "a busy victim drains, and the idle one stays until it has": (
        pod_of(resident("idle", 300), resident("busy", 300, holds=1), absent("wanted", 800, waiters=1)),
        [SetTurn("wanted"), Drain("idle"), Drain("busy")],
    ),
    "a busy model is left its minimum residency": (
        pod_of(resident("busy", 400, holds=1, loaded_at=NOW - 1), WANTED),
        [SetTurn("wanted")],
    ),
    "a model that has just been granted counts as busy": (
        pod_of(resident("a", 400, waiters=1, waited_since=0), WANTED),
        [Grant("a"), SetTurn("wanted"), Drain("a")],
    ),
    "a draining model's waiters stay behind the model that has the turn": (
        pod_of(resident("a", 400, holds=1, draining=True, waiters=1, waited_since=0), WANTED, turn="wanted"),
        [],
    ),
    "a drain pauses the generations that have paid for their prompts": (
        pod_of(resident("a", 400, draining_since=NOW - 5, **DRAINING), WANTED, turn="wanted"),
        [Pause("a", (QUEUED, STREAMING))],
    ),
    "a drain first leaves its requests time to finish": (
        pod_of(resident("a", 400, draining_since=NOW - 4, **DRAINING), WANTED, turn="wanted"),
        [],
    ),
    "a slow load earns a longer turn": (
        pod_of(resident("a", 400, loaded_at=NOW - 40, load_seconds=15, **DRAINING), WANTED, turn="wanted"),
        [],
    ),
    "no load begins during another": (
        pod_of(LOADING, absent("a", 10, waiters=1), absent("b", 10, wants_preload=True)),
        [],
    ),
    "a load's memory is reserved against a pool": (pod_of(LOADING, resident("kv", 320, waiters=1)), [SetTurn("kv")]),
    "a pinned model drains for its pool": (
        pod_of(resident("kv", 340, pinned=True, holds=1, **WITH_POOL), WANTED),
        [SetTurn("wanted"), Drain("kv")],
    ),
    "a drain ends when nobody needs the room": (
        pod_of(resident("a", 400, draining=True), absent("wanted", 500), turn="wanted"),
        [SetTurn(None), Resume("a")],
    ),
    "a pod that has grown may pass the ceiling": (pod_of(WANTED, extra=400), [SetTurn("wanted"), Load("wanted")]),
    "preloads go by priority": (
        pod_of(absent("low", 100, wants_preload=True), absent("high", 100, priority=1, wants_preload=True)),
        [Load("high")],
    ),
    "a preload stops at the low watermark": (
        pod_of(resident("a", 400), absent("b", 251, wants_preload=True)),
        [SkipPreload("b")],
    ),
    "an empty pod preloads up to the ceiling": (pod_of(absent("a", 850, wants_preload=True)), [Load("a")]),
    "a preload waits for a model that is being inspected": (
        pod_of(absent("a", 100, wants_preload=True), absent("b", 100, state=State.PREPARING, inspecting=True)),
        [],
    ),
    "a preload is skipped while requests wait": (
        pod_of(resident("a", 400, holds=1, loaded_at=NOW), WANTED, absent("b", 10, wants_preload=True)),
        [SetTurn("wanted"), SkipPreload("b")],
    ),
}


@pytest.mark.parametrize(("pod", "expected"), PLANS.values(), ids=PLANS)
def test_the_plan(pod, expected):
    assert plan(pod) == expected


def test_a_model_that_can_never_fit_is_refused_and_nothing_is_evicted_for_it():
    (action,) = plan(pod_of(resident("pinned", 400, pinned=True), resident("a", 100), WANTED))
    assert isinstance(action, Refuse)
    assert "pinned models (pinned) 400 B" in action.message


def test_a_model_fails_when_the_pod_has_outgrown_its_budget():
    _, action = plan(pod_of(WANTED, extra=401))
    assert isinstance(action, Fail)
    assert "the pod itself takes 501 B" in action.message


def test_on_a_gpu_the_failure_says_that_other_processes_may_hold_the_memory():
    _, action = plan(pod_of(replace(WANTED, profile=replace(WANTED.profile, on_gpu=True)), extra=401))
    assert "with any other process on its GPU, takes 501 B" in action.message


def with_encoder(model):
    return replace(model, profile=replace(model.profile, stages=[Role.VISUAL]))


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([absent("text", 100)], 0),
        ([with_encoder(absent("a", 100))], 333),
        ([with_encoder(absent("a", 100)), absent("b", 500)], 200),
        ([with_encoder(absent("a", 100)), absent("b", 800)], 100),
        ([with_encoder(absent("a", 100)), absent("b", 650, pinned=True)], 50),
        ([with_encoder(absent("a", 840))], 0),
    ],
)
def test_the_room_for_decoding_is_what_the_models_leave_spare(listed, expected):
    assert accounting.decoding_bytes(pod_of(*listed)) == pytest.approx(expected, abs=1)


def test_the_room_for_decoding_leaves_out_the_bodies_and_on_a_gpu_is_a_share_of_the_host():
    pod = pod_of(with_encoder(absent("a", 100)), absent("b", 500))
    assert accounting.decoding_bytes(replace(pod, memory=replace(pod.memory, body_bytes=70))) == pytest.approx(
        130, abs=1
    )
    assert accounting.decoding_bytes(replace(pod, memory=replace(pod.memory, host_budget=9000))) == 3000


def test_a_pod_that_swaps_makes_room_for_bodies_beside_a_scorer():
    scorer = replace(WANTED, profile=replace(WANTED.profile, stages=[Role.PREFILL]))
    pod = pod_of(resident("a", 300), absent("b", 500), scorer)
    assert plan(pod) == [Load("wanted")]
    with_bodies = replace(pod, memory=replace(pod.memory, body_bytes=70))
    assert plan(with_bodies) == [SetTurn("wanted"), Evict("a", "request")]


def test_a_pod_that_swaps_makes_room_for_decoding_beside_a_model_with_an_encoder():
    others = (resident("a", 300), absent("b", 500))
    assert plan(pod_of(*others, WANTED)) == [Load("wanted")]
    assert plan(pod_of(*others, with_encoder(WANTED))) == [SetTurn("wanted"), Evict("a", "request")]


@pytest.mark.parametrize(
    ("remedy", "sparing", "expected"),
    [
        ("release", None, [Release("kv-old"), Release("kv-new")]),
        ("release", "kv-old", [Release("kv-new")]),
        ("evict", None, [Evict("kv-old", "out_of_memory")]),
        ("evict", "kv-old", [Evict("kv-new", "out_of_memory")]),
    ],
)
def test_relief_is_every_release_or_one_eviction(remedy, sparing, expected):
    pod = pod_of(
        resident("kv-busy", 100, holds=1, **WITH_POOL),
        resident("kv-new", 100, last_used=NOW, **WITH_POOL),
        resident("kv-old", 100, **WITH_POOL),
    )
    assert plan_relief(pod, remedy, sparing) == expected


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({}, ["request", "operator", "spec"]),
        ({"waiters": 1}, ["request", "spec"]),
        ({"pinned": True}, ["spec"]),
        ({"holds": 1}, []),
        ({"releasing": True}, []),
        ({"state": State.LOADING}, []),
    ],
)
def test_who_may_evict_a_model(fields, allowed):
    model = resident("a", 100, **fields)
    assert [reason for reason in ("request", "operator", "spec") if may_evict(model, reason)] == allowed


@st.composite
def models(draw, name):
    weights = draw(st.integers(1, 18)) * 50
    fields = {
        "pinned": draw(st.sampled_from([False, False, False, True])),
        "priority": draw(st.integers(0, 2)),
        "waiters": draw(st.sampled_from([0, 0, 1, 8])),
        "waited_since": NOW - draw(st.integers(0, 60)),
        "last_used": NOW - draw(st.integers(0, 60)),
    }
    if draw(st.booleans()):
        return absent(name, weights, wants_preload=draw(st.booleans()), **fields)
    if name.startswith("kv"):
        fields |= draw(st.sampled_from([{}, WITH_POOL, WITH_UNTOUCHED_POOL]))
    model = resident(name, weights // 2, loaded_at=NOW - draw(st.integers(0, 60)), **fields)
    holds = draw(st.integers(0, 1)) if model.can_answer else 0
    return replace(model, holds=holds, draining=draw(st.sampled_from([False, False, True])))


@st.composite
def pods(draw):
    names = draw(st.lists(st.sampled_from(["a", "b", "c", "kv-a", "kv-b", "kv-c"]), min_size=1, unique=True))
    listed = [draw(models(name)) for name in names]
    return pod_of(*listed, extra=draw(st.sampled_from([0, 0, 40, 300])), turn=draw(st.sampled_from([None, *names])))


def after(pod, action):
    """The pod once an action has had exactly the effect that it is meant to have."""
    if isinstance(action, SetTurn):
        return replace(pod, turn=action.model)
    model = pod.model(action.model)
    granted = {"holds": model.holds + model.waiters, "waiters": 0}
    no_pool = {"pool": None, "optional": OptionalMemory(), "can_answer": model.least_pool is None}
    gone = no_pool | {"can_answer": False, "draining": False}
    loaded = {"state": State.RESIDENT, "weight_bytes": model.profile.weight_bytes, "loaded_at": pod.now}
    answering = granted | (WITH_POOL if model.least_pool else {"can_answer": True})
    changes = {
        Load: loaded | no_pool | {"wants_preload": False} | (answering if model.waiters else {}),
        OpenPool: answering,
        Release: no_pool,
        Evict: gone | {"state": State.ABSENT},
        Drain: {"draining": True},
        Resume: {"draining": False},
        Grant: granted | {"draining": False},
        Refuse: {"waiters": 0},
        Fail: gone | {"state": State.PREPARING, "profile": None, "waiters": 0, "wants_preload": False},
        SkipPreload: {"wants_preload": False},
    }
    changed = replace(model, **changes[type(action)])
    listed = [changed if other is model else other for other in pod.models]
    extra = pod.memory.used - pod_of(*pod.models).memory.used
    return pod_of(*listed, extra=extra, now=pod.now, turn=pod.turn)


def check_is_safe(pod, action):
    if isinstance(action, Evict | Release):
        model = pod.model(action.model)
        assert model.state is State.RESIDENT
        assert not model.holds
    if isinstance(action, Evict):
        assert not pod.model(action.model).settings.pinned
    if isinstance(action, Load | OpenPool):
        result = after(pod, action)
        promised = result.memory.used + sum(model.optional.reserved for model in result.in_memory())
        assert promised <= BUDGET
        others = [model for model in pod.in_memory() if model.name != action.model]
        if any(not model.settings.pinned for model in others):  # the last 5% are only for when nothing else can go
            assert promised <= CEILING * BUDGET


@settings(max_examples=100)
@given(pods())
def test_a_plan_changes_no_input_and_only_its_last_action_takes_time(pod):
    before = copy.deepcopy(pod)
    actions = plan(pod)
    assert pod == before
    assert plan(pod) == actions
    assert not any(isinstance(action, Load | OpenPool | Restore | Release | Evict | Fail) for action in actions[:-1])


@settings(max_examples=100)
@given(pods())
def test_every_action_is_safe_and_every_waiter_is_served_or_refused(pod):
    """Whenever the planner waits, the running requests end and ten seconds pass."""
    for _ in range(100):
        actions = plan(pod)
        for action in actions:
            check_is_safe(pod, action)
            pod = after(pod, action)
        if calls_for_another_plan(actions):
            continue
        if not any(model.waiters for model in pod.models):
            return
        idle = tuple(replace(model, holds=0) for model in pod.models)
        pod = replace(pod, models=idle, now=pod.now + 10)
    pytest.fail(f"Requests still wait, or the planner never rests: {pod}")


@pytest.mark.parametrize(("extra", "drops"), [(350, False), (420, True)])
def test_idle_adapters_go_at_the_high_watermark(extra, drops):
    adapted = resident("kv", 300, **WITH_POOL | {"optional": OptionalMemory(releasable=100, idle_adapters=40)})
    assert plan(pod_of(adapted, extra=extra)) == [DropAdapters("kv")] * drops


def test_idle_adapters_go_before_any_pool_or_model_to_make_room():
    adapted = resident("kv", 300, **WITH_POOL | {"optional": OptionalMemory(releasable=100, idle_adapters=40)})
    assert plan(pod_of(adapted, absent("wanted", 500, waiters=1)))[-1] == DropAdapters("kv")
