"""Builds the pod templates of the workers and the gateway. They meet the `restricted` Pod Security level."""

import hashlib
from dataclasses import dataclass

from quartet_operator.kube.merge import merge
from quartet_operator.kube.names import KubeObject, Owner
from quartet_operator.plan import GATEWAY, GATEWAY_MODULE, WORKER_MODULE, WorkerGroup, hub_variables, tracing_variables
from quartet_operator.spec.models import LOCAL_ONLY
from quartet_operator.spec.pod_groups import PodGroupSpec
from quartet_operator.spec.resource import HubSpec, Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.settings import (
    CPU_LIMIT_VARIABLE,
    LOG_FORMAT_VARIABLE,
    MEMORY_LIMIT_VARIABLE,
    PORT,
    TOKEN_VARIABLE,
)

CONTAINER = "main"
PORT_NAME = "http"
SETTINGS_FILE = "settings.json"
TOKEN_KEY = "token"
API_KEY_FOLDER = "/etc/quartet-keys"

_SETTINGS_FOLDER = "/etc/quartet"
_HUB_CACHE = "/var/cache/huggingface"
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


def find_folder(uri: str) -> str:
    """The path at which a worker pod sees a `pvc://` URI. This is the cluster's `FolderFinder`."""
    if not uri.startswith("pvc://"):
        raise ValueError(LOCAL_ONLY)
    return f"{_CLAIMS_FOLDER}/{uri.removeprefix('pvc://')}"


def gateway_pod(owner: Owner, spec: Spec, images: Images, settings_key: str) -> KubeObject:
    """The gateway's pod template. `settings_key` names its settings file in the ConfigMap."""
    pod = _base_pod(owner, spec, GATEWAY, spec.gateway, images, images.cpu, settings_key)
    if spec.gateway.api_key_secret:
        pod["spec"]["volumes"].append({"name": "api-keys", "secret": {"secretName": spec.gateway.api_key_secret}})
        [container] = pod["spec"]["containers"]
        container["volumeMounts"].append({"name": "api-keys", "mountPath": API_KEY_FOLDER, "readOnly": True})
    return _with_user_patches(pod, owner, spec, GATEWAY, spec.gateway)


def worker_pod(owner: Owner, spec: Spec, group: WorkerGroup, images: Images, settings_key: str) -> KubeObject:
    """A worker role's pod template. `settings_key` names its settings file in the ConfigMap."""
    role = group.settings.role
    image = images.cuda if group.gpus_per_pod else images.cpu
    pod = _base_pod(owner, spec, role, group.spec, images, image, settings_key)
    [container] = pod["spec"]["containers"]
    container["env"] += [
        # Under gVisor and rootless runtimes the cgroup does not show the limits.
        {"name": MEMORY_LIMIT_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
        {"name": CPU_LIMIT_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        *_hub_environment(spec.hub),
    ]
    volumes, mounts = _model_volumes(spec)
    pod["spec"]["volumes"] += volumes
    container["volumeMounts"] += mounts
    if spec.hub.cache_claim and not spec.hub.offline:
        # A new volume belongs to root, and the workers must write to it.
        pod["spec"]["securityContext"] |= {"fsGroup": _IMAGE_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    if group.gpus_per_pod:
        container["resources"].setdefault("limits", {})[spec.gpu_resource_name] = group.gpus_per_pod
    if group.gpus_per_pod and group.spec.tensor_parallel > 1:  # NCCL's buffers outgrow a container's 64 MB
        pod["spec"]["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    return _with_user_patches(pod, owner, spec, role, group.spec)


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
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER}
    return {"metadata": {"labels": owner.labels(role), "annotations": annotations}, "spec": pod_spec}


def _probe(path: str, period: int, failures: int) -> KubeObject:
    return {
        "httpGet": {"path": path, "port": PORT_NAME},
        "periodSeconds": period,
        "timeoutSeconds": 10,
        "failureThreshold": failures,
    }


def _plain_environment(variables: dict[str, str]) -> list[KubeObject]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _token_from_secret(variable: str, secret: str) -> KubeObject:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}}


def _hub_environment(hub: HubSpec) -> list[KubeObject]:
    environment = _plain_environment({"HF_HUB_CACHE": _HUB_CACHE} | hub_variables(hub))
    if hub.token_secret:
        environment.append(_token_from_secret("HF_TOKEN", hub.token_secret))
    return environment


def _model_volumes(spec: Spec) -> tuple[list[KubeObject], list[KubeObject]]:
    """The volumes and the mounts for the models' claims and for the hub's cache.

    Each claim gets one volume, however often it is mounted, since a pod that lists a claim twice may never start.
    """
    hub = spec.hub
    claims = sorted({_claim_name(model.uri) for model in spec.models if model.uri.startswith("pvc://")})
    volume_of_claim: dict[str, KubeObject] = {
        claim: {
            "name": f"models-{hashlib.sha256(claim.encode()).hexdigest()[:8]}",  # a claim's name may not suit a volume
            "persistentVolumeClaim": {"claimName": claim, "readOnly": True},
        }
        for claim in claims
    }
    cache: KubeObject = {"name": "hub-cache", "emptyDir": {}}
    if hub.cache_claim:
        cache = {"name": "hub-cache", "persistentVolumeClaim": {"claimName": hub.cache_claim, "readOnly": hub.offline}}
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


def _main_container(pod: KubeObject) -> KubeObject | None:
    containers = pod.get("spec", {}).get("containers", [])
    return next((container for container in containers if container["name"] == CONTAINER), None)


def gpu_limit(pod: KubeObject, spec: Spec) -> str:
    """The number of GPUs that a pod or a template asks for, as a quantity."""
    container = _main_container(pod) or {}
    limits = container.get("resources", {}).get("limits")
    return str(limits.get(spec.gpu_resource_name, 0) if isinstance(limits, dict) else 0)
