"""The files that are generated from the spec. `make generate` writes them, and a test fails when one is stale."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from quartet_operator.spec.crd import Schema, definition
from quartet_operator.spec.resource import API_VERSION, GROUP, KIND, NAME_RULES, PLURAL

_NOTICE = "Generated from operator/quartet_operator/spec by `make generate`."


def generated_files() -> dict[Path, str]:
    """By their paths in the repository."""
    crd = definition()
    text = f"# {_NOTICE}\n" + yaml.safe_dump(json.loads(json.dumps(crd)), width=116)  # JSON undoes shared nodes
    return {
        Path(f"crds/{GROUP}_{PLURAL}.yaml"): text,
        # A template, since Helm never upgrades what is in a chart's crds/ folder.
        Path("charts/quartet/templates/crd.yaml"): "{{- if .Values.crd.install }}\n" + text + "{{- end }}\n",
        Path("docs/resource.md"): _reference(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]),
    }


def _reference(schemas: dict[str, Schema]) -> str:
    spec = schemas["spec"]["properties"]
    own_section = {name: spec[name] for name in ("models", "visual", "audio", "prefill", "decode", "gateway", "hub")}
    role = spec["prefill"]["properties"]

    def own(name: str) -> str:
        return _table({key: it for key, it in spec[name]["properties"].items() if key not in role}, closed=())

    sections = {
        "`spec`": _table(spec, closed=(*own_section, "podTemplate")),
        "`spec.models[]`": _table(spec["models"]["items"]["properties"], closed=()) + _rules(spec["models"]),
        "`spec.visual`, `spec.audio`, `spec.prefill`, `spec.decode`": _table(role, closed=("podTemplate",))
        + "\nA bare `visual:` counts as left out; `visual: {}` does not.\n"
        + _rules(role["resources"], role["resources"]["properties"]["limits"], role["autoscaling"], spec["prefill"]),
        "Also in `spec.visual` and `spec.audio`": own("visual"),
        "Also in `spec.decode`": own("decode"),
        "`spec.gateway`": _table(spec["gateway"]["properties"], closed=("podTemplate", "resources")),
        "`spec.hub`": _table(spec["hub"]["properties"], closed=()),
        "`podTemplate`": _table(spec["podTemplate"]["properties"], closed=())
        + "\nSee [Changing the pods](kubernetes.md#changing-the-pods).\n",
        "`status`": _table(schemas["status"]["properties"], closed=())
        + "\nSee [Status](kubernetes.md#status) for the reasons.\n",
    }
    return (
        f"<!-- {_NOTICE} -->\n# The {KIND} resource\n\n"
        f"`apiVersion: {API_VERSION}`, `kind: {KIND}`, short name `qmd`. Only `spec.models[].uri` is required.\n"
        "`kubectl explain modeldeployment.spec` shows the same text, and [examples/](../examples) has whole files.\n\n"
        + "".join(f"- `metadata.name` {rule.reason}.\n" for rule in NAME_RULES)
        + "".join(f"\n## {title}\n\n{body}" for title, body in sections.items())
    )


def _table(fields: dict[str, Schema], closed: tuple[str, ...]) -> str:
    return "| Field | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(_rows("", fields, closed))


def _rows(prefix: str, fields: dict[str, Schema], closed: tuple[str, ...]) -> Iterator[str]:
    for name, field in fields.items():
        default = "`" + json.dumps(field["default"]).strip('"') + "`" if "default" in field else ""
        yield f"| `{prefix}{name}` | {_type(field)} | {default} | {field['description']} |\n"
        if name not in closed:
            path = f"{prefix}{name}[]." if "items" in field else f"{prefix}{name}."
            yield from _rows(path, field.get("items", field).get("properties", {}), closed)


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("x-kubernetes-int-or-string"):
        return "quantity"
    if "additionalProperties" in field:
        return f"map to {_type(field['additionalProperties'])}"
    if "maxItems" in field:
        return f"list of {field.get('minItems', 0)} to {field['maxItems']}"
    if field.get("minimum", -(2**31)) > -(2**31):
        return f"{field['type']} from {field['minimum']}" + (
            f" to {field['maximum']}" if field["maximum"] < 2**31 - 1 else ""
        )
    return {"array": "list"}.get(field["type"]) or str(field["type"])


def _rules(*fields: Schema) -> str:
    messages = [rule["message"] for field in fields for rule in field["x-kubernetes-validations"]]
    return "\nRefusals that the table does not show:\n\n" + "".join(f'- "{message}"\n' for message in messages)


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
