"""Builds the PodDisruptionBudgets and the NetworkPolicy of a resource."""

from collections.abc import Sequence
from dataclasses import dataclass

from quartet_operator.kube.names import DEPLOYMENT_LABEL, ROLE_LABEL, KubeObject, Owner
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import NIXL_PORTS, PORT

_NAMESPACE_LABEL = "kubernetes.io/metadata.name"
_ISTIO_TUNNEL_PORT = 15008
_ISTIO_PROBE_SOURCES = ("169.254.7.127/32", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128")
"""In Istio's ambient mode, the kubelet's probes reach a pod from one of these addresses, and not from its node's."""


@dataclass(frozen=True)
class NetworkPeers:
    """Who may call a resource's workers, besides the resource's own pods."""

    operator_namespace: str = "quartet"
    scraper_namespaces: tuple[str, ...] = ()
    """The namespaces from which Prometheus scrapes metrics."""
    istio_ambient: bool = False
    """Whether calls may come through the tunnel of Istio's ambient mode."""


def disruption_budget(owner: Owner, role: str) -> KubeObject:
    """A budget that lets one of a role's pods be evicted at a time.

    It never blocks a node's drain, even for a role's only pod, since the gateway holds requests until that is back.
    """
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owner.metadata(owner.workload_name(role), role),
        "spec": {
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": owner.selector(role)},
        },
    }


def network_policy(
    owner: Owner, peers: NetworkPeers, opens_nixl_ports: bool = False, spanning_roles: Sequence[str] = ()
) -> KubeObject:
    """A policy that lets only the resource's own pods and its peers call the workers.

    It does not cover the gateways, since who may call those is for the cluster's own policies to say.
    """

    def namespace(name: str) -> KubeObject:
        return {"namespaceSelector": {"matchLabels": {_NAMESPACE_LABEL: name}}}

    pods_of_resource = {"matchLabels": {DEPLOYMENT_LABEL: owner.name}}
    of_a_worker_role = {"matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(map(str, Role))}]}
    operator_pod = {"podSelector": {"matchLabels": {"app.kubernetes.io/name": "quartet-operator"}}}
    callers = [
        {"podSelector": pods_of_resource},
        namespace(peers.operator_namespace) | operator_pod,
        *map(namespace, peers.scraper_namespaces),
    ]
    ingress = [_ingress_rule(callers, PORT)]
    if opens_nixl_ports:  # no token guards these, so only the resource's own workers may reach them
        ports = [{"port": NIXL_PORTS[0], "endPort": NIXL_PORTS[-1], "protocol": "TCP"}]
        ingress.append({"from": [{"podSelector": pods_of_resource | of_a_worker_role}], "ports": ports})
    if spanning_roles:  # gloo and NCCL choose their own ports, and check no token
        of_those_roles = {"matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(spanning_roles)}]}
        ingress.append({"from": [{"podSelector": pods_of_resource | of_those_roles}], "ports": [{"protocol": "TCP"}]})
    if peers.istio_ambient:
        ingress.append(_ingress_rule(callers, _ISTIO_TUNNEL_PORT))
        ingress.append(_ingress_rule([{"ipBlock": {"cidr": cidr}} for cidr in _ISTIO_PROBE_SOURCES], PORT))
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.metadata(f"{owner.name}-workers"),
        "spec": {
            "podSelector": pods_of_resource | of_a_worker_role,
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        },
    }


def _ingress_rule(sources: list[KubeObject], port: int) -> KubeObject:
    return {"from": sources, "ports": [{"port": port, "protocol": "TCP"}]}
