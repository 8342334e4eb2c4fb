"""Checks that a JSON schema cannot state, each written for both of its judges: the API server and pydantic."""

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
    """An annotation for a field. `cel` and `holds` say the same thing."""

    reason: str
    cel: str
    holds: Callable[[Any], bool]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        described = handler(schema)
        rules = [*described.get("x-kubernetes-validations", []), {"rule": self.cel, "message": self.reason}]
        return described | {"x-kubernetes-validations": rules}

    def _check(self, value: object) -> object:
        if not self.holds(value):
            raise ValueError(self.reason)
        return value


def matching(pattern: str, reason: str) -> Rule:
    """A rule, not a schema `pattern`, so that the user reads the reason instead of the expression."""
    return Rule(reason, f"self.matches(r'^({pattern})$')", lambda text: bool(re.fullmatch(pattern, text)))
