"""The pod's memory accounting: what is reserved, what each model needs, and which models can never fit."""

from collections.abc import Iterable, Sequence

from quartet_server.contract.eviction import CEILING, size_text
from quartet_server.contract.roles import Role
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.snapshot import ModelSnapshot, PodSnapshot, State

HARD_WATERMARK = CEILING - 0.05
"""The share of the budget that a KV pool may reach when a useful context does not fit under the low watermark.

It is below the ceiling because the pod's own use grows a little as it runs.
"""

GPU_FILL = 0.9
"""The share of a GPU up to which KV pools fill it. They can give the room back, so the watermarks leave them out."""
MOST_PARKED_SHARE = 0.5
"""The share of the host's budget that parked weights may take. Without a limit, that budget is the whole node's."""

MOST_DECODING_SHARE = 1 / 3
"""The most of the budget that is kept for decoding images and sound."""
CROWDED_DECODING_SHARE = 1 / 10
"""What is kept for that in a pod whose models leave nothing spare."""

_MEDIA_STAGES = (Role.VISUAL, Role.AUDIO)


def reserved_bytes(pod: PodSnapshot) -> int:
    """What the models in memory may come to use besides what is measured: a load, untouched KV pages, and one step."""
    return _unread_bytes(pod) + _untouched_bytes(pod) + _working_bytes(pod)


def shortfall(pod: PodSnapshot, model: ModelSnapshot, share: float = CEILING) -> float:
    """The bytes to free before the model can answer with no more than `share` of the budget used or reserved.

    A negative result is the room that would be left over.
    """
    needed = pod.memory.used + _unread_bytes(pod) + _untouched_bytes(pod) + _peak_bytes(model, _working_bytes(pod))
    return needed - share * pod.memory.budget


def room_to_make(pod: PodSnapshot, model: ModelSnapshot) -> float:
    """The bytes that other models should give up for this one.

    A pod that swaps models fills up to its ceiling at every turn, so it also keeps free a margin, or the room
    for inputs if that is more. One whose models all fit together does not begin to swap for that.
    """
    if _spare_beside(pod, pod.models, CEILING) >= 0:
        return shortfall(pod, model)
    return shortfall(pod, model) + max(pod.memory.margin, _input_bytes(pod, [model, *pod.in_memory()]))


def decoding_bytes(pod: PodSnapshot) -> int:
    """The host memory for decoding images and sound. On a CPU, it comes out of what the models leave spare.

    It follows from the profiles and not from a measurement, so that no answer depends on what else is running.
    """
    if pod.memory.host_budget is not None:
        return int(MOST_DECODING_SHARE * pod.memory.host_budget)
    encoders = [model for model in pod.models if _decodes_media(model)]
    if not encoders:
        return 0
    largest = max(encoders, key=_peak_bytes)
    pinned = [model for model in _pinned(pod) if model is not largest]
    beside_all = _spare_beside(pod, pod.models, HARD_WATERMARK) - pod.memory.body_bytes
    beside_largest = _spare_beside(pod, [largest, *pinned], HARD_WATERMARK) - pod.memory.body_bytes
    when_crowded = min(beside_largest, CROWDED_DECODING_SHARE * pod.memory.budget)
    return int(min(MOST_DECODING_SHARE * pod.memory.budget, max(beside_all, when_crowded, 0)))


def least_pool(pod: PodSnapshot, model: ModelSnapshot, profile: ModelProfile) -> PoolSize | None:
    """The smallest KV pool that the model will run with, sized as if only the pinned models were beside it."""
    if profile.kv is None:
        return None
    pinned = [other.profile for other in _pinned(pod) if other.profile and other is not model]
    taken = pod.base_bytes + sum(other.weight_bytes for other in pinned) + profile.weight_bytes + profile.working_bytes
    under_fill = _fill_share(pod) * pod.memory.budget - taken
    under_hard_watermark = HARD_WATERMARK * pod.memory.budget - taken
    return kv_sizing.least_pool(profile.kv, model.settings, under_fill, under_hard_watermark)


