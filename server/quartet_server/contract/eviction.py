"""Which models give up memory, and in what order. The operator and the pods both decide by these functions."""

from collections.abc import Mapping, Sequence

from quartet_server.contract.report import ModelReport

CEILING = 0.95
"""The share of its budget that a pod loads up to for a request, and above which it acts without the operator."""


def release_order(models: Mapping[str, ModelReport], *, reservations: bool = False) -> list[str]:
    """The idle models that have something to free, least recently used first."""
    able = [
        name
        for name, it in models.items()
        if it.resident and not it.busy and (it.releasable_bytes or (reservations and it.reserved_bytes))
    ]
    return sorted(able, key=lambda name: -models[name].idle_seconds)


def eviction_order(models: Mapping[str, ModelReport], min_residency: float, *, for_request: bool = False) -> list[str]:
    """Those that may go: lowest priority first, and then least recently used.

    Only a request can take the room of an idle model that was just loaded, or have a busy one drained. A busy one is
    left its `min_residency`, so that two models that do not fit together are served in turns.
    """

    def may_go(it: ModelReport) -> bool:
        settled = it.resident_seconds >= min_residency
        return (settled or not it.busy) if for_request else (settled and not it.busy and not it.waiting)

    def rank(name: str) -> tuple[bool, bool, int, bool, float]:
        it = models[name]
        return it.state != "draining", it.busy, it.priority, it.waiting > 0, -it.idle_seconds

    able = [name for name, it in models.items() if it.resident and not it.pinned and not it.releasing and may_go(it)]
    return sorted(able, key=rank)


def enough_of(order: Sequence[str], sizes: Mapping[str, int], wanted: float) -> list[str]:
    """The first ones that free this much, less those that a later one makes needless. All, if they do not."""
    chosen: list[str] = []
    for name in order:
        if wanted > 0:
            chosen.append(name)
            wanted -= sizes[name]
    for name in reversed(chosen[:-1]):
        if wanted + sizes[name] <= 0:
            chosen.remove(name)
            wanted += sizes[name]
    return chosen


def size_text(size: float) -> str:
    return (
        f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size:.0f} B"
    )
