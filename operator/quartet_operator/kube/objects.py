"""Every object that a ModelDeployment stands for, as a pure function of its spec."""

import base64
import hashlib

from pydantic import BaseModel

from quartet_operator.kube import pods
from quartet_operator.kube.names import Object, Owner
from quartet_operator.plan import GATEWAY, gateway_settings, worker_groups
from quartet_operator.spec.resource import GROUP, GatewayService, Spec
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import LIVE_FIELDS, PORT

SERVICE_PORT = 80
CHECKSUM_ANNOTATION = f"{GROUP}/settings-checksum"


def desired_objects(owner: Owner, spec: Spec, images: pods.Images, token: str) -> list[Object]:
    """In the order to apply them: a Deployment comes after what its pods mount."""
    groups = worker_groups(spec, pods.find_folder)
    objects = [_secret(owner, token), _client_service(owner, spec.gateway.service)]
    for role, group in groups.items():
        template = pods.worker_pod(owner, spec, group, images)
        objects.append(_headless_service(owner, role))
        objects += _workload(owner, role, group.pods.replicas, template, group.settings, token, surge=not group.gpus)
    hosts = {role: [f"{owner.headless_service(role)}.{owner.namespace}.svc:{PORT}"] for role in groups}
    template = pods.gateway_pod(owner, spec, images)
    objects += _workload(
        owner, GATEWAY, spec.gateway.replicas, template, gateway_settings(spec, hosts), token, surge=True
    )
    return objects


def _secret(owner: Owner, token: str) -> Object:
    data = {pods.TOKEN_KEY: base64.b64encode(token.encode()).decode()}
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
    owner: Owner, role: str, replicas: int, template: Object, settings: BaseModel, token: str, surge: bool
) -> list[Object]:
    metadata = owner.metadata(owner.group(role), role)
    # Without defaults, so that an operator with new settings does not stop the pods of an older image.
    text = settings.model_dump_json(exclude_defaults=True)
    # A pod reads these once, so a change must replace it.
    fixed = settings.model_dump_json(exclude_defaults=True, exclude=LIVE_FIELDS)
    checksum = {CHECKSUM_ANNOTATION: hashlib.sha256(f"{token}{fixed}".encode()).hexdigest()[:16]}
    annotations = template["metadata"].get("annotations", {}) | checksum
    # There may be no spare GPU for a new pod to start on, so a pod that holds some goes first.
    pace = {"maxSurge": int(surge), "maxUnavailable": int(not surge)}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {pods.SETTINGS_FILE: text}},
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                "replicas": replicas,
                "revisionHistoryLimit": 2,
                "selector": {"matchLabels": owner.selector(role)},
                "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
                "template": template | {"metadata": template["metadata"] | {"annotations": annotations}},
            },
        },
    ]
