"""Builds the pod templates of the workers and the gateway. They meet the `restricted` Pod Security level."""

import hashlib
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from quartet_operator.kube import default_requests
from quartet_operator.kube.merge import merge
from quartet_operator.kube.names import POD_INDEX_LABEL, REVISION_LABEL, KubeObject, Owner
from quartet_operator.plan import GATEWAY, GATEWAY_MODULE, WORKER_MODULE, WorkerGroup, tracing_variables
from quartet_operator.sources import download_variables
from quartet_operator.spec.models import LOCAL_ONLY
from quartet_operator.spec.pod_groups import PodGroupSpec
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.rules import SpecError
from quartet_operator.spec.storage import StorageSpec
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import (
    CPU_LIMIT_VARIABLE,
    LOG_FORMAT_VARIABLE,
    MEMORY_LIMIT_VARIABLE,
    NIXL_PORTS,
    POD_ADDRESSES_VARIABLE,
    POD_INDEX_VARIABLE,
    POD_VERSION_VARIABLE,
    PORT,
    S3_KEYS_VARIABLE,
    TARGET_KEYS_FILE,
    TOKEN_VARIABLE,
)

CONTAINER = "main"
PORT_NAME = "http"
SETTINGS_FILE = "settings.json"
TOKEN_KEY = "token"
TARGET_KEYS_KEY = "target-keys"
API_KEY_FOLDER = "/etc/quartet-keys"

_SETTINGS_FOLDER = "/etc/quartet"
_HUB_CACHE = "/var/cache/huggingface"
_HUB_CACHE_VOLUME = "hub-cache"
_CLAIMS_FOLDER = "/models"
_IMAGE_GROUP_ID = 65532  # the Unix group that the images run as
_GRACE_SECONDS = 600  # the longest that a stream may run on; an idle pod ends at once


@dataclass(frozen=True)
class Images:
    """The images that pods run, and how they are pulled. The gateway always runs the CPU image."""

    cpu: str = "quartet-server:0.1.0-cpu"
    cuda: str = "quartet-server:0.1.0-cuda"
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class PodRules:
    """What the cluster and the namespace ask of pods. These are no part of a version, so a rollback keeps them."""

    sets_fs_group: bool = True
    """False where the cluster chooses the group of a pod's volumes and refuses any other, as OpenShift does."""
    governed_resources: frozenset[str] = frozenset()
    """The resources that the namespace's LimitRanges and ResourceQuotas cover. Pods get no default for these."""


def find_folder(uri: str) -> str:
    """The path at which a worker pod sees a `pvc://` URI. This is the cluster's `FolderFinder`."""
    if not uri.startswith("pvc://"):
        raise ValueError(LOCAL_ONLY)
    return f"{_CLAIMS_FOLDER}/{uri.removeprefix('pvc://')}"


def gateway_pod(owner: Owner, spec: Spec, images: Images, rules: PodRules, settings_key: str) -> KubeObject:
    """The gateway's pod template. `settings_key` names its settings file in the ConfigMap."""
    pod = _base_pod(owner, spec, GATEWAY, spec.gateway, images, images.cpu, settings_key)
    [container] = pod["spec"]["containers"]
    if spec.gateway.api_key_secret:
        pod["spec"]["volumes"].append({"name": "api-keys", "secret": {"secretName": spec.gateway.api_key_secret}})
        container["volumeMounts"].append({"name": "api-keys", "mountPath": API_KEY_FOLDER, "readOnly": True})
    folder, file_name = posixpath.split(TARGET_KEYS_FILE)
    target_keys = {"secretName": owner.secret_name, "items": [{"key": TARGET_KEYS_KEY, "path": file_name}]}
    pod["spec"]["volumes"].append({"name": "target-keys", "secret": target_keys | {"optional": True}})
    container["volumeMounts"].append({"name": "target-keys", "mountPath": folder, "readOnly": True})
    # With no limit, the Downward API would give the node's memory. A patch can set one too.
    if "memory" in _limits(_with_user_patches(pod, owner, spec, GATEWAY, spec.gateway)):
        container["env"].append(_limit_variable(MEMORY_LIMIT_VARIABLE, "memory"))
    pod = _with_user_patches(pod, owner, spec, GATEWAY, spec.gateway)

    # The user's own constraints stand alone: merged with ours, they would select other pods.
    pod["spec"].setdefault("topologySpreadConstraints", [_spread_over_nodes(owner)])
    _add_default_requests(pod, default_requests.GATEWAY_REQUESTS, rules)
    return pod