def pool_size(pod: PodSnapshot, model: ModelSnapshot) -> PoolSize | None:
    """The KV pool to open for the model now: its least pool, plus a share of the spare memory.

    The spare memory is what would be left if every model were loaded with its least pool: under the low watermark, or
    on a GPU under `GPU_FILL`. The models that have no pool yet share it equally. A pool on a GPU shrinks when it has
    to, and so leaves no room for an absent model that nobody has asked for.
    """
    if not (model.profile and model.profile.kv and model.least_pool):
        return None
    still_to_come = 0
    sharers = 1
    for other in pod.models:
        if other is model or other.error or other.pool is not None:
            continue
        if pod.memory.has_whole_gpu and not _is_in_or_coming(other):
            continue
        if other.profile is None or other.profile.kv is not None:  # one that is not inspected yet may need a pool
            sharers += 1
        if other.profile:
            still_to_come += kv_sizing.pool_bytes(other.profile.kv, other.least_pool)
            if not other.in_memory:
                still_to_come += other.profile.weight_bytes
    under_fill = -shortfall(pod, model, _fill_share(pod))
    beside_inputs = -shortfall(pod, model) - _input_bytes(pod, pod.models)
    spare = min(under_fill, beside_inputs) - still_to_come
    return kv_sizing.larger_pool(model.profile.kv, model.settings, model.least_pool, spare / sharers)


def pool_bytes_on_gpu(model: ModelSnapshot) -> int:
    return kv_sizing.pool_bytes(model.profile.kv, model.pool) if model.profile and model.profile.on_gpu else 0


def pool_surplus(model: ModelSnapshot) -> int:
    """What a model on a GPU would free by going back to its least pool."""
    least_bytes = kv_sizing.pool_bytes(model.profile.kv, model.least_pool) if model.profile else 0
    return max(0, pool_bytes_on_gpu(model) - least_bytes)


def has_room_to_park(pod: PodSnapshot, model: ModelSnapshot) -> bool:
    """Tells whether the host can keep the weights of a model that leaves its GPU, and stay under the low watermark."""
    host_budget = pod.memory.host_budget
    if host_budget is None or model.has_host_copy:
        return model.has_host_copy
    leaving = [other for other in pod.models if other.state is State.UNLOADING and not other.has_host_copy]
    to_come = sum(other.all_weight_bytes for other in (model, *leaving))
    parked = sum(other.all_weight_bytes for other in pod.models if other.has_host_copy) + to_come
    used = pod.memory.host_used + to_come
    return parked <= MOST_PARKED_SHARE * host_budget and used <= pod.policy.low_watermark * host_budget


def misfits(pod: PodSnapshot) -> dict[str, str]:
    """The absent models for which no eviction could make room, each with a message that says why.

    Pinned models are judged first, each beside the pinned ones that fit before it. The others are judged beside all
    of those.
    """
    messages = {}
    pinned_that_fit: list[ModelSnapshot] = []
    unpinned = [model for model in pod.models if not model.settings.pinned]
    limit = CEILING * pod.memory.budget
    for model in _pinned(pod) + unpinned:
        if model.profile is None:
            continue
        if model.state is State.ABSENT and pod.base_bytes + _weight_bytes(pinned_that_fit) + _peak_bytes(model) > limit:
            messages[model.name] = no_room_message(pod, model, pinned_that_fit, pod.base_bytes)
        elif model.settings.pinned and model.profile.stages:
            pinned_that_fit.append(model)
    return messages


def no_room_message(pod: PodSnapshot, model: ModelSnapshot, pinned: list[ModelSnapshot], base_bytes: int) -> str:
    """Tells the user why the model does not fit beside the pod itself and these pinned models, and what to change."""
    on_gpu = model.profile is not None and model.profile.on_gpu
    field = "tensorParallel" if on_gpu else "resources.limits.memory"
    remedy = f"Raise {pod.role}.{field}, or lower maxContext"
    others = ", with any other process on its GPU," if on_gpu else ""
    taken = f"the pod itself{others} takes {size_text(base_bytes)}"
    if pinned:
        names = ", ".join(other.name for other in pinned)
        taken += f" and its pinned models ({names}) {size_text(_weight_bytes(pinned))}"
        remedy += ", or pin fewer"
    return (
        f'Model "{model.name}" needs {size_text(_peak_bytes(model))} on {pod.role}, whose budget is '
        f"{size_text(pod.memory.budget)}. It may fill {CEILING:.0%} of that, and {taken}. {remedy}."
    )


