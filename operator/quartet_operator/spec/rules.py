"""Checks that a JSON schema cannot state. Each is written in CEL for the API server, and in Python for pydantic."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import CoreSchema, core_schema


class SpecError(Exception):
    """A resource that cannot be used. Each problem reads `field: reason`."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        super().__init__("; ".join(self.problems))


@dataclass(frozen=True)
class Rule:
    """A validation rule, which is put on a field with `Annotated`."""

    reason: str
    """The message for a value that breaks the rule."""
    cel: str
    """The check that the API server runs."""
    holds: Callable[[Any], bool]
    """The same check in Python."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        json_schema = handler(schema)
        rules = [*json_schema.get("x-kubernetes-validations", []), {"rule": self.cel, "message": self.reason}]
        return json_schema | {"x-kubernetes-validations": rules}

    def _check(self, value: object) -> object:
        if not self.holds(value):
            raise ValueError(self.reason)
        return value


def matching(pattern: str, reason: str) -> Rule:
    """The rule that a string matches a regex. A schema's own `pattern` would show the user the regex, not a reason."""
    return Rule(reason, f"self.matches(r'^({pattern})$')", lambda text: bool(re.fullmatch(pattern, text)))
