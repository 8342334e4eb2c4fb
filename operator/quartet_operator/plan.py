"""Turns a spec into groups of pods and the settings that they start with. The operator and `quartet serve` share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quartet_operator.aliases import DeploymentFinder, alias_settings, without_a_cluster
from quartet_operator.sources import remote_source
from quartet_operator.spec.duration import seconds
from quartet_operator.spec.models import ModelSpec
from quartet_operator.spec.pod_groups import DecodeSpec, EncoderSpec, WorkerSpec
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.limits import Limits
from quartet_server.contract.roles import Role, placement
from quartet_server.contract.settings import (
    CallerSettings,
    FolderSource,
    GatewayModel,
    GatewaySettings,
    MemoryPolicy,
    RemoteSource,
    RequestDefaults,
    StageSettings,
    WorkerAdapter,
    WorkerModel,
    WorkerSettings,
)

GATEWAY = "gateway"
"""The name that the gateway's pods have where a worker has its role."""
WORKER_MODULE = "quartet_server.worker"
GATEWAY_MODULE = "quartet_server.gateway"

_ENCODERS = (Role.VISUAL, Role.AUDIO)

FolderFinder = Callable[[str], str]
"""Maps a `pvc://` or `file://` URI to the path that workers see. It raises ValueError for one that is out of reach."""


@dataclass(frozen=True)
class WorkerGroup:
    """The pods of one worker role: what the spec says of them, and the settings file that each one reads."""

    spec: WorkerSpec
    settings: WorkerSettings

    @property
    def gpus_per_pod(self) -> int:
        if self.settings.device != "cuda":
            return 0
        return self.settings.ranks_per_pod

    @property
    def pod_count(self) -> int:
        """The pods that the role has without autoscaling."""
        return self.spec.replicas * self.spec.nodes


def worker_groups(
    spec: Spec, find_folder: FolderFinder, commits: Mapping[str, str] = {}, required_models: Sequence[str] = ()
) -> dict[Role, WorkerGroup]:
    """A group for each role that the spec lists, or one decode group if it lists none.

    `commits` pins downloaded models, by their origin. A pod is not ready while one of `required_models` fails to load.
    """
    _check_adapter_names(spec)
    roles = spec.roles or {Role.DECODE: WorkerSpec()}
    host_of_stage = placement(roles)
    models = [_worker_model(index, model, find_folder, commits) for index, model in enumerate(spec.models)]
    groups = {}
    for role, workers in roles.items():
        stages = [stage for stage, host in host_of_stage.items() if host is role]
        hands_off_kv = (Role.PREFILL in stages) != (Role.DECODE in stages)
        settings = WorkerSettings(
            role=role,
            stages={stage: _stage_settings(stage, role, workers) for stage in stages},
            device=workers.device or spec.device,
            data_parallel=workers.data_parallel,
            tensor_parallel=workers.tensor_parallel,
            nodes=workers.nodes,
            kv_transport=spec.kv_transport if hands_off_kv else "tcp",
            stall_seconds=seconds(workers.stall_timeout),
            memory=memory_policy(spec),
            models=models,
            required=list(required_models),
        )
        groups[role] = WorkerGroup(workers, settings)
    return groups


def gateway_settings(
    spec: Spec, workers: Mapping[Role, list[str]], find_deployment: DeploymentFinder = without_a_cluster
) -> GatewaySettings:
    """The gateway's settings file. `workers` has the `host:port` addresses at which it finds each role's pods."""
    models = [
        GatewayModel(
            name=model.served_name,
            image_detail=model.image_detail,
            max_image_pixels=model.max_image_pixels,
            transcribe_with=model.transcribe_with,
            speak_with=model.speak_with,
            chat_template=model.chat_template,
            defaults=RequestDefaults(**model.defaults.model_dump()),
            adapters=[adapter.name for adapter in model.adapters],
        )
        for model in spec.models
    ]
    limits_spec = spec.gateway.limits
    limits = Limits(
        body_bytes=whole(limits_spec.body_size),
        schema_bytes=whole(limits_spec.schema_size),
        fetch_seconds=seconds(limits_spec.fetch_timeout),
        session_seconds=seconds(limits_spec.session_duration),
        session_idle_seconds=seconds(limits_spec.session_idle_timeout),
        **limits_spec.model_dump(include=set(Limits.model_fields)),
    )
    return GatewaySettings(
        models=models,
        workers=dict(workers),
        limits=limits,
        sleepers=_stages_that_may_scale_to_zero(spec),
        hold_seconds=seconds(spec.gateway.hold_timeout),
        fetch_media=spec.gateway.fetch_media,
        allowed_media_hosts=spec.gateway.allowed_media_hosts,
        allowed_origins=spec.gateway.allowed_origins,
        callers=[CallerSettings(**caller.model_dump()) for caller in spec.gateway.callers],
        isolate_caches=spec.gateway.isolate_caches,
        aliases=alias_settings(spec, find_deployment),
    )


