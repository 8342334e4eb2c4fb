"""From the bytes of a manifest to ModelDeployments, or to problems that name their field."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from quartet_operator.spec.resource import GROUP, KIND, Fields, ModelDeployment
from quartet_operator.spec.rules import SpecError


@dataclass(frozen=True)
class Manifest:
    deployments: list[ModelDeployment]
    other_kinds: list[str]
    """Of the documents beside them, such as a claim or a Secret."""


def read_manifest(content: bytes) -> Manifest:
    deployments, other_kinds = [], []
    for document in _documents(content):
        kind = document.get("kind")
        if isinstance(kind, str) and kind != KIND and not str(document.get("apiVersion")).startswith(GROUP):
            other_kinds.append(kind)
        else:
            deployments.append(validate(document))
    if not deployments:
        raise SpecError([f"kind: there is no {KIND} in the file"])
    return Manifest(deployments, other_kinds)


def validate(document: dict[str, Any]) -> ModelDeployment:
    try:
        return ModelDeployment.model_validate(document)
    except ValidationError as error:
        raise SpecError(_problem(details) for details in error.errors()) from None


class _Loader(yaml.SafeLoader):
    """Reads values as kubectl does, and refuses a repeated key, whose first value would be lost."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'the key "{key.value}" is repeated', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def _documents(content: bytes) -> Iterator[dict[str, Any]]:
    for document in _parse(content):
        listed = isinstance(document, dict) and document.get("kind") == "List"  # what `kubectl get -o yaml` prints
        for item in document["items"] if listed and isinstance(document.get("items"), list) else [document]:
            if isinstance(item, dict):
                yield item
            elif item is not None:
                raise SpecError(["each document must be a mapping with apiVersion, kind, metadata and spec"])


def _parse(content: bytes) -> list[Any]:
    try:
        text = content.decode(json.detect_encoding(content))
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, and has none inside its strings
        return list(yaml.load_all(text, _Loader))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError([f"line {line}: this is not UTF-8 text; save the file as UTF-8"]) from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if r"'\t'" in str(error.problem) else ""
        raise SpecError([f"{where}{error.problem}{hint}"]) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SpecError([f"this is not YAML: {str(error).splitlines()[0]}"]) from None


def _problem(details: ErrorDetails) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"]).lstrip(".")
    match details["type"]:
        case "extra_forbidden":
            key = str(details["loc"][-1])
            close = [name for name in difflib.get_close_matches(key, _field_names(Fields), 1, 0.75) if name != key]
            elsewhere = key in _field_names(Fields)
            reason = "unknown field" + (f"; did you mean {close[0]}?" if close else " here" if elsewhere else "")
        case "missing":
            reason = "required"
        case "model_type" | "dict_type":
            reason = "must be a mapping"
        case _:
            reason = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{field}: {reason}"


def _field_names(model: type[Fields]) -> set[str]:
    return {to_camel(name) for name in model.model_fields}.union(*map(_field_names, model.__subclasses__()))
