"""Builds every Kubernetes object that a ModelDeployment stands for, as a pure function of its spec."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import BaseModel

from quartet_operator.kube import pods
from quartet_operator.kube.names import CHECKSUM_ANNOTATION, NODES_ANNOTATION, VERSION_ANNOTATION, KubeObject, Owner
from quartet_operator.kube.policies import NetworkPeers, disruption_budget, network_policy
from quartet_operator.plan import GATEWAY, gateway_settings, worker_groups
from quartet_operator.spec.duration import seconds
from quartet_operator.spec.gateway import GatewayServiceSpec, GatewaySpec
from quartet_operator.spec.pod_groups import WorkerSpec
from quartet_operator.spec.resource import Spec
from quartet_operator.spec.rules import SpecError
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import LIVE_FIELDS, PORT

SERVICE_PORT = 80
ROLLOUT_STATE_KEY = "rollout"

_MAX_STATEFUL_SET_NAME = 52  # with a hash behind it, it is the value of a label
_MAX_PROGRESS_DEADLINE_SECONDS = 2**31 - 2  # Kubernetes takes the largest 32-bit integer to mean no deadline


@dataclass(frozen=True)
class RenderContext:
    """Everything that the objects depend on besides the spec. The defaults are those of a new resource."""

    network_peers: NetworkPeers | None = field(default_factory=NetworkPeers)
    """Who else may call the workers. With None, no NetworkPolicy is made."""
    pod_rules: pods.PodRules = field(default_factory=pods.PodRules)
    autoscaled_replicas: Mapping[str, int] = field(default_factory=dict)
    """The number of pods of each role, or of the gateway, that the operator scales."""
    rollout_state: str = ""
    """The `RolloutState` as JSON, to be kept in the Secret. The next three fields come from it."""
    epoch: int = 0
    required_models: Sequence[str] = ()
    commits: Mapping[str, str] = field(default_factory=dict)
    settings_in_use: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The settings files that existing pods mount, by role and checksum. An old pod needs its own if it restarts."""
    target_keys: Mapping[str, str] = field(default_factory=dict)
    """The API key in each of the aliases' Secrets."""


@dataclass(frozen=True)
class _Workload:
    """What differs between the workloads of one resource."""

    role: str
    replicas: int | None
    """None leaves the count to an external autoscaler."""
    pod_template: Callable[[str], KubeObject]
    """Makes the template of pods that read their settings from this key of the ConfigMap."""
    settings: BaseModel
    checksum_salt: str
    """Anything besides the settings whose change must replace the pods."""
    may_surge: bool
    """Whether a new pod starts before an old one is stopped."""
    nodes: int = 1


def desired_objects(
    owner: Owner, spec: Spec, images: pods.Images, token: str, context: RenderContext | None = None
) -> list[KubeObject]:
    """The resource's children, in the order to apply them: a Deployment comes after what its pods mount.

    `token` is the secret with which the pods, and the operator, authenticate to the workers.
    """
    context = context or RenderContext()
    groups = worker_groups(spec, pods.find_folder, context.commits, context.required_models)
    objects = [_secret(owner, token, context), _client_service(owner, spec.gateway.service)]
    if context.network_peers:
        spanning_roles = [str(role) for role, group in groups.items() if group.spec.nodes > 1]
        objects.append(network_policy(owner, context.network_peers, spec.kv_transport == "nixl", spanning_roles))

    for role, group in groups.items():
        workers = _Workload(
            role=role,
            replicas=_replicas(spec, group.spec, context.autoscaled_replicas.get(role)),
            pod_template=partial(pods.worker_pod, owner, spec, group, images, context.pod_rules),
            settings=group.settings,
            checksum_salt=f"{token}{context.epoch}",
            may_surge=not group.gpus_per_pod,  # there may be no spare GPU for a new pod to start on
            nodes=group.spec.nodes,
        )
        objects.append(_headless_service(owner, role))
        objects += _workload_objects(owner, spec, context, workers)

    addresses = {role: [f"{owner.headless_service_name(role)}.{owner.namespace}.svc:{PORT}"] for role in groups}
    settings = gateway_settings(spec, addresses, partial(_url_of_neighbour, owner))
    if spec.gateway.api_key_secret:
        settings = settings.model_copy(update={"api_key_folder": pods.API_KEY_FOLDER})
    elif spec.gateway.field_that_needs_callers:
        field_name = spec.gateway.field_that_needs_callers
        raise SpecError([f"spec.gateway.{field_name}: needs apiKeySecret, whose entries are the callers"])
    gateways = _Workload(
        role=GATEWAY,
        replicas=_replicas(spec, spec.gateway, context.autoscaled_replicas.get(GATEWAY)),
        pod_template=partial(pods.gateway_pod, owner, spec, images, context.pod_rules),
        settings=settings,
        checksum_salt=token,
        may_surge=True,
    )
    return objects + _workload_objects(owner, spec, context, gateways)


