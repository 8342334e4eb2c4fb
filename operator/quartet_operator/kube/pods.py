"""The pod templates of the workers and the gateway. They meet the `restricted` Pod Security level."""

import hashlib
from dataclasses import dataclass

from quartet_operator.kube.merge import merge
from quartet_operator.kube.names import Object, Owner
from quartet_operator.plan import GATEWAY, GATEWAY_MODULE, WORKER_MODULE, WorkerGroup, hub_variables, tracing_variables
from quartet_operator.spec.resource import LOCAL_ONLY, Hub, Pods, Spec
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
_IMAGE_GROUP = 65532
_GRACE_SECONDS = 600  # the longest that a stream may run on; an idle pod ends at once


@dataclass(frozen=True)
class Images:
    cpu: str = "quartet-server:0.1.0-cpu"
    cuda: str = "quartet-server:0.1.0-cuda"
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


def find_folder(uri: str) -> str:
    if not uri.startswith("pvc://"):
        raise ValueError(LOCAL_ONLY)
    return f"{_CLAIMS_FOLDER}/{uri.removeprefix('pvc://')}"


def gateway_pod(owner: Owner, spec: Spec, images: Images, settings_key: str) -> Object:
    pod = _pod(owner, spec, GATEWAY, spec.gateway, images, images.cpu, settings_key)
    if spec.gateway.api_key_secret:
        pod["spec"]["volumes"].append({"name": "api-keys", "secret": {"secretName": spec.gateway.api_key_secret}})
        pod["spec"]["containers"][0]["volumeMounts"].append(
            {"name": "api-keys", "mountPath": API_KEY_FOLDER, "readOnly": True}
        )
    return _overridden(pod, owner, spec, GATEWAY, spec.gateway)


def worker_pod(owner: Owner, spec: Spec, group: WorkerGroup, images: Images, settings_key: str) -> Object:
    role = group.settings.role
    pod = _pod(owner, spec, role, group.pods, images, images.cuda if group.gpus else images.cpu, settings_key)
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
        # A new volume belongs to root.
        pod["spec"]["securityContext"] |= {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    if group.gpus:
        container["resources"].setdefault("limits", {})[spec.gpu_resource_name] = group.gpus
    if group.gpus and group.pods.tensor_parallel > 1:  # NCCL's buffers outgrow a container's 64 MB
        pod["spec"]["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    return _overridden(pod, owner, spec, role, group.pods)


def _pod(owner: Owner, resource: Spec, role: str, pods: Pods, images: Images, image: str, settings_key: str) -> Object:
    module = GATEWAY_MODULE if role == GATEWAY else WORKER_MODULE
    variables = {LOG_FORMAT_VARIABLE: "json"} | tracing_variables(resource)
    settings = {"name": owner.group(role), "items": [{"key": settings_key, "path": SETTINGS_FILE}]}
    container = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": images.pull_policy,
        "command": ["python", "-m", module, "--settings", f"{_SETTINGS_FOLDER}/{SETTINGS_FILE}"],
        "ports": [{"name": PORT_NAME, "containerPort": PORT}],
        "env": [
            _from_secret(TOKEN_VARIABLE, owner.secret),
            *({"name": name, "value": it} for name, it in variables.items()),
        ],
        "resources": pods.resources.model_dump(exclude_defaults=True),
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
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named `quartet` or `hf` would set variables with our prefixes
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        # No user id: the image has one, and OpenShift assigns its own.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [{"name": "settings", "configMap": settings}, {"name": "tmp", "emptyDir": {}}],
    }
    if images.pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in images.pull_secrets]
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER}
    return {"metadata": {"labels": owner.labels(role), "annotations": annotations}, "spec": spec}


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": PORT_NAME},
        "periodSeconds": period,
        "timeoutSeconds": 10,
        "failureThreshold": failures,
    }


def _from_secret(variable: str, secret: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}}


def _hub_environment(hub: Hub) -> list[Object]:
    values = {"HF_HUB_CACHE": _HUB_CACHE} | hub_variables(hub)
    token = [_from_secret("HF_TOKEN", hub.token_secret)] if hub.token_secret else []
    return [{"name": name, "value": value} for name, value in values.items()] + token


def _model_volumes(spec: Spec) -> tuple[list[Object], list[Object]]:
    """One volume a claim, however often it is mounted: a pod that lists a claim twice may never start."""
    hub = spec.hub
    claims = sorted({model.uri.split("/")[2] for model in spec.models if model.uri.startswith("pvc://")})
    volumes: dict[str, Object] = {
        claim: {
            "name": f"models-{hashlib.sha256(claim.encode()).hexdigest()[:8]}",  # a claim's name may not suit a volume
            "persistentVolumeClaim": {"claimName": claim, "readOnly": True},
        }
        for claim in claims
    }
    cache: Object = {"name": "hub-cache", "emptyDir": {}}
    if hub.cache_claim:
        cache = {"name": "hub-cache", "persistentVolumeClaim": {"claimName": hub.cache_claim, "readOnly": hub.offline}}
    volumes[hub.cache_claim or ""] = cache
    mounts = [{"name": volumes[it]["name"], "mountPath": f"{_CLAIMS_FOLDER}/{it}", "readOnly": True} for it in claims]
    mounts.append({"name": cache["name"], "mountPath": _HUB_CACHE, "readOnly": hub.offline})
    return list(volumes.values()), mounts


def _overridden(pod: Object, owner: Owner, spec: Spec, role: str, pods: Pods) -> Object:
    labels = owner.selector(role) | owner.mark
    gpus = gpu_limit(pod, spec)
    for path, template in (("spec.podTemplate", spec.pod_template), (f"spec.{role}.podTemplate", pods.pod_template)):
        pod = merge(pod, template.model_dump(exclude_defaults=True), path)
        for label, value in labels.items():
            if pod["metadata"].get("labels", {}).get(label) != value:
                raise SpecError([f"{path}.metadata.labels: {label} is how the operator finds its pods; leave it out"])
        if _main(pod) is None:
            raise SpecError([f"{path}.spec.containers: the container `{CONTAINER}` cannot be removed"])
        if gpu_limit(pod, spec) != gpus:
            raise SpecError([f"{path}: the GPU limit follows from device, dataParallel and tensorParallel"])
    return pod


def _main(pod: Object) -> Object | None:
    return next((it for it in pod.get("spec", {}).get("containers", []) if it["name"] == CONTAINER), None)


def gpu_limit(pod: Object, spec: Spec) -> str:
    limits = (_main(pod) or {}).get("resources", {}).get("limits")
    return str(limits.get(spec.gpu_resource_name, 0) if isinstance(limits, dict) else 0)
