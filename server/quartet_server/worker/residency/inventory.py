"""The pod's list of models as it changes, and the snapshots that are taken of it."""

import asyncio

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import MemoryPolicy, WorkerModel
from quartet_server.worker.residency.entry import ModelEntry, Ranks
from quartet_server.worker.residency.snapshot import MemoryUse, PodSnapshot, State


class ModelInventory:
    """Everything that a `PodSnapshot` is a copy of."""

    def __init__(self, role: Role, ranks: Ranks, policy: MemoryPolicy) -> None:
        self.role = role
        self.policy = policy
        self.models: dict[str, ModelEntry] = {}
        """The models that the settings list, in that order."""
        self.retired: list[ModelEntry] = []
        """The models that were changed or removed, until their requests have ended."""
        self.turn: str | None = None
        """The model that room is being made for."""
        self._ranks = ranks
        self._base_bytes = 0
        self._other_bytes_before_load = 0
        self._now = asyncio.get_running_loop().time

    def relist(self, listed: list[WorkerModel]) -> tuple[list[ModelEntry], list[ModelEntry]]:
        """Takes a new list from the settings, and returns the models that this adds and the ones that it retires.

        An entry that has changed in more than its pin, its priority and its adapters is a new model, and retires the
        old one.
        """
        previous = dict(self.models)
        self.models.clear()
        added = []
        for settings in listed:
            if settings.name in previous and _same_model(previous[settings.name], settings):
                model = previous.pop(settings.name)
                model.update_settings(settings)
            else:
                model = ModelEntry(settings, last_used=self._now())
                added.append(model)
            self.models[settings.name] = model
        if self.turn in previous:
            self.turn = None
        self.retired.extend(previous.values())
        return added, list(previous.values())

    def is_listed(self, model: ModelEntry) -> bool:
        """Tells a listed model from a retired one, which may have the same name."""
        return self.models.get(model.name) is model

    def measure_base(self) -> None:
        """Measures what the pod itself uses. That can only be seen while no model is in memory."""
        if not any(model.in_memory for model in (*self.models.values(), *self.retired)):
            self._base_bytes = self._ranks.measure().used

    def measure_before_load(self) -> None:
        """Takes the measure by which later snapshots tell how much of a load has arrived."""
        self._other_bytes_before_load = self.snapshot().other_bytes

    def at_rest(self, memory: MemoryUse) -> bool:
        """Tells whether the plan is sure to be empty, which is so nearly always and saves taking a snapshot.

        Whatever can make the planner act has to be listed here.
        """
        if memory.over_ceiling or memory.host_over_ceiling or self.turn is not None:
            return False
        is_high = memory.used > self.policy.high_watermark * memory.budget
        return not any(
            model.waiters
            or model.wants_preload
            or model.wants_warm_up
            or model.draining_since is not None
            or (model.state is State.ABSENT and model.settings.pinned)
            or model.lost_by_a_replica(self._ranks)
            or (is_high and model.in_memory and self._ranks.optional_memory(model).idle_adapters)
            for model in self.models.values()
        )

    def snapshot(self, memory: MemoryUse | None = None) -> PodSnapshot:
        """The pod as it is now. Memory is measured, unless the caller has just done that."""
        return PodSnapshot(
            role=self.role,
            policy=self.policy,
            now=self._now(),
            memory=memory or self._ranks.measure(),
            base_bytes=self._base_bytes,
            models=tuple(model.snapshot(self._ranks) for model in self.models.values()),
            retired=tuple(model.snapshot(self._ranks) for model in self.retired),
            any_replica_up=any(self._ranks.up),
            all_replicas_up=all(self._ranks.up),
            turn=self.turn,
            other_bytes_before_load=self._other_bytes_before_load,
        )


def _same_model(model: ModelEntry, settings: WorkerModel) -> bool:
    """Tells whether new settings still describe this model.

    A model that is still being fetched has no commit yet. It is checked against the new one when the download ends.
    """
    if settings.commit and model.commit and settings.commit != model.commit:
        return False
    names = ("pinned", "priority", "commit", "adapters", "max_loaded_adapters")
    may_differ = {name: getattr(settings, name) for name in names}
    return model.settings.model_copy(update=may_differ) == settings
