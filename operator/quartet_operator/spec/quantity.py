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


def _int_or_string(pattern: str, minimum: int, reason: str) -> tuple[PlainValidator, WithJsonSchema]:
    """The annotations of a field that takes an integer of at least `minimum`, or a string that matches `pattern`."""

    def check(value: Any) -> Any:
        if type(value) is int and value >= minimum:  # `isinstance` would let a bool through
            return value
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        raise ValueError(reason)

    schema = {"x-kubernetes-int-or-string": True, "pattern": f"^{pattern}$", "minimum": minimum}
    return PlainValidator(check), WithJsonSchema(schema)


_ANY_QUANTITY = _int_or_string(
    r"[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?", 0, 'must be a whole number, or a quantity such as 500m, "1.5" or 2Gi'
)
_POSITIVE_SIZE = _int_or_string(
    r"([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?", 1, "must be a size above zero, such as 512Mi"
)
_SIZE_OR_ZERO = _int_or_string(r"[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?", 0, "must be 0, or a size such as 512Mi")

Quantity = Annotated[int | str, *_ANY_QUANTITY]
Bytes = Annotated[int | str, *_POSITIVE_SIZE]
BytesOrZero = Annotated[int | str, *_SIZE_OR_ZERO]
