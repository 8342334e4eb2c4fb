"""Judges a model whose weights are yet to be fetched, and says which of them this pod needs."""

from collections.abc import Collection

from quartet_server.contract.roles import Role
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family
from quartet_server.wire.rank_messages import WeightsNeeded

_ANY_CONTEXT = 2**31


def loaded_prefixes(checkpoint: Checkpoint, family: Family, stages: Collection[Role]) -> dict[Checkpoint, list[str]]:
    """Returns the prefixes of the tensors that a pod with these stages loads."""
    prefixes: dict[Checkpoint, list[str]] = {checkpoint: []}
    for part, part_stages in family.parts.values():
        own_prefixes = prefixes.setdefault(part.checkpoint or checkpoint, [])
        if any(stage in stages for stage in part_stages):
            own_prefixes += [""] if part.whole_first else part.prefixes
    return prefixes


def by_folder(prefixes: dict[Checkpoint, list[str]]) -> dict[str, list[str]]:
    return {str(holder.location): held for holder, held in prefixes.items()}


def weights_needed(checkpoint: Checkpoint, family: Family, stages: Collection[Role]) -> WeightsNeeded | None:
    """Returns the tensors that a pod with these stages loads, or None if nothing is left to fetch."""
    prefixes = loaded_prefixes(checkpoint, family, stages)
    runs_no_part = not any(stage in stages for staged in family.parts.values() for stage in staged.stages)
    if runs_no_part or all(holder.is_fetched(*held) for holder, held in prefixes.items()):
        return None
    return WeightsNeeded(by_folder(prefixes))


def judge(family: Family) -> None:
    """Raises what else would stop any role from serving a model that has a family, so that no role downloads it."""
    family.card("", _ANY_CONTEXT)