def _fill_share(pod: PodSnapshot) -> float:
    return GPU_FILL if pod.memory.has_whole_gpu else pod.policy.low_watermark


def _is_in_or_coming(model: ModelSnapshot) -> bool:
    return model.in_memory or model.wants_preload or bool(model.waiters) or model.settings.pinned


def _pinned(pod: PodSnapshot) -> list[ModelSnapshot]:
    """The pinned models. Those in memory come first, since they have their room already."""
    pinned = [model for model in pod.models if model.settings.pinned]
    return sorted(pinned, key=lambda model: not model.in_memory)


def _peak_bytes(model: ModelSnapshot, others_working: int = 0) -> int:
    """The most that the model would add to the pod, from its present state until it answers."""
    if model.profile is None or not model.profile.stages:
        return 0
    return kv_sizing.peak_bytes(model.profile, model.least_pool, model.state is State.RESIDENT, others_working)


def _spare_beside(pod: PodSnapshot, models: Sequence[ModelSnapshot], share: float) -> float:
    """What would be left under this share of the budget if these models, and no others, could all answer."""
    taken = pod.base_bytes
    working = 0
    for model in models:
        if model.profile:
            taken += model.profile.weight_bytes + kv_sizing.pool_bytes(model.profile.kv, model.least_pool)
            working = max(working, model.profile.working_bytes)
    return share * pod.memory.budget - taken - working


def _decodes_media(model: ModelSnapshot) -> bool:
    profile = model.profile
    return profile is not None and not profile.on_gpu and any(stage in profile.stages for stage in _MEDIA_STAGES)


def _takes_large_bodies(model: ModelSnapshot) -> bool:
    """Tells whether the model is sent files, or inputs to score."""
    profile = model.profile
    is_scorer = profile is not None and profile.kv is None and Role.PREFILL in profile.stages
    return is_scorer or _decodes_media(model)


def _input_bytes(pod: PodSnapshot, models: Sequence[ModelSnapshot]) -> int:
    """The room on the models' device that these models' inputs need, while they are in flight and being decoded."""
    body_bytes = pod.memory.body_bytes if any(map(_takes_large_bodies, models)) else 0
    return body_bytes + (decoding_bytes(pod) if any(map(_decodes_media, models)) else 0)


def _unread_bytes(pod: PodSnapshot) -> int:
    """What the load that is under way has yet to take, with the weights that a restarted replica waits for."""
    unread = _weight_bytes(model for model in pod.in_memory() if model.lost_by_a_replica and not model.being_read)
    for model in pod.in_memory():
        if model.being_read and model.profile:
            weights = model.profile.weight_bytes
            arrived = min(weights, max(0, pod.other_bytes - pod.other_bytes_before_load))
            pool = 0 if model.pool else kv_sizing.pool_bytes(model.profile.kv, model.least_pool)
            unread += weights - arrived + max(model.profile.loading_bytes, pool)
    return unread


def _untouched_bytes(pod: PodSnapshot) -> int:
    return sum(model.optional.reserved for model in pod.in_memory())


def _working_bytes(pod: PodSnapshot) -> int:
    """The working memory of the largest step. Steps run one at a time, so they do not add up."""
    return max((model.profile.working_bytes for model in pod.in_memory() if model.profile), default=0)


def _weight_bytes(models: Iterable[ModelSnapshot]) -> int:
    """The weights of these models: as measured for one that was ever loaded, and otherwise as predicted."""
    return sum(model.weight_bytes or model.profile.weight_bytes for model in models if model.profile)
