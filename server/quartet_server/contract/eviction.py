"""Which models give up memory, and in what order. The operator and the pods both decide by these functions."""

from collections.abc import Mapping, Sequence

from quartet_server.contract.report import ModelReport

CEILING = 0.95
"""The share of its budget that a pod loads up to for a request, and above which it acts without the operator."""


def release_order(models: Mapping[str, ModelReport], *, reservations: bool = False) -> list[str]:
    """The idle models that have optional memory to free, least recently used first.

    With `reservations`, a KV pool that was never touched counts too. Giving it up frees nothing, but makes room.
    """

    def may_release(model: ModelReport) -> bool:
        has_some = model.releasable_bytes or (reservations and model.reserved_bytes)
        return model.resident and not model.busy and bool(has_some)

    names = [name for name, model in models.items() if may_release(model)]
    return sorted(names, key=lambda name: -models[name].idle_seconds)


def eviction_order(models: Mapping[str, ModelReport], min_residency: float, *, for_request: bool = False) -> list[str]:
    """The models that may be evicted, in the order in which to take them.

    A model that already drains comes first, and idle models come before busy ones. After that the lowest priority goes
    first, then a model that nobody waits for, and then the least recently used.

    Only a request can take the room of an idle model that was just loaded, or have a busy one drained. A busy one is
    left its `min_residency`, so that two models that do not fit together are served in turns.
    """

    def may_evict(model: ModelReport) -> bool:
        if not model.resident or model.pinned or model.releasing:
            return False
        past_min_residency = model.resident_seconds >= min_residency
        if for_request:
            return past_min_residency or not model.busy
        return past_min_residency and not model.busy and not model.waiting

    def place_in_order(name: str) -> tuple[bool, bool, int, bool, float]:
        model = models[name]
        return model.state != "draining", model.busy, model.priority, model.waiting > 0, -model.idle_seconds

    names = [name for name, model in models.items() if may_evict(model)]
    return sorted(names, key=place_in_order)


def enough_of(order: Sequence[str], sizes: Mapping[str, int], wanted: float) -> list[str]:
    """The first models in `order` whose sizes add up to `wanted` bytes, or all of them if they do not.

    A small model early in the order is spared if a large one after it makes its eviction needless.
    """
    chosen: list[str] = []
    missing = wanted
    for name in order:
        if missing > 0:
            chosen.append(name)
            missing -= sizes[name]
    for name in reversed(chosen[:-1]):
        if missing + sizes[name] <= 0:
            chosen.remove(name)
            missing += sizes[name]
    return chosen


def size_text(size: float) -> str:
    """A number of bytes as messages give it, such as "1.50 GiB"."""
    if size >= 2**30:
        return f"{size / 2**30:.2f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:.0f} MiB"
    return f"{size:.0f} B"
