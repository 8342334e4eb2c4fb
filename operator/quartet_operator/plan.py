"""From a spec to the groups of pods that serve it. The cluster and `quartet serve` both run this plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quartet_operator.spec.duration import seconds
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import Decoders, Encoders, Hub, Model, Spec, Workers
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.limits import Limits
from quartet_server.contract.roles import Role, placement
from quartet_server.contract.settings import (
    FolderSource,
    GatewayModel,
    GatewaySettings,
    HubSource,
    MemoryPolicy,
    Stage,
    WorkerModel,
    WorkerSettings,
)

GATEWAY = "gateway"
WORKER_MODULE = "quartet_server.worker"
GATEWAY_MODULE = "quartet_server.gateway"

FolderFinder = Callable[[str], str]
"""From a `pvc://` or `file://` URI to the path that workers see. It raises ValueError for one that it cannot reach."""


@dataclass(frozen=True)
class WorkerGroup:
    pods: Workers
    settings: WorkerSettings

    @property
    def gpus(self) -> int:
        """For each pod."""
        return self.pods.data_parallel * self.pods.tensor_parallel if self.settings.device == "cuda" else 0


def worker_groups(
    spec: Spec, find_folder: FolderFinder, commits: Mapping[str, str] = {}, required: Sequence[str] = ()
) -> dict[Role, WorkerGroup]:
    listed = spec.roles or {Role.DECODE: Workers()}
    hosts = placement(listed)
    models = [_worker_model(index, model, find_folder, commits) for index, model in enumerate(spec.models)]
    return {
        role: WorkerGroup(
            pods,
            WorkerSettings(
                role=role,
                stages={stage: _stage(listed.get(stage)) for stage, host in hosts.items() if host is role},
                device=pods.device or spec.device,
                data_parallel=pods.data_parallel,
                tensor_parallel=pods.tensor_parallel,
                stall_seconds=seconds(pods.stall_timeout),
                memory=memory_policy(spec),
                models=models,
                required=list(required),
            ),
        )
        for role, pods in listed.items()
    }


def gateway_settings(spec: Spec, workers: Mapping[Role, list[str]]) -> GatewaySettings:
    models = [
        GatewayModel(
            name=model.served_name,
            image_detail=model.image_detail,
            max_image_pixels=model.max_image_pixels,
            transcribe_with=model.transcribe_with,
            speak_with=model.speak_with,
            chat_template=model.chat_template,
        )
        for model in spec.models
    ]
    given = spec.gateway.limits
    limits = Limits(
        body_bytes=whole(given.body_size),
        schema_bytes=whole(given.schema_size),
        fetch_seconds=seconds(given.fetch_timeout),
        **given.model_dump(exclude={"body_size", "schema_size", "fetch_timeout"}),
    )
    return GatewaySettings(
        models=models,
        workers=dict(workers),
        limits=limits,
        sleepers=[stage for stage, role in placement(spec.roles).items() if spec.roles and spec.roles[role].may_sleep],
        hold_seconds=seconds(spec.gateway.hold_timeout),
        fetch_media=spec.gateway.fetch_media,
        allowed_media_hosts=spec.gateway.allowed_media_hosts,
    )


def memory_policy(spec: Spec) -> MemoryPolicy:
    memory = spec.memory
    return MemoryPolicy(
        high_watermark=memory.high_watermark,
        low_watermark=memory.low_watermark,
        min_residency=seconds(memory.min_residency),
        idle_unload_after=seconds(memory.idle_unload_after) if memory.idle_unload_after else None,
        gpu_budget=_bytes(memory.gpu_budget),
    )


def hub_variables(hub: Hub) -> dict[str, str]:
    given = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": hub.offline and "1", "HF_ENDPOINT": hub.endpoint}
    return {name: value for name, value in given.items() if value}


def tracing_variables(spec: Spec) -> dict[str, str]:
    if spec.tracing is None:
        return {}
    sampling = {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": str(spec.tracing.sample_percent / 100),
    }
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": spec.tracing.endpoint, **sampling}


def hub_source(uri: str) -> HubSource | None:
    if not uri.startswith("hf://"):
        return None
    location, _, revision = uri.removeprefix("hf://").partition("@")
    steps = location.rstrip("/").split("/")
    return HubSource(repo="/".join(steps[:2]), revision=revision or None, path="/".join(steps[2:]))


def hub_origins(spec: Spec) -> set[str]:
    return {source.origin for model in spec.models if (source := hub_source(model.uri))}


def _stage(pods: Workers | None) -> Stage:
    if pods is None:
        return Stage()
    own: dict[str, Any] = {}
    if isinstance(pods, Encoders):
        own = {
            "dtype": pods.dtype,
            "quantization": pods.quantization,
            "embedding_cache_bytes": _bytes(pods.embedding_cache_size),
        }
    elif isinstance(pods, Decoders):
        own = {"segment_tokens": pods.segment_tokens, "admission": pods.admission}
    return Stage(max_batch_size=pods.max_batch_size, max_waiting=pods.max_waiting, **own)


def _bytes(size: int | str | None) -> int | None:
    return None if size is None else whole(size)


def _worker_model(index: int, model: Model, find_folder: FolderFinder, commits: Mapping[str, str]) -> WorkerModel:
    try:
        source = hub_source(model.uri) or FolderSource(path=find_folder(model.uri))
    except ValueError as error:
        raise SpecError([f"spec.models[{index}].uri: {error}"]) from None
    return WorkerModel(
        name=model.served_name,
        source=source,
        commit=commits.get(source.origin) if isinstance(source, HubSource) else None,
        task=model.task,
        pinned=model.pinned,
        priority=model.priority,
        dtype=model.dtype,
        quantization=model.quantization,
        unquantized_layers=model.unquantized_layers,
        speculation=model.speculation,
        max_context=model.max_context,
        kv_cache_bytes=_bytes(model.kv_cache.size),
        kv_cache_dtype=model.kv_cache.dtype,
        prefix_cache_bytes=_bytes(model.kv_cache.prefix_size),
        host_cache_bytes=whole(model.kv_cache.host_size),
    )
