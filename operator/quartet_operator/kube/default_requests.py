"""The resource requests of a pod whose author gave none.

A pod with no request is `BestEffort`: the scheduler stacks any number of them on one node, and the kubelet evicts them
first. The defaults are small, since a model's size is not known when its pod is made, and they must fit any node.
"""

from collections.abc import Collection, Iterable, Mapping

from quartet_operator.kube.names import KubeObject

GATEWAY_REQUESTS = {"cpu": "50m", "memory": "128Mi"}
WORKER_REQUESTS = {"cpu": "50m", "memory": "512Mi"}
DOWNLOAD_REQUESTS = {"ephemeral-storage": "2Gi"}
"""For a worker that downloads models to the node's disk."""

DEFAULTED_RESOURCES = frozenset(GATEWAY_REQUESTS | WORKER_REQUESTS | DOWNLOAD_REQUESTS)

_REQUIREMENT_FIELDS = ("requests", "limits")
_LIMIT_RANGE_FIELDS = ("default", "defaultRequest", "min", "max", "maxLimitRequestRatio")


def governed_resources(limit_ranges: Iterable[KubeObject], quotas: Iterable[KubeObject]) -> frozenset[str]:
    """The resources for which a default request could get a pod refused that is admitted without one."""
    governed: set[str] = set()
    for limit_range in limit_ranges:
        for item in limit_range["spec"].get("limits") or []:
            governed |= _resource_names(item, _LIMIT_RANGE_FIELDS)
    for quota in quotas:
        spec = quota.get("spec", {})
        governed |= {name.removeprefix("requests.") for name in spec.get("hard", {})}
        expressions = spec.get("scopeSelector", {}).get("matchExpressions", [])
        if "NotBestEffort" in [*spec.get("scopes", []), *(expression["scopeName"] for expression in expressions)]:
            governed |= {"cpu", "memory"}  # a request for either would bring the pod under this quota
    return DEFAULTED_RESOURCES & governed


def missing_requests(
    defaults: Mapping[str, str], pod_spec: KubeObject, container: KubeObject, governed: Collection[str]
) -> dict[str, str]:
    """The defaults for the resources that neither the container, its pod nor its namespace says anything of.

    A limit with no request means a request of the same size, which a default would shrink.
    """
    spoken_for = set(governed)
    for holder in (pod_spec, container):
        spoken_for |= _resource_names(holder.get("resources"), _REQUIREMENT_FIELDS)
    return {name: quantity for name, quantity in defaults.items() if name not in spoken_for}


def _resource_names(holder: object, fields: Iterable[str]) -> set[str]:
    """The keys of the maps in these fields. What a `podTemplate` has mistyped is left for the API server to name."""
    if not isinstance(holder, dict):
        return set()
    return {name for field in fields if isinstance(holder.get(field), dict) for name in holder[field]}
