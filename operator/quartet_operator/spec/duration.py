"""Durations as Kubernetes writes them, such as `90s` and `1m30s`."""

import re
from typing import Annotated

from pydantic import Field

from quartet_operator.spec.rules import matching

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}

Duration = Annotated[
    str,
    Field(max_length=20),
    matching("([0-9]+[hms])*[1-9][0-9]*[hms]([0-9]+[hms])*", "must be a duration above zero, such as 90s or 1m30s"),
]


def seconds(duration: str) -> int:
    """The length in seconds of a duration that has been validated."""
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall("([0-9]+)([hms])", duration))
