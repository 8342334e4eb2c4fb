"""How long a chain of references a JSON Schema has. A compiler recurses once for each link."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from quartet_server.gateway.text.conversation import Schema

_DEFINITIONS = ("$defs", "definitions")


@dataclass
class _Visit:
    """A part of the schema whose references are being followed."""

    part: Any
    targets: Iterator[Any]
    depth: int = 0
    """The longest chain from it that has been found so far."""


def reference_depth(schema: Schema) -> int:
    """Returns the most `$ref`s that lead from one to the next. One that leads back into its own chain ends it."""
    depths: dict[int, int] = {id(schema): 0}  # by the part's identity, and 0 for a part that is on the current chain
    chain = [_Visit(schema, _targets(schema, schema))]
    while True:
        visit = chain[-1]
        for target in visit.targets:
            if id(target) not in depths:
                depths[id(target)] = 0
                chain.append(_Visit(target, _targets(target, schema)))
                break
            visit.depth = max(visit.depth, depths[id(target)] + 1)
        else:
            chain.pop()
            if not chain:
                return visit.depth
            depths[id(visit.part)] = visit.depth
            chain[-1].depth = max(chain[-1].depth, visit.depth + 1)


def _targets(part: Any, schema: Schema) -> Iterator[Any]:
    """Yields what each reference in a part points to. A definition counts only once something refers to it."""
    unread = [part]
    while unread:
        value = unread.pop()
        if isinstance(value, list):
            unread += value
        elif isinstance(value, dict):
            unread += [item for key, item in value.items() if key not in _DEFINITIONS]
            reference = value.get("$ref")
            if isinstance(reference, str):
                yield _resolve(reference, schema)


def _resolve(reference: str, schema: Schema) -> Any:
    """Follows the JSON Pointer after a reference's `#`. Whether the reference is valid is left to the compiler."""
    value: Any = schema
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        try:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return value