def _replicas(spec: Spec, group: WorkerSpec | GatewaySpec, autoscaled: int | None) -> int | None:
    """The replica count of a group's Deployment, or None if an external autoscaler owns that field."""
    if spec.suspend:
        return 0  # an HPA leaves a Deployment at zero alone
    if group.autoscaling is None:
        return group.replicas
    if group.autoscaling.external:
        return None
    return group.autoscaling.min_replicas if autoscaled is None else autoscaled


def _url_of_neighbour(owner: Owner, name: str) -> str:
    if name == owner.name:
        raise ValueError("this is the resource itself, which would be a loop; leave it out")
    return f"http://{name}.{owner.namespace}.svc"


def _secret(owner: Owner, token: str, context: RenderContext) -> KubeObject:
    target_keys = json.dumps(context.target_keys) if context.target_keys else ""
    values = {pods.TOKEN_KEY: token, ROLLOUT_STATE_KEY: context.rollout_state, pods.TARGET_KEYS_KEY: target_keys}
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items() if value}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": owner.metadata(owner.secret_name), "data": data}


def _client_service(owner: Owner, service: GatewayServiceSpec) -> KubeObject:
    """The Service through which clients reach the gateways."""
    metadata = owner.metadata(owner.name, GATEWAY)
    if service.annotations:
        metadata["annotations"] = service.annotations
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {"type": service.type, "selector": owner.selector(GATEWAY), "ports": [_service_port(SERVICE_PORT)]},
    }


def _headless_service(owner: Owner, role: Role) -> KubeObject:
    """The Service through whose DNS name the gateways discover a role's pods."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata(owner.headless_service_name(role), role),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,  # the gateway reads each pod's report, which is newer than its probe
            "selector": owner.selector(role),
            "ports": [_service_port(PORT)],
        },
    }


def _service_port(number: int) -> KubeObject:
    return {"name": pods.PORT_NAME, "port": number, "protocol": "TCP", "targetPort": pods.PORT_NAME}


def _workload_objects(owner: Owner, spec: Spec, context: RenderContext, workload: _Workload) -> list[KubeObject]:
    """The ConfigMap, the Deployment or StatefulSet, and the PodDisruptionBudget of one role, or of the gateway.

    Pods follow a change of the `LIVE_FIELDS` in their settings file, and read the other fields only once. So the file's
    key in the ConfigMap is a checksum of those others: a change of one gives a new key, and with it a new pod template.
    """
    role = workload.role
    # Defaults are left out, so that an operator with new settings does not stop the pods of an older image.
    settings_text = workload.settings.model_dump_json(exclude_defaults=True)
    startup_settings_text = workload.settings.model_dump_json(exclude_defaults=True, exclude=LIVE_FIELDS)
    checksum = _digest(workload.checksum_salt + startup_settings_text)
    files = {**context.settings_in_use.get(role, {}), checksum: settings_text}

    metadata = owner.metadata(owner.workload_name(role), role)
    of_pods = {
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": owner.selector(role)},
        "template": _with_hashes(workload.pod_template(checksum), checksum),
    }
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files},
        _deployment(spec, workload, metadata, of_pods)
        if workload.nodes == 1
        else _stateful_set(owner, workload, metadata, of_pods),
        disruption_budget(owner, role),
    ]


def _deployment(spec: Spec, workload: _Workload, metadata: KubeObject, of_pods: KubeObject) -> KubeObject:
    replicas = {} if workload.replicas is None else {"replicas": workload.replicas}
    rolling_update = {"maxSurge": int(workload.may_surge), "maxUnavailable": int(not workload.may_surge)}
    deployment_spec = {
        **replicas,
        "progressDeadlineSeconds": min(seconds(spec.rollout_timeout), _MAX_PROGRESS_DEADLINE_SECONDS),
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update},
        **of_pods,
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment_spec}


def _stateful_set(owner: Owner, workload: _Workload, metadata: KubeObject, of_pods: KubeObject) -> KubeObject:
    """The pods of all of a role's groups. None is ready without the others, so they start side by side."""
    excess = len(metadata["name"]) - _MAX_STATEFUL_SET_NAME
    if excess > 0:
        most = len(owner.name) - excess
        raise SpecError([f"spec.{workload.role}.nodes: needs a resource whose name has at most {most} characters"])
    assert workload.replicas is not None
    stateful_set_spec = {
        "replicas": workload.replicas * workload.nodes,
        "serviceName": owner.headless_service_name(Role(workload.role)),
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},  # the operator deletes them, a group at a time
        **of_pods,
    }
    metadata = metadata | {"annotations": {NODES_ANNOTATION: str(workload.nodes)}}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": stateful_set_spec}


def _with_hashes(template: KubeObject, settings_checksum: str) -> KubeObject:
    """The pod template, annotated with the checksum of its settings and with its own hash."""
    hashes = {CHECKSUM_ANNOTATION: settings_checksum, VERSION_ANNOTATION: _digest(json.dumps(template, sort_keys=True))}
    annotations = template["metadata"].get("annotations", {}) | hashes
    return template | {"metadata": template["metadata"] | {"annotations": annotations}}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
