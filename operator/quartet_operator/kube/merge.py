"""Kubernetes' strategic merge, for pod templates. The API server cannot do it inside a custom resource."""

from typing import Any

from quartet_operator.kube.names import Object
from quartet_operator.spec.rules import SpecError

_MERGE_KEYS = {
    "claims": "name",
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
"""Lists whose items are matched by a key. Every other list is replaced whole."""

_ONE_SOURCE = ("env", "volumes")
"""An item of these has one source, so a patch that names another drops ours."""


def merge(base: Object, patch: Object, path: str) -> Object:
    """`null` and `$patch: delete` remove; `$patch: replace` keeps nothing of the base. `path` is for messages."""
    directive = patch.get("$patch")
    if directive not in (None, "replace"):
        raise SpecError([f"{path}.$patch: must be replace or delete"])
    merged = {} if directive else dict(base)
    for name, value in patch.items():
        ours, where = merged.get(name), f"{path}.{name}"
        if name == "$patch" or value is None or _deletes(value):
            merged.pop(name, None)
        elif isinstance(ours, dict | list) and not isinstance(value, type(ours)):
            raise SpecError([f"{where}: must be a {'mapping' if isinstance(ours, dict) else 'list'}"])
        elif isinstance(value, dict):
            merged[name] = merge(ours if isinstance(ours, dict) else {}, value, where)
        elif isinstance(value, list) and name in _MERGE_KEYS:
            merged[name] = _merge_items(name, ours if isinstance(ours, list) else [], value, where)
        else:
            merged[name] = value
    return merged


def _deletes(value: Any) -> bool:
    return isinstance(value, dict) and value.get("$patch") == "delete"


def _merge_items(name: str, base: list[Object], patches: list[Any], path: str) -> list[Object]:
    key, replace = _MERGE_KEYS[name], {"$patch": "replace"}
    items = {} if replace in patches else {item[key]: item for item in base}
    for index, patch in enumerate(patches):
        if patch == replace:
            continue
        if not isinstance(patch, dict) or not isinstance(patch.get(key), str | int):
            raise SpecError([f"{path}[{index}].{key}: required"])
        if _deletes(patch):
            items.pop(patch[key], None)
            continue
        ours = items.get(patch[key], {})
        if name in _ONE_SOURCE and len(patch) > 1:
            ours = {field: value for field, value in ours.items() if field in patch}
        items[patch[key]] = merge(ours, patch, f"{path}[{index}]")
    return list(items.values())