def memory_policy(spec: Spec) -> MemoryPolicy:
    """`spec.memory` in seconds and bytes, as the pods and the memory controller read it."""
    memory = spec.memory
    return MemoryPolicy(
        high_watermark=memory.high_watermark,
        low_watermark=memory.low_watermark,
        min_residency=seconds(memory.min_residency),
        idle_unload_after=seconds(memory.idle_unload_after) if memory.idle_unload_after else None,
        gpu_budget=_optional_bytes(memory.gpu_budget),
    )


def tracing_variables(spec: Spec) -> dict[str, str]:
    """The environment variables that configure OpenTelemetry in every pod."""
    if spec.tracing is None:
        return {}
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": spec.tracing.endpoint,
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": str(spec.tracing.sample_percent / 100),
    }


def _stages_that_may_scale_to_zero(spec: Spec) -> list[Role]:
    roles = spec.roles
    if not roles:
        return []
    return [stage for stage, host in placement(roles).items() if roles[host].may_scale_to_zero]


def _stage_settings(stage: Role, role: Role, workers: WorkerSpec) -> StageSettings:
    """The settings of a stage, from the spec of the role that runs it."""
    if stage is not role:
        # An encoder's batch is counted in tiles: a size meant for requests could take far more memory than it has.
        counts_the_same = (stage in _ENCODERS) == (role in _ENCODERS)
        max_batch_size = workers.max_batch_size if counts_the_same else None
        return StageSettings(max_batch_size=max_batch_size, max_waiting=workers.max_waiting)
    role_fields: dict[str, Any] = {}
    if isinstance(workers, EncoderSpec):
        role_fields = {
            "dtype": workers.dtype,
            "quantization": workers.quantization,
            "embedding_cache_bytes": _optional_bytes(workers.embedding_cache_size),
        }
    elif isinstance(workers, DecodeSpec):
        role_fields = {"segment_tokens": workers.segment_tokens, "admission": workers.admission}
    return StageSettings(max_batch_size=workers.max_batch_size, max_waiting=workers.max_waiting, **role_fields)


def _optional_bytes(size: int | str | None) -> int | None:
    return None if size is None else whole(size)


def _check_adapter_names(spec: Spec) -> None:
    """The API server cannot check this, since it prices a rule by the square of the most names that there could be."""
    taken = {model.served_name for model in spec.models}
    for index, model in enumerate(spec.models):
        for number, adapter in enumerate(model.adapters):
            if adapter.name in taken:
                field = f"spec.models[{index}].adapters[{number}].name"
                raise SpecError([f'{field}: another model or adapter is named "{adapter.name}"; give each its own'])
            taken.add(adapter.name)


def _worker_model(index: int, model: ModelSpec, find_folder: FolderFinder, commits: Mapping[str, str]) -> WorkerModel:
    def located(field: str, uri: str) -> dict[str, Any]:
        try:
            source = remote_source(uri) or FolderSource(path=find_folder(uri))
        except ValueError as error:
            raise SpecError([f"spec.models[{index}].{field}: {error}"]) from None
        return {"source": source, "commit": commits.get(source.origin) if isinstance(source, RemoteSource) else None}

    return WorkerModel(
        name=model.served_name,
        **located("uri", model.uri),
        adapters=[
            WorkerAdapter(name=adapter.name, **located(f"adapters[{number}].uri", adapter.uri))
            for number, adapter in enumerate(model.adapters)
        ],
        max_loaded_adapters=model.max_loaded_adapters,
        task=model.task,
        pinned=model.pinned,
        priority=model.priority,
        dtype=model.dtype,
        quantization=model.quantization,
        unquantized_layers=model.unquantized_layers,
        activations=model.activations,
        speculation=model.speculation,
        max_context=model.max_context,
        kv_cache_bytes=_optional_bytes(model.kv_cache.size),
        kv_cache_dtype=model.kv_cache.dtype,
        prefix_cache_bytes=_optional_bytes(model.kv_cache.prefix_size),
        host_cache_bytes=whole(model.kv_cache.host_size),
    )
