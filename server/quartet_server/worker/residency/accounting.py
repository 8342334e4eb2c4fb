"""The pod's memory accounting: what is reserved, what each model needs, and which models can never fit."""

from collections.abc import Iterable

from quartet_server.contract.eviction import CEILING, size_text
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.snapshot import ModelSnapshot, PodSnapshot, State

HARD_WATERMARK = CEILING - 0.05
"""The share of the budget that a KV pool may reach when a useful context does not fit under the low watermark.

It is below the ceiling because the pod's own use grows a little as it runs.
"""


def reserved_bytes(pod: PodSnapshot) -> int:
    """What the models in memory may come to use besides what is measured: untouched KV pages, and one step."""
    return _untouched_bytes(pod) + _working_bytes(pod)


def shortfall(pod: PodSnapshot, model: ModelSnapshot, share: float = CEILING) -> float:
    """The bytes to free before the model can answer with no more than `share` of the budget used or reserved.

    A negative result is the room that would be left over.
    """
    needed = pod.memory.used + _untouched_bytes(pod) + _peak_bytes(model, _working_bytes(pod))
    return needed - share * pod.memory.budget


def least_pool(pod: PodSnapshot, model: ModelSnapshot, profile: ModelProfile) -> PoolSize | None:
    """The smallest KV pool that the model will run with, sized as if only the pinned models were beside it."""
    if profile.kv is None:
        return None
    pinned = [other.profile for other in _pinned(pod) if other.profile and other is not model]
    taken = pod.base_bytes + sum(other.weight_bytes for other in pinned) + profile.weight_bytes + profile.working_bytes
    under_low_watermark = pod.policy.low_watermark * pod.memory.budget - taken
    under_hard_watermark = HARD_WATERMARK * pod.memory.budget - taken
    return kv_sizing.least_pool(profile.kv, model.settings, under_low_watermark, under_hard_watermark)


def pool_size(pod: PodSnapshot, model: ModelSnapshot) -> PoolSize | None:
    """The KV pool to open for the model now: its least pool, plus a share of the spare memory.

    The spare memory is what would be left under the low watermark if every model were loaded with its least pool. The
    models that have no pool yet share it equally.
    """
    if not (model.profile and model.profile.kv and model.least_pool):
        return None
    still_to_come = 0
    sharers = 1
    for other in pod.models:
        if other is model or other.error or other.pool is not None:
            continue
        if other.profile is None or other.profile.kv is not None:  # one that is not inspected yet may need a pool
            sharers += 1
        if other.profile:
            still_to_come += kv_sizing.pool_bytes(other.profile.kv, other.least_pool)
            if not other.in_memory:
                still_to_come += other.profile.weight_bytes
    spare = -shortfall(pod, model, pod.policy.low_watermark) - still_to_come
    return kv_sizing.larger_pool(model.profile.kv, model.settings, model.least_pool, spare / sharers)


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
    taken = f"the pod itself takes {size_text(base_bytes)}"
    if pinned:
        names = ", ".join(other.name for other in pinned)
        taken += f" and its pinned models ({names}) {size_text(_weight_bytes(pinned))}"
        remedy += ", or pin fewer"
    return (
        f'Model "{model.name}" needs {size_text(_peak_bytes(model))} on {pod.role}, whose budget is '
        f"{size_text(pod.memory.budget)}. It may fill {CEILING:.0%} of that, and {taken}. {remedy}."
    )


def _pinned(pod: PodSnapshot) -> list[ModelSnapshot]:
    """The pinned models. Those in memory come first, since they have their room already."""
    pinned = [model for model in pod.models if model.settings.pinned]
    return sorted(pinned, key=lambda model: not model.in_memory)


def _peak_bytes(model: ModelSnapshot, others_working: int = 0) -> int:
    """The most that the model would add to the pod, from its present state until it answers."""
    if model.profile is None or not model.profile.stages:
        return 0
    return kv_sizing.peak_bytes(model.profile, model.least_pool, model.state is State.RESIDENT, others_working)


def _untouched_bytes(pod: PodSnapshot) -> int:
    return sum(model.optional.reserved for model in pod.in_memory())


def _working_bytes(pod: PodSnapshot) -> int:
    """The working memory of the largest step. Steps run one at a time, so they do not add up."""
    return max((model.profile.working_bytes for model in pod.in_memory() if model.profile), default=0)


def _weight_bytes(models: Iterable[ModelSnapshot]) -> int:
    """The weights of these models: as measured for one that was ever loaded, and otherwise as predicted."""
    return sum(model.weight_bytes or model.profile.weight_bytes for model in models if model.profile)