def worker_pod(
    owner: Owner, spec: Spec, group: WorkerGroup, images: Images, rules: PodRules, settings_key: str
) -> KubeObject:
    """A worker role's pod template. `settings_key` names its settings file in the ConfigMap."""
    role = group.settings.role
    image = images.cuda if group.gpus_per_pod else images.cpu
    pod = _base_pod(owner, spec, role, group.spec, images, image, settings_key)
    [container] = pod["spec"]["containers"]
    container["env"] += [
        # Under gVisor and rootless runtimes the cgroup does not show the limits.
        _limit_variable(MEMORY_LIMIT_VARIABLE, "memory"),
        _limit_variable(CPU_LIMIT_VARIABLE, "cpu"),
        *_download_environment(spec),
    ]
    if group.settings.kv_transport == "nixl":
        container["env"] += _plain_environment({"UCX_TCP_PORT_RANGE": f"{NIXL_PORTS[0]}-{NIXL_PORTS[-1]}"})
    if group.spec.nodes > 1:
        container["env"] += _group_environment(owner, role)
    volumes, mounts = _model_volumes(spec)
    pod["spec"]["volumes"] += volumes
    container["volumeMounts"] += mounts
    _mount_store_secrets(pod, spec.storage)
    if spec.hub.cache_claim and not spec.hub.offline and rules.sets_fs_group:
        # A new volume belongs to root, and the workers must write to it.
        pod["spec"]["securityContext"] |= {"fsGroup": _IMAGE_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    if group.gpus_per_pod:
        container["resources"].setdefault("limits", {})[spec.gpu_resource_name] = group.gpus_per_pod
    if group.gpus_per_pod and group.spec.tensor_parallel > 1:  # NCCL's buffers outgrow a container's 64 MB
        pod["spec"]["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    pod = _with_user_patches(pod, owner, spec, role, group.spec)

    requests = default_requests.WORKER_REQUESTS
    # The list of models has no say here, since running pods follow it and may be given an `hf://` model later.
    if not spec.hub.offline and _caches_on_node_disk(pod):
        requests = requests | default_requests.DOWNLOAD_REQUESTS
    _add_default_requests(pod, requests, rules)
    return pod


def _base_pod(
    owner: Owner, spec: Spec, role: str, group: PodGroupSpec, images: Images, image: str, settings_key: str
) -> KubeObject:
    """The part of a pod template that workers and gateways share."""
    module = GATEWAY_MODULE if role == GATEWAY else WORKER_MODULE
    variables = {LOG_FORMAT_VARIABLE: "json"} | tracing_variables(spec)
    settings_source = {"name": owner.workload_name(role), "items": [{"key": settings_key, "path": SETTINGS_FILE}]}
    container = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": images.pull_policy,
        "command": ["python", "-m", module, "--settings", f"{_SETTINGS_FOLDER}/{SETTINGS_FILE}"],
        "ports": [{"name": PORT_NAME, "containerPort": PORT}],
        "env": [_token_from_secret(TOKEN_VARIABLE, owner.secret_name), *_plain_environment(variables)],
        "resources": group.resources.model_dump(exclude_defaults=True),
        # /healthz answers during a load, so these bound only the start of the process and a real hang.
        "startupProbe": _probe("/healthz", period=2, failures=300),
        "livenessProbe": _probe("/healthz", period=10, failures=12),
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "terminationMessagePolicy": "FallbackToLogsOnError",  # so the status can quote the last line
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": [
            {"name": "settings", "mountPath": _SETTINGS_FOLDER, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    pod_spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named `quartet` or `hf` would set variables with our prefixes
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        # No user id is set: the image has one, and OpenShift assigns its own.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [{"name": "settings", "configMap": settings_source}, {"name": "tmp", "emptyDir": {}}],
    }
    if images.pull_secrets:
        pod_spec["imagePullSecrets"] = [{"name": name} for name in images.pull_secrets]
    annotations = {
        "kubectl.kubernetes.io/default-container": CONTAINER,
        # The cluster autoscaler otherwise keeps every node that has a pod with an emptyDir. Ours hold only caches.
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    }
    return {"metadata": {"labels": owner.labels(role), "annotations": annotations}, "spec": pod_spec}


def _spread_over_nodes(owner: Owner) -> KubeObject:
    """Prefers the node with the fewest gateways, and never leaves a pod unscheduled.

    Zones are not named, since the scheduler then spreads nothing over nodes that have no zone label.
    """
    return {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": owner.selector(GATEWAY)},
        "matchLabelKeys": ["pod-template-hash"],  # pods that a rollout is about to stop do not count
    }


def _probe(path: str, period: int, failures: int) -> KubeObject:
    return {
        "httpGet": {"path": path, "port": PORT_NAME},
        "periodSeconds": period,
        "timeoutSeconds": 10,
        "failureThreshold": failures,
    }


def _plain_environment(variables: dict[str, str]) -> list[KubeObject]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _limit_variable(variable: str, resource: str) -> KubeObject:
    return {"name": variable, "valueFrom": {"resourceFieldRef": {"resource": f"limits.{resource}"}}}


def _group_environment(owner: Owner, role: Role) -> list[KubeObject]:
    """Tells a pod of a StatefulSet which it is, and where the others are."""
    address = f"{owner.workload_name(role)}-{{}}.{owner.headless_service_name(role)}.{owner.namespace}.svc:{PORT}"
    from_labels = [
        {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}}
        for variable, label in ((POD_INDEX_VARIABLE, POD_INDEX_LABEL), (POD_VERSION_VARIABLE, REVISION_LABEL))
    ]
    return from_labels + _plain_environment({POD_ADDRESSES_VARIABLE: address})


def _token_from_secret(variable: str, secret: str) -> KubeObject:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}}


