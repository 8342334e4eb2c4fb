"""Builds the CustomResourceDefinition from the pydantic classes."""

from typing import Any

from pydantic import BaseModel

from quartet_operator.spec.models import LOCAL_ONLY
from quartet_operator.spec.resource import GROUP, KIND, NAME_RULES, PLURAL, VERSION, Spec
from quartet_operator.spec.status import Status

Schema = dict[str, Any]


def definition() -> dict[str, Any]:
    """The whole CustomResourceDefinition, as it is applied to a cluster."""
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},  # deleting it would delete every user's resource
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["qmd"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": _printer_columns(),
                    "schema": {"openAPIV3Schema": resource_schema()},
                }
            ],
        },
    }


def resource_schema() -> Schema:
    """The OpenAPI schema of a whole ModelDeployment."""
    spec = structural_schema(Spec)
    # pydantic does not have this rule, since `quartet serve` validates with the same classes and takes file://.
    model = spec["properties"]["models"]["items"]["properties"]
    for uri in (model["uri"], model["adapters"]["items"]["properties"]["uri"]):
        uri["x-kubernetes-validations"].append({"rule": "!self.startsWith('file://')", "message": LOCAL_ONLY})
    return {
        "description": "A ModelDeployment serves multimodal models behind one OpenAI-compatible Service.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": structural_schema(Status),
        },
        # Only a rule at the root can see the name.
        "x-kubernetes-validations": [
            {"rule": rule.cel.replace("self", "self.metadata.name"), "message": f"metadata.name: {rule.reason}"}
            for rule in NAME_RULES
        ],
    }


def structural_schema(model: type[BaseModel]) -> Schema:
    """The model's JSON schema as Kubernetes wants it: no references, no nulls, and a type on every node."""
    root = model.model_json_schema(by_alias=True)
    definitions = root.pop("$defs")

    def convert(node: Schema) -> Schema:
        node = dict(node)
        if {"type": "null"} in node.get("anyOf", []):  # pydantic's form of `X | None`
            [not_null] = [option for option in node.pop("anyOf") if option != {"type": "null"}]
            node = not_null | node
        if "$ref" in node:
            class_name = node.pop("$ref").rpartition("/")[2]
            node = definitions[class_name] | node
        node.pop("title", None)
        if node.get("default") is None or node.get("type") == "object":
            node.pop("default", None)  # an object's defaults are those of its fields
        if "description" in node:
            node["description"] = " ".join(node["description"].split())
        if "properties" in node:
            node["properties"] = {name: convert(field) for name, field in node["properties"].items()}
        if "items" in node:
            node["items"] = convert(node["items"])
        match node.pop("additionalProperties", None):
            case True:
                node["x-kubernetes-preserve-unknown-fields"] = True
            case dict() as values:
                node["additionalProperties"] = convert(values)
        return node

    return convert(root)


def _printer_columns() -> list[dict[str, Any]]:
    """The columns of `kubectl get`. Those with a priority show only with `-o wide`."""
    return [
        _column("Ready", _condition_path("Ready", "status")),
        _column("Pods", ".status.readyPods"),
        _column("Models", ".status.readyModels"),
        _column("Status", _condition_path("Ready", "reason")),
        _column("Degraded", _condition_path("Degraded", "status")),
        _column("Resident", ".status.residentModels"),
        _column("Age", ".metadata.creationTimestamp") | {"type": "date"},
        _column("URL", ".status.url") | {"priority": 1},
        _column("Message", _condition_path("Degraded", "message")) | {"priority": 1},
    ]


def _condition_path(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _column(name: str, path: str) -> dict[str, Any]:
    return {"name": name, "type": "string", "jsonPath": path}
