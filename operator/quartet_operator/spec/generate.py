"""The files that are generated from the spec. `make generate` writes them, and a test fails when one is stale."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from quartet_operator.spec.base import INT32_MAX, INT32_MIN
from quartet_operator.spec.crd import Schema, definition, resource_schema
from quartet_operator.spec.resource import API_VERSION, GROUP, KIND, NAME_RULES, PLURAL

_GENERATED_NOTE = "Generated from operator/quartet_operator/spec by `make generate`."
_FIELDS_WITH_A_SECTION = ("models", "visual", "audio", "prefill", "decode", "gateway", "hub", "podTemplate")


def generated_files() -> dict[Path, str]:
    """The content of each generated file, by its path in the repository."""
    crd = json.loads(json.dumps(definition()))  # the trip through JSON copies shared nodes, which YAML would alias
    crd_text = f"# {_GENERATED_NOTE}\n" + yaml.safe_dump(crd, width=116)
    return {
        Path(f"crds/{GROUP}_{PLURAL}.yaml"): crd_text,
        # The chart has the CRD as a template, since Helm never upgrades what is in a chart's crds/ folder.
        Path("charts/quartet/templates/crd.yaml"): "{{- if .Values.crd.install }}\n" + crd_text + "{{- end }}\n",
        Path("docs/resource.md"): _reference_page(resource_schema()),
    }


def _reference_page(schema: Schema) -> str:
    name_rules = "".join(f"- `metadata.name` {rule.reason}.\n" for rule in NAME_RULES)
    sections = "".join(f"\n## {title}\n\n{body}" for title, body in _sections(schema).items())
    return (
        f"<!-- {_GENERATED_NOTE} -->\n# The {KIND} resource\n\n"
        f"`apiVersion: {API_VERSION}`, `kind: {KIND}`, short name `qmd`. Only `spec.models[].uri` is required.\n"
        "`kubectl explain modeldeployment.spec` shows the same text, and [examples/](../examples) has whole files.\n\n"
        f"{name_rules}{sections}"
    )


def _sections(schema: Schema) -> dict[str, str]:
    """The Markdown of each section of the reference, by its title."""
    spec = schema["properties"]["spec"]["properties"]
    status = schema["properties"]["status"]["properties"]
    shared = spec["prefill"]["properties"]  # prefill has exactly the fields that all roles have

    def table_of_extra_fields(role: str) -> str:
        return _table({name: field for name, field in spec[role]["properties"].items() if name not in shared})

    resources = shared["resources"]
    role_rules = _rules(resources, resources["properties"]["limits"], shared["autoscaling"], spec["prefill"])
    roles = _table(shared, collapsed=["podTemplate"])
    roles += "\nA bare `visual:` counts as left out; `visual: {}` does not.\n" + role_rules
    gateway = _table(spec["gateway"]["properties"], collapsed=["podTemplate", "resources"])
    gateway += _rules(spec["gateway"]["properties"]["autoscaling"], spec["gateway"])
    pod_template = _table(spec["podTemplate"]["properties"])
    pod_template += "\nSee [Changing the pods](kubernetes.md#changing-the-pods).\n"
    return {
        "`spec`": _table(spec, collapsed=_FIELDS_WITH_A_SECTION),
        "`spec.models[]`": _table(spec["models"]["items"]["properties"]) + _rules(spec["models"]),
        "`spec.visual`, `spec.audio`, `spec.prefill`, `spec.decode`": roles,
        "Also in `spec.visual` and `spec.audio`": table_of_extra_fields("visual"),
        "Also in `spec.decode`": table_of_extra_fields("decode"),
        "`spec.gateway`": gateway,
        "`spec.hub`": _table(spec["hub"]["properties"]),
        "`podTemplate`": pod_template,
        "`status`": _table(status) + "\nSee [Status](kubernetes.md#status) for the reasons.\n",
    }


def _table(fields: dict[str, Schema], collapsed: Collection[str] = ()) -> str:
    """A table of these fields and of the fields inside them, except inside those that are `collapsed`."""
    return "| Field | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(_rows("", fields, collapsed))


def _rows(prefix: str, fields: dict[str, Schema], collapsed: Collection[str]) -> Iterator[str]:
    for name, field in fields.items():
        yield f"| `{prefix}{name}` | {_type_text(field)} | {_default_text(field)} | {field['description']} |\n"
        if name in collapsed:
            continue
        if "items" in field:
            yield from _rows(f"{prefix}{name}[].", field["items"].get("properties", {}), collapsed)
        else:
            yield from _rows(f"{prefix}{name}.", field.get("properties", {}), collapsed)


def _default_text(field: Schema) -> str:
    if "default" not in field:
        return ""
    value = json.dumps(field["default"]).strip('"')
    return f"`{value}`"


def _type_text(field: Schema) -> str:
    """A field's type with its bounds. The bounds of a 32-bit integer go without saying."""
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("x-kubernetes-int-or-string"):
        return "quantity"
    if "additionalProperties" in field:
        return f"map to {_type_text(field['additionalProperties'])}"
    if "maxItems" in field:
        return f"list of {field.get('minItems', 0)} to {field['maxItems']}"
    if field.get("minimum", INT32_MIN) > INT32_MIN:
        upper_bound = f" to {field['maximum']}" if field["maximum"] < INT32_MAX else ""
        return f"{field['type']} from {field['minimum']}{upper_bound}"
    return "list" if field["type"] == "array" else str(field["type"])


def _rules(*fields: Schema) -> str:
    messages = [rule["message"] for field in fields for rule in field["x-kubernetes-validations"]]
    bullets = "".join(f'- "{message}"\n' for message in messages)
    return f"\nA resource that fits this table can still be refused, with one of these messages:\n\n{bullets}"


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
