"""From a spec to the groups of pods that serve it. The cluster and `quartet serve` both run this plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import Encoders, Hub, Model, Spec, Workers
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.roles import Role, placement
from quartet_server.contract.settings import (
    FolderSource,
    GatewayModel,
    GatewaySettings,
    HubSource,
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


def worker_groups(spec: Spec, find_folder: FolderFinder) -> dict[Role, WorkerGroup]:
    listed = spec.roles or {Role.DECODE: Workers()}
    hosts = placement(listed)
    models = [_worker_model(index, model, find_folder) for index, model in enumerate(spec.models)]
    return {
        role: WorkerGroup(
            pods,
            WorkerSettings(
                role=role,
                stages={stage: _stage(listed.get(stage)) for stage, host in hosts.items() if host is role},
                device=pods.device or spec.device,
                data_parallel=pods.data_parallel,
                tensor_parallel=pods.tensor_parallel,
                models=models,
            ),
        )
        for role, pods in listed.items()
    }


def gateway_settings(spec: Spec, workers: Mapping[Role, list[str]]) -> GatewaySettings:
    models = [
        GatewayModel(
            name=model.served_name,
            image_detail=model.image_detail,
            transcribe_with=model.transcribe_with,
            chat_template=model.chat_template,
        )
        for model in spec.models
    ]
    return GatewaySettings(models=models, workers=dict(workers))


def hub_variables(hub: Hub) -> dict[str, str]:
    return ({"HF_HUB_OFFLINE": "1"} if hub.offline else {}) | ({"HF_ENDPOINT": hub.endpoint} if hub.endpoint else {})


def _stage(pods: Workers | None) -> Stage:
    if pods is None:
        return Stage()
    return Stage(max_batch_size=pods.max_batch_size, dtype=pods.dtype if isinstance(pods, Encoders) else None)


def _worker_model(index: int, model: Model, find_folder: FolderFinder) -> WorkerModel:
    source: HubSource | FolderSource
    if model.uri.startswith("hf://"):
        repo, _, revision = model.uri.removeprefix("hf://").partition("@")
        source = HubSource(repo=repo, revision=revision or None)
    else:
        try:
            source = FolderSource(path=find_folder(model.uri))
        except ValueError as error:
            raise SpecError([f"spec.models[{index}].uri: {error}"]) from None
    return WorkerModel(
        name=model.served_name,
        source=source,
        dtype=model.dtype,
        max_context=model.max_context,
        kv_cache_bytes=None if model.kv_cache.size is None else whole(model.kv_cache.size),
        kv_cache_dtype=model.kv_cache.dtype,
    )
