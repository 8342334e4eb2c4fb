"""What may disturb a resource's pods, and what may call its workers."""

from dataclasses import dataclass

from quartet_operator.kube.names import DEPLOYMENT_LABEL, ROLE_LABEL, Object, Owner
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import PORT

_NAMESPACE_LABEL = "kubernetes.io/metadata.name"


@dataclass(frozen=True)
class Network:
    operator_namespace: str = "quartet"
    scrapers: tuple[str, ...] = ()
    """The namespaces from which metrics are read."""


def disruption_budget(owner: Owner, role: str) -> Object:
    """It never blocks a drain, even of a role's only pod: the gateway holds requests until that is back."""
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owner.metadata(owner.group(role), role),
        "spec": {
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": owner.selector(role)},
        },
    }


def network_policy(owner: Owner, network: Network) -> Object:
    """Gateways are left out, since who may call those is for the cluster's own policies to say."""

    def namespace(name: str) -> Object:
        return {"namespaceSelector": {"matchLabels": {_NAMESPACE_LABEL: name}}}

    own = {"matchLabels": {DEPLOYMENT_LABEL: owner.name}}
    operator = {"podSelector": {"matchLabels": {"app.kubernetes.io/name": "quartet-operator"}}}
    callers = [
        {"podSelector": own},
        namespace(network.operator_namespace) | operator,
        *map(namespace, network.scrapers),
    ]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.metadata(f"{owner.name}-workers"),
        "spec": {
            "podSelector": own
            | {"matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(map(str, Role))}]},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": callers, "ports": [{"port": PORT, "protocol": "TCP"}]}],
        },
    }
