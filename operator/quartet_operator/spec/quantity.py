"""Kubernetes quantities, such as `500m` and `2Gi`."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

_UNITS = {"": Decimal(1), "m": Decimal("0.001")}
_UNITS |= {unit: Decimal(1000**power) for power, unit in enumerate("kMGTP", 1)}
_UNITS |= {f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTP", 1)}


def amount(quantity: int | str) -> Decimal:
    """The exact value of a quantity that has been validated."""
    text = str(quantity)
    number = text.rstrip("".join(_UNITS))
    unit = text.removeprefix(number)
    return Decimal(number) * _UNITS[unit]


def whole(quantity: int | str) -> int:
    """The value of a quantity, rounded up to a whole number as the Downward API does."""
    return math.ceil(amount(quantity))


def _int_or_string(
    pattern: str, minimum: int, reason: str, **more_schema: Any
) -> tuple[PlainValidator, WithJsonSchema]:
    """The annotations of a field that takes an integer of at least `minimum`, or a string that matches `pattern`."""

    def check(value: Any) -> Any:
        if type(value) is int and value >= minimum:  # `isinstance` would let a bool through
            return value
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        raise ValueError(reason)

    schema = {"x-kubernetes-int-or-string": True, "pattern": f"^{pattern}$", "minimum": minimum}
    return PlainValidator(check), WithJsonSchema(schema | more_schema)


_FRACTION_ADVICE = "write a fraction in quotes or with a unit, as '0.5' or 500m"

_ANY_QUANTITY = _int_or_string(
    r"[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?",
    0,
    f"must be a whole number, or a quantity such as 500m or 2Gi; {_FRACTION_ADVICE}",
    # No CRD can take `cpu: 0.5` in a field that its rules read, and a value of the wrong type never reaches a rule. The
    # API server does list an enum's values, so this one holds the advice. Strings and integers pass the other branch.
    anyOf=[{"enum": [_FRACTION_ADVICE]}, {"multipleOf": 1}],
)
_POSITIVE_SIZE = _int_or_string(
    r"([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?", 1, "must be a size above zero, such as 512Mi"
)
_SIZE_OR_ZERO = _int_or_string(r"[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?", 0, "must be 0, or a size such as 512Mi")

Quantity = Annotated[int | str, *_ANY_QUANTITY]
Bytes = Annotated[int | str, *_POSITIVE_SIZE]
BytesOrZero = Annotated[int | str, *_SIZE_OR_ZERO]