def _download_environment(spec: Spec) -> list[KubeObject]:
    hub = spec.hub
    environment = _plain_environment({"HF_HUB_CACHE": _HUB_CACHE} | download_variables(spec))
    if hub.token_secret:
        environment.append(_token_from_secret("HF_TOKEN", hub.token_secret))
    return environment


def _mount_store_secrets(pod: KubeObject, storage: StorageSpec) -> None:
    """They are optional files, so that a wrong or missing one fails only its models, and is mended with no restart."""
    [container] = pod["spec"]["containers"]
    docker_config = {"items": [{"key": ".dockerconfigjson", "path": "config.json"}]}
    for name, secret, variable, layout in (
        ("s3-keys", storage.s3.secret, S3_KEYS_VARIABLE, {}),
        ("registry-keys", storage.oci.pull_secret, "DOCKER_CONFIG", docker_config),
    ):
        if secret:
            folder = f"/etc/quartet-{name}"
            pod["spec"]["volumes"].append({"name": name, "secret": {"secretName": secret, "optional": True, **layout}})
            container["volumeMounts"].append({"name": name, "mountPath": folder, "readOnly": True})
            container["env"] += _plain_environment({variable: folder})


def _model_volumes(spec: Spec) -> tuple[list[KubeObject], list[KubeObject]]:
    """The volumes and the mounts for the models' claims and for the hub's cache.

    Each claim gets one volume, however often it is mounted, since a pod that lists a claim twice may never start.
    """
    hub = spec.hub
    uris = [uri for model in spec.models for uri in model.uris.values()]
    claims = sorted({_claim_name(uri) for uri in uris if uri.startswith("pvc://")})
    volume_of_claim: dict[str, KubeObject] = {
        claim: {
            "name": f"models-{hashlib.sha256(claim.encode()).hexdigest()[:8]}",  # a claim's name may not suit a volume
            "persistentVolumeClaim": {"claimName": claim, "readOnly": True},
        }
        for claim in claims
    }
    cache: KubeObject = {"name": _HUB_CACHE_VOLUME, "emptyDir": {}}
    if hub.cache_claim:
        source = {"claimName": hub.cache_claim, "readOnly": hub.offline}
        cache = {"name": _HUB_CACHE_VOLUME, "persistentVolumeClaim": source}
    volume_of_claim[hub.cache_claim or ""] = cache  # if models are in the cache's claim, they use this volume too
    mounts = [
        {"name": volume_of_claim[claim]["name"], "mountPath": f"{_CLAIMS_FOLDER}/{claim}", "readOnly": True}
        for claim in claims
    ]
    mounts.append({"name": cache["name"], "mountPath": _HUB_CACHE, "readOnly": hub.offline})
    return list(volume_of_claim.values()), mounts


