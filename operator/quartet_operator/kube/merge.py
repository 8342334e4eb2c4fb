"""Kubernetes' strategic merge patch, for pod templates. The API server cannot apply one inside a custom resource."""

from typing import Any

from quartet_operator.kube.names import KubeObject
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
"""The lists whose items are merged one by one, each with the key that matches them. Any other list is replaced."""

_LISTS_OF_ONE_SOURCE = ("env", "volumes")
"""An item of these lists has only one source, such as `value` or `valueFrom`. A patch's source drops the base's."""

_REPLACE_LIST = {"$patch": "replace"}


def merge(base: KubeObject, patch: KubeObject, path: str) -> KubeObject:
    """Returns `base` with `patch` merged over it. `path` is the patch's place in the spec, for error messages.

    `null` and `$patch: delete` remove a field. `$patch: replace` keeps nothing of the base.
    """
    directive = patch.get("$patch")
    if directive not in (None, "replace"):
        raise SpecError([f"{path}.$patch: must be replace or delete"])
    merged = {} if directive == "replace" else dict(base)
    for name, value in patch.items():
        existing = merged.get(name)
        field_path = f"{path}.{name}"
        if name == "$patch" or value is None or _is_deletion(value):
            merged.pop(name, None)
        elif isinstance(existing, dict | list) and not isinstance(value, type(existing)):
            raise SpecError([f"{field_path}: must be a {'mapping' if isinstance(existing, dict) else 'list'}"])
        elif isinstance(value, dict):
            merged[name] = merge(existing if isinstance(existing, dict) else {}, value, field_path)
        elif isinstance(value, list) and name in _MERGE_KEYS:
            merged[name] = _merge_list(name, existing if isinstance(existing, list) else [], value, field_path)
        else:
            merged[name] = value
    return merged


def _is_deletion(value: Any) -> bool:
    return isinstance(value, dict) and value.get("$patch") == "delete"


def _merge_list(name: str, base: list[KubeObject], patches: list[Any], path: str) -> list[KubeObject]:
    """Merges each patch over the item with the same merge key. A patch that matches none is added at the end."""
    merge_key = _MERGE_KEYS[name]
    items = {} if _REPLACE_LIST in patches else {item[merge_key]: item for item in base}
    for index, patch in enumerate(patches):
        if patch == _REPLACE_LIST:
            continue
        if not isinstance(patch, dict) or not isinstance(patch.get(merge_key), str | int):
            raise SpecError([f"{path}[{index}].{merge_key}: required"])
        item_key = patch[merge_key]
        if _is_deletion(patch):
            items.pop(item_key, None)
            continue
        existing = items.get(item_key, {})
        if name in _LISTS_OF_ONE_SOURCE and len(patch) > 1:
            existing = {field: value for field, value in existing.items() if field in patch}
        items[item_key] = merge(existing, patch, f"{path}[{index}]")
    return list(items.values())
