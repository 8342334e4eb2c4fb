"""The pod's account of its models: what each has, what each needs, and which can never fit."""

import asyncio
from collections.abc import Iterable

from quartet_server.contract.eviction import CEILING, size_text
from quartet_server.contract.report import ModelReport, ModelState
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import HubSource, MemoryPolicy
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency import kv_sizing
from quartet_server.worker.residency.entry import ModelEntry, Ranks, State

PINCH = CEILING - 0.05  # the pod's own use grows a little as it runs


class MemoryAccounting:
    def __init__(self, role: Role, ranks: Ranks, policy: MemoryPolicy) -> None:
        self.role = role
        self.policy = policy
        self.models: dict[str, ModelEntry] = {}
        self.retired: list[ModelEntry] = []
        """Entries that were changed or removed, until their requests have ended."""
        self._ranks = ranks
        self._base = 0
        """What the pod used with no model, when it last read one's files."""

    def in_memory(self) -> list[ModelEntry]:
        return [model for model in (*self.models.values(), *self.retired) if model.in_memory]

    def note_base(self) -> None:
        if not self.in_memory():
            self._base = self._ranks.room().used

    def reserved(self) -> int:
        return self._untouched() + self._working()

    def shortfall(self, model: ModelEntry, share: float = CEILING) -> float:
        """The bytes to free before it can answer, with no more than this share of the budget used or reserved."""
        room = self._ranks.room()
        return room.used + self._untouched() + self._peak(model, self._working()) - share * room.budget

    def least_pool(self, model: ModelEntry, profile: ModelProfile) -> PoolSize | None:
        if profile.kv is None:
            return None
        pinned = sum(it.profile.weight_bytes for it in self._pinned() if it.profile and it is not model)
        taken = self._base + pinned + profile.weight_bytes + profile.working_bytes
        budget, marks = self._ranks.room().budget, (self.policy.low_watermark, PINCH)
        return kv_sizing.least_pool(profile.kv, model.settings, *(mark * budget - taken for mark in marks))

    def pool(self, model: ModelEntry) -> PoolSize | None:
        """The models without one share what would be left under the low watermark if all were loaded."""
        if not (model.profile and model.profile.kv and model.least_pool):
            return None
        others = [it for it in self.models.values() if it is not model and not it.error and it.pool is None]
        coming = sum(it.profile.weight_bytes for it in others if it.profile and not it.in_memory)
        coming += sum(kv_sizing.pool_bytes(it.profile.kv, it.least_pool) for it in others if it.profile)
        sharers = 1 + sum(it.profile is None or it.profile.kv is not None for it in others)
        more = (-self.shortfall(model, self.policy.low_watermark) - coming) / sharers
        return kv_sizing.larger_pool(model.profile.kv, model.settings, model.least_pool, more)

    def misfits(self) -> dict[str, str]:
        """The absent models for which no eviction could make room, each with the reason."""
        found = {}
        beside: list[ModelEntry] = []
        limit = CEILING * self._ranks.room().budget
        for model in (*self._pinned(), *(it for it in self.models.values() if not it.settings.pinned)):
            if model.profile is None:
                continue
            if model.state is State.ABSENT and self._base + _weights(beside) + self._peak(model) > limit:
                found[model.name] = self.no_room(model, beside, self._base)
            elif model.settings.pinned and model.profile.stages:
                beside.append(model)
        return found

    def no_room(self, model: ModelEntry, pinned: list[ModelEntry], base: int) -> str:
        on_gpu = model.profile is not None and model.profile.on_gpu
        remedy = f"Raise {self.role}.{'tensorParallel' if on_gpu else 'resources.limits.memory'}, or lower maxContext"
        taken = f"the pod itself takes {size_text(base)}"
        if pinned:
            taken += f" and its pinned models ({', '.join(it.name for it in pinned)}) {size_text(_weights(pinned))}"
            remedy += ", or pin fewer"
        return (
            f'Model "{model.name}" needs {size_text(self._peak(model))} on {self.role}, whose budget is '
            f"{size_text(self._ranks.room().budget)}. It may fill {CEILING:.0%} of that, and {taken}. {remedy}."
        )

    def reports(self) -> dict[str, ModelReport]:
        misfits = self.misfits()
        return {name: self._report(model, model.error or misfits.get(name)) for name, model in self.models.items()}

    def _report(self, model: ModelEntry, error: str | None) -> ModelReport:
        profile, now, state = model.profile, asyncio.get_running_loop().time(), self._state(model)
        if error or profile is None:
            return ModelReport(state="failed" if error else "loading", error=error, downloaded=model.downloaded)
        resident = model.state is State.RESIDENT
        releasable, reserved = self._ranks.optional_bytes(model) if resident else (0, 0)
        return ModelReport(
            state=state,
            parts=profile.stages,
            home=profile.home,
            fingerprint=profile.fingerprint,
            origin=source.origin if isinstance(source := model.settings.source, HubSource) else "",
            commit=model.commit,
            notes=notes(model),
            pinned=model.settings.pinned,
            priority=model.settings.priority,
            weight_bytes=model.weight_bytes if resident else 0,
            load_bytes=kv_sizing.peak_bytes(profile, model.least_pool),
            releasable_bytes=releasable,
            reserved_bytes=reserved,
            releasing=model.releasing,
            busy=model.holds > 0,
            running=model.running,
            waiting=max(model.waiting.total(), len(model.waiters)),
            idle_seconds=0 if model.holds else now - model.last_used,
            resident_seconds=now - model.loaded_at if resident else 0,
            loads=model.loads,
        )

    def _state(self, model: ModelEntry) -> ModelState:
        if model.profile and not model.profile.stages:
            return "ready"
        if not model.tried or not any(self._ranks.up):
            return "loading"
        if model.state is State.RESIDENT:
            return "draining" if model.yielding is not None else "ready"
        return "reloading" if model.state is State.LOADING or model.waiters else "evicted"

    def _pinned(self) -> list[ModelEntry]:
        return sorted((it for it in self.models.values() if it.settings.pinned), key=lambda it: not it.in_memory)

    def _peak(self, model: ModelEntry, working: int = 0) -> int:
        if model.profile is None or not model.profile.stages:
            return 0
        return kv_sizing.peak_bytes(model.profile, model.least_pool, model.state is State.RESIDENT, working)

    def _untouched(self) -> int:
        return sum(self._ranks.optional_bytes(model)[1] for model in self.in_memory())

    def _working(self) -> int:
        return max((model.profile.working_bytes for model in self.in_memory() if model.profile), default=0)


def notes(model: ModelEntry) -> list[str]:
    found = list(model.profile.notes) if model.profile else []
    kv, pool = model.profile.kv if model.profile else None, model.least_pool
    if kv and pool and (context := kv_sizing.context_of(kv, pool)) < kv.context:
        found.append(f"Its KV cache holds {context} tokens, of a context of {kv.context}.")
    return found


def _weights(models: Iterable[ModelEntry]) -> int:
    return sum(model.weight_bytes or model.profile.weight_bytes for model in models if model.profile)
