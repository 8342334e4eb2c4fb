"""Adapts a spec to `quartet serve`, where there is no cluster."""

import os
from pathlib import Path
from typing import Any

from quartet_operator.plan import GATEWAY, WorkerGroup, tracing_variables
from quartet_operator.sources import download_variables
from quartet_operator.spec.manifest import validate
from quartet_operator.spec.pod_groups import WorkerSpec
from quartet_operator.spec.quantity import whole
from quartet_operator.spec.resource import API_VERSION, KIND, Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import (
    CPU_LIMIT_VARIABLE,
    GPU_PLACES_VARIABLE,
    LOOPBACK_COLLECTIVES,
    MEMORY_LIMIT_VARIABLE,
    POD_ADDRESSES_VARIABLE,
    POD_INDEX_VARIABLE,
    Quantization,
)

_LIMIT_VARIABLES = {"memory": MEMORY_LIMIT_VARIABLE, "cpu": CPU_LIMIT_VARIABLE}

_CLUSTER_FIELDS = (
    "gpuResourceName",
    "podTemplate",
    "hub.cacheClaim",
    "hub.tokenSecret",
    "storage.s3.secret",
    "storage.oci.pullSecret",
    "gateway.service",
    "rolloutTimeout",
    "suspend",
)
_CLUSTER_POD_FIELDS = ("podTemplate", "autoscaling", "resources.requests", "resources.limits.ephemeral-storage")
_GATEWAY_CPU_LIMIT = "gateway.resources.limits.cpu"  # only a cgroup enforces it


def shorthand_spec(models: list[str], quantization: Quantization = "none") -> Spec:
    """The spec for `quartet serve MODEL...`, with one worker. Each is a URI, a path or a repository id."""

    def entry(model: str) -> dict[str, str]:
        if "://" in model:
            return {"uri": model}
        if model.endswith(".gguf") and (Path(model).is_file() or model.startswith(("/", "."))):
            # In the hub's cache the file is a link to one that has no such suffix, so it is not resolved itself.
            return {"name": model, "uri": f"file://{Path(model).parent.resolve() / Path(model).name}"}
        if Path(model).is_file():
            raise SpecError([f"{model} is a file. For a ModelDeployment, use -f; for a checkpoint, name its folder."])
        if Path(model).is_dir() or model.startswith(("/", ".")):
            return {"name": model, "uri": f"file://{Path(model).resolve()}"}
        return {"uri": f"hf://{model}"}

    spec = {"models": [entry(model) | {"quantization": quantization} for model in models]}
    return validate({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "local"}, "spec": spec}).spec


def find_folder(uri: str) -> str:
    """The path that a `file://` URI names. This is the `FolderFinder` of `quartet serve`."""
    if not uri.startswith("file://"):
        raise ValueError("pvc:// needs a cluster; name a folder on this machine with file:///path")
    return uri.removeprefix("file://")


def worker_variables(spec: Spec, workers: WorkerSpec) -> dict[str, str]:
    """The environment of a worker process. It has the resource limits, as the Downward API would give them to a pod."""
    variables = download_variables(spec) | tracing_variables(spec)
    if spec.kv_transport == "nixl":  # no token guards its ports, so they stay on loopback as the workers' own do
        variables["UCX_NET_DEVICES"] = os.environ.get("UCX_NET_DEVICES", "lo")
    for resource, variable in _LIMIT_VARIABLES.items():
        limit = whole(workers.resources.limits.get(resource, 0))
        if limit:
            variables[variable] = str(limit)
    return variables


def gpu_places(groups: dict[Role, WorkerGroup]) -> dict[tuple[Role, int], dict[str, str]]:
    """The environment that gives each pod, by its role and index, other GPUs than the pods before it."""
    total = sum(group.gpus_per_pod * group.pod_count for group in groups.values())
    places = {}
    first = 0
    for role, group in groups.items():
        for index in range(group.pod_count):
            places[role, index] = {GPU_PLACES_VARIABLE: f"{first}/{total}"} if group.gpus_per_pod else {}
            first += group.gpus_per_pod
    return places


def group_variables(group: WorkerGroup, index: int, addresses: list[str]) -> dict[str, str]:
    """The environment by which one of a role's pods finds the others of its group, which are all on this machine."""
    if group.spec.nodes == 1:
        return {}
    return {POD_INDEX_VARIABLE: str(index), POD_ADDRESSES_VARIABLE: " ".join(addresses), **LOOPBACK_COLLECTIVES}


def gateway_variables(spec: Spec) -> dict[str, str]:
    """The environment of a gateway process, which sizes its memory budget by its limit."""
    limit = whole(spec.gateway.resources.limits.get("memory", 0))
    return tracing_variables(spec) | ({MEMORY_LIMIT_VARIABLE: str(limit)} if limit else {})


def cluster_only_fields(spec: Spec) -> list[str]:
    """The paths of the fields that the spec sets, and that have no effect without a cluster."""
    set_fields = spec.model_dump(by_alias=True, exclude_defaults=True)
    per_group = (f"{group}.{field}" for group in (*spec.roles, GATEWAY) for field in _CLUSTER_POD_FIELDS)
    paths = (*_CLUSTER_FIELDS, *per_group, _GATEWAY_CPU_LIMIT)
    return [f"spec.{path}" for path in paths if _has_path(set_fields, path)]


def _has_path(fields: dict[str, Any], path: str) -> bool:
    first, _, rest = path.partition(".")
    return first in fields and (not rest or _has_path(fields[first], rest))
