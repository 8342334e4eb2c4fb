"""Every object that a ModelDeployment stands for, as a pure function of its spec."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import BaseModel

from quartet_operator.kube import pods
from quartet_operator.kube.names import CHECKSUM_ANNOTATION, VERSION_ANNOTATION, Object, Owner
from quartet_operator.kube.policies import Network, disruption_budget, network_policy
from quartet_operator.plan import GATEWAY, gateway_settings, worker_groups
from quartet_operator.spec.duration import seconds
from quartet_operator.spec.resource import GatewayService, Spec, Workers
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import LIVE_FIELDS, PORT

SERVICE_PORT = 80
RECORD_KEY = "rollout"


@dataclass(frozen=True)
class Circumstances:
    """All that the objects depend on besides the spec. The defaults are those of a new resource."""

    network: Network | None = field(default_factory=Network)
    """None for no NetworkPolicy."""
    replicas: Mapping[Role, int] = field(default_factory=dict)
    """Of the roles that the operator scales."""
    record: str = ""
    epoch: int = 0
    required: Sequence[str] = ()
    commits: Mapping[str, str] = field(default_factory=dict)
    """The last four are those of `rollout.Record`."""
    older_settings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By role and key: those that pods of earlier versions still read, also when they restart."""


def desired_objects(
    owner: Owner, spec: Spec, images: pods.Images, token: str, given: Circumstances | None = None
) -> list[Object]:
    """In the order to apply them: a Deployment comes after what its pods mount."""
    given = given or Circumstances()
    groups = worker_groups(spec, pods.find_folder, given.commits, given.required)
    workload = partial(_workload, owner, spec, given)
    objects = [_secret(owner, token, given.record), _client_service(owner, spec.gateway.service)]
    objects += [network_policy(owner, given.network)] if given.network else []
    for role, group in groups.items():
        template, replicas = (
            partial(pods.worker_pod, owner, spec, group, images),
            _replicas(group.pods, given.replicas.get(role)),
        )
        objects.append(_headless_service(owner, role))
        objects += workload(role, replicas, template, group.settings, f"{token}{given.epoch}", surge=not group.gpus)

    hosts = {role: [f"{owner.headless_service(role)}.{owner.namespace}.svc:{PORT}"] for role in groups}
    keys = {"api_key_folder": pods.API_KEY_FOLDER} if spec.gateway.api_key_secret else {}
    settings, template = (
        gateway_settings(spec, hosts).model_copy(update=keys),
        partial(pods.gateway_pod, owner, spec, images),
    )
    return objects + workload(GATEWAY, spec.gateway.replicas, template, settings, token, surge=True)


def _replicas(workers: Workers, scaled: int | None) -> int | None:
    """None leaves the field to someone else."""
    if workers.autoscaling is None:
        return workers.replicas
    return None if workers.autoscaling.external else workers.autoscaling.min_replicas if scaled is None else scaled


def _secret(owner: Owner, token: str, record: str) -> Object:
    values = {pods.TOKEN_KEY: token, RECORD_KEY: record}
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items() if value}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": owner.metadata(owner.secret), "data": data}


def _client_service(owner: Owner, service: GatewayService) -> Object:
    annotations = {"annotations": service.annotations} if service.annotations else {}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata(owner.name, GATEWAY) | annotations,
        "spec": {"type": service.type, "selector": owner.selector(GATEWAY), "ports": [_port(SERVICE_PORT)]},
    }


def _headless_service(owner: Owner, role: Role) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owner.metadata(owner.headless_service(role), role),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,  # the gateway reads each pod's report, which is newer than its probe
            "selector": owner.selector(role),
            "ports": [_port(PORT)],
        },
    }


def _port(number: int) -> Object:
    return {"name": pods.PORT_NAME, "port": number, "protocol": "TCP", "targetPort": pods.PORT_NAME}


def _workload(
    owner: Owner,
    spec: Spec,
    given: Circumstances,
    role: str,
    replicas: int | None,
    pod: Callable[[str], Object],
    settings: BaseModel,
    salt: str,
    surge: bool,
) -> list[Object]:
    metadata = owner.metadata(owner.group(role), role)
    # Without defaults, so that an operator with new settings does not stop the pods of an older image.
    text = settings.model_dump_json(exclude_defaults=True)
    # A pod reads these once, so a change must replace it. The checksum is also the settings' key.
    checksum = _digest(salt + settings.model_dump_json(exclude_defaults=True, exclude=LIVE_FIELDS))
    template = pod(checksum)
    marks = {CHECKSUM_ANNOTATION: checksum, VERSION_ANNOTATION: _digest(json.dumps(template, sort_keys=True))}
    annotations = template["metadata"].get("annotations", {}) | marks
    # There may be no spare GPU for a new pod to start on, so a pod that holds some goes first.
    pace = {"maxSurge": int(surge), "maxUnavailable": int(not surge)}
    data = {**given.older_settings.get(role, {}), checksum: text}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                **({} if replicas is None else {"replicas": replicas}),
                "progressDeadlineSeconds": min(seconds(spec.rollout_timeout), 2**31 - 2),
                "revisionHistoryLimit": 2,
                "selector": {"matchLabels": owner.selector(role)},
                "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
                "template": template | {"metadata": template["metadata"] | {"annotations": annotations}},
            },
        },
        disruption_budget(owner, role),
    ]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
