"""Reads the ModelDeployments of a manifest, or explains what is wrong with it, field by field."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from quartet_operator.spec.base import SchemaObject
from quartet_operator.spec.resource import GROUP, KIND, ModelDeployment
from quartet_operator.spec.rules import SpecError

_MIN_SIMILARITY = 0.75  # by difflib's measure, for a known field to be suggested in place of an unknown one


@dataclass(frozen=True)
class Manifest:
    """The documents of one YAML or JSON file."""

    deployments: list[ModelDeployment]
    other_kinds: list[str]
    """The kinds of the file's other documents, such as a PersistentVolumeClaim or a Secret."""


def read_manifest(content: bytes) -> Manifest:
    """Parses a file that has at least one ModelDeployment. Raises SpecError if it has none, or a bad one."""
    deployments = []
    other_kinds = []
    for document in _documents(content):
        kind = document.get("kind")
        # Any document of our API group is validated, so that a misspelt kind is an error and is not skipped.
        in_our_group = str(document.get("apiVersion")).startswith(GROUP)
        if isinstance(kind, str) and kind != KIND and not in_our_group:
            other_kinds.append(kind)
        else:
            deployments.append(validate(document))
    if not deployments:
        raise SpecError([f"kind: there is no {KIND} in the file"])
    return Manifest(deployments, other_kinds)


def validate(document: dict[str, Any]) -> ModelDeployment:
    """Checks one document as the API server would. Raises SpecError with all of its problems."""
    try:
        return ModelDeployment.model_validate(document)
    except ValidationError as error:
        raise SpecError(_problem(details) for details in error.errors()) from None


class _KubectlLoader(yaml.SafeLoader):
    """Reads values as kubectl does, and refuses a repeated key, whose first value would be lost."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f'the key "{key.value}" is repeated', problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number


_KubectlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_KubectlLoader.add_constructor("tag:yaml.org,2002:float", _KubectlLoader.construct_number)


def _documents(content: bytes) -> Iterator[dict[str, Any]]:
    for document in _parse(content):
        for item in _unwrap_list(document):
            if isinstance(item, dict):
                yield item
            elif item is not None:
                raise SpecError(["each document must be a mapping with apiVersion, kind, metadata and spec"])


def _unwrap_list(document: Any) -> list[Any]:
    """The items of a `kind: List`, which is what `kubectl get -o yaml` prints. Any other document is its only item."""
    if isinstance(document, dict) and document.get("kind") == "List" and isinstance(document.get("items"), list):
        return list(document["items"])
    return [document]


def _parse(content: bytes) -> list[Any]:
    try:
        text = content.decode(json.detect_encoding(content))
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, and has none inside its strings
        return list(yaml.load_all(text, _KubectlLoader))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError([f"line {line}: this is not UTF-8 text; save the file as UTF-8"]) from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise SpecError([f"{where}{error.problem}{_whitespace_hint(text, str(error.problem))}"]) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SpecError([f"this is not YAML: {str(error).splitlines()[0]}"]) from None


def _whitespace_hint(text: str, problem: str) -> str:
    """Names the likely cause of a syntax error if that cannot be seen in an editor."""
    if r"'\t'" in problem:
        return "; indent with spaces"
    for number, line in enumerate(text.split("\n"), start=1):
        if "\N{NO-BREAK SPACE}" in line:
            return f"; line {number} has a no-break space, as text that was copied from a web page may"
    return ""


def _problem(details: ErrorDetails) -> str:
    """One of pydantic's errors as `field: reason`, with the field's path written as in the manifest."""
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"]).lstrip(".")
    match details["type"]:
        case "extra_forbidden":
            reason = _unknown_field_reason(str(details["loc"][-1]))
        case "missing":
            reason = "required"
        case "model_type" | "dict_type":
            reason = "must be a mapping"
        case _:
            reason = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{field}: {reason}"


def _unknown_field_reason(key: str) -> str:
    known_names = _field_names(SchemaObject)
    if key in known_names:  # it belongs to another object
        return "unknown field here"
    similar = difflib.get_close_matches(key, known_names, n=1, cutoff=_MIN_SIMILARITY)
    return f"unknown field; did you mean {similar[0]}?" if similar else "unknown field"


def _field_names(schema_class: type[SchemaObject]) -> set[str]:
    """The names, in camel case, of the fields of this class and of all its subclasses."""
    names = {to_camel(name) for name in schema_class.model_fields}
    for subclass in schema_class.__subclasses__():
        names |= _field_names(subclass)
    return names
