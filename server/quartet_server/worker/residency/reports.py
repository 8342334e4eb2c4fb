"""What the pod says of each of its models, to the gateways, to the operator and to its own planner."""

from quartet_server.contract.report import ModelReport, ModelState
from quartet_server.contract.settings import RemoteSource
from quartet_server.wire.rank_messages import ModelProfile, PoolSize
from quartet_server.worker.residency import accounting, kv_sizing
from quartet_server.worker.residency.snapshot import ModelSnapshot, PodSnapshot, State


def model_reports(pod: PodSnapshot) -> dict[str, ModelReport]:
    """A report for each listed model, by name. A model that can never fit is reported as failed."""
    misfits = accounting.misfits(pod)
    return {model.name: _report(pod, model, model.error or misfits.get(model.name)) for model in pod.models}


def notes(profile: ModelProfile, least_pool: PoolSize | None) -> list[str]:
    """The ways in which a model works, but not as the spec asks."""
    if profile.kv and least_pool:
        context = kv_sizing.context_of(profile.kv, least_pool)
        if context < profile.kv.context:
            return [*profile.notes, f"Its KV cache holds {context} tokens, of a context of {profile.kv.context}."]
    return list(profile.notes)


def _report(pod: PodSnapshot, model: ModelSnapshot, error: str | None) -> ModelReport:
    profile = model.profile
    if error or profile is None:
        return _report_before_ready(model, error)
    resident = model.state is State.RESIDENT
    source = model.settings.source
    return ModelReport(
        state=_reported_state(pod, model),
        parts=profile.stages,
        home=profile.home,
        fingerprint=profile.fingerprint,
        origin=source.origin if isinstance(source, RemoteSource) else "",
        commit=model.commit,
        card_digest=_card_digest(profile, model.least_pool),
        notes=notes(profile, model.least_pool),
        pinned=model.settings.pinned,
        priority=model.settings.priority,
        weight_bytes=model.weight_bytes if resident else 0,
        load_bytes=kv_sizing.peak_bytes(profile, model.least_pool),
        releasable_bytes=model.optional.releasable if resident else 0,
        reserved_bytes=model.optional.reserved if resident else 0,
        pool_bytes=accounting.pool_bytes_on_gpu(model) if resident else 0,
        releasing=model.releasing,
        awaits_room=model.name == pod.turn,
        busy=model.holds > 0,
        running=model.running,
        waiting=max(model.queued, model.waiters),
        idle_seconds=0 if model.holds else pod.now - model.last_used,
        resident_seconds=pod.now - model.loaded_at if resident else 0,
        loads=model.loads,
    )


def _report_before_ready(model: ModelSnapshot, error: str | None) -> ModelReport:
    report = ModelReport(state="failed" if error else "loading", error=error, error_is_passing=model.error_is_passing)
    if model.download:
        report.downloaded = model.download.share
        report.downloaded_bytes = model.download.arrived
        report.download_total_bytes = model.download.total
    return report


def _card_digest(profile: ModelProfile, least_pool: PoolSize | None) -> str | None:
    """Names the card as this pod gives it, with the context cut to what its KV pool holds."""
    if profile.card is None:
        return None
    context = kv_sizing.context_of(profile.kv, least_pool) if profile.kv and least_pool else profile.card.context
    return f"{profile.card_digest}:{context}"


def _reported_state(pod: PodSnapshot, model: ModelSnapshot) -> ModelState:
    if model.profile and not model.profile.stages:  # this pod has nothing of it to load
        return "ready"
    if not model.first_load_over or not pod.any_replica_up:
        return "loading"
    if model.state is State.RESIDENT:
        return "draining" if model.draining else "ready"
    return "reloading" if model.state is State.LOADING or model.waiters else "evicted"