def _claim_name(uri: str) -> str:
    return uri.removeprefix("pvc://").partition("/")[0]


def _with_user_patches(pod: KubeObject, owner: Owner, spec: Spec, role: str, group: PodGroupSpec) -> KubeObject:
    """Merges `spec.podTemplate`, and then the group's own, over the pod. Raises SpecError if either would break it."""
    required_labels = owner.selector(role) | owner.managed_labels
    gpus = gpu_limit(pod, spec)
    patches = {"spec.podTemplate": spec.pod_template, f"spec.{role}.podTemplate": group.pod_template}
    for path, patch in patches.items():
        pod = merge(pod, patch.model_dump(exclude_defaults=True), path)
        for label, value in required_labels.items():
            if pod["metadata"].get("labels", {}).get(label) != value:
                raise SpecError([f"{path}.metadata.labels: {label} is how the operator finds its pods; leave it out"])
        if _main_container(pod) is None:
            raise SpecError([f"{path}.spec.containers: the container `{CONTAINER}` cannot be removed"])
        if gpu_limit(pod, spec) != gpus:
            raise SpecError([f"{path}: the GPU limit follows from device, dataParallel and tensorParallel"])
    return pod


def _caches_on_node_disk(pod: KubeObject) -> bool:
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    empty_dir = volumes.get(_HUB_CACHE_VOLUME, {}).get("emptyDir")
    return isinstance(empty_dir, dict) and not empty_dir.get("medium")


def _add_default_requests(pod: KubeObject, defaults: Mapping[str, str], rules: PodRules) -> None:
    container = _main_container(pod)
    assert container is not None
    requests = default_requests.missing_requests(defaults, pod["spec"], container, rules.governed_resources)
    if requests:
        # The user's own are merged over the defaults, which refuses any that have the wrong type.
        own = {"resources": container.get("resources", {})}
        container |= merge({"resources": {"requests": requests}}, own, f"podTemplate.spec.containers[{CONTAINER}]")


def _main_container(pod: KubeObject) -> KubeObject | None:
    containers = pod.get("spec", {}).get("containers", [])
    return next((container for container in containers if container["name"] == CONTAINER), None)


def _limits(pod: KubeObject) -> KubeObject:
    """The main container's limits. Those that a `podTemplate` has mistyped are left for the API server to name."""
    resources = (_main_container(pod) or {}).get("resources")
    limits = resources.get("limits") if isinstance(resources, dict) else None
    return limits if isinstance(limits, dict) else {}


def gpu_limit(pod: KubeObject, spec: Spec) -> str:
    """The number of GPUs that a pod or a template asks for, as a quantity."""
    return str(_limits(pod).get(spec.gpu_resource_name, 0))
