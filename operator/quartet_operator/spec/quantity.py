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
    text = str(quantity)
    number = text.rstrip("".join(_UNITS))
    return Decimal(number) * _UNITS[text[len(number) :]]


def whole(quantity: int | str) -> int:
    """Rounded up, as the Downward API does."""
    return math.ceil(amount(quantity))


def _accepting(pattern: str, minimum: int, reason: str) -> tuple[PlainValidator, WithJsonSchema]:
    def check(value: Any) -> Any:
        if (type(value) is int and value >= minimum) or (isinstance(value, str) and re.fullmatch(pattern, value)):
            return value
        raise ValueError(reason)

    schema = {"x-kubernetes-int-or-string": True, "pattern": f"^{pattern}$", "minimum": minimum}
    return PlainValidator(check), WithJsonSchema(schema)


_ANY = _accepting(
    r"[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?", 0, 'must be a whole number, or a quantity such as 500m, "1.5" or 2Gi'
)
_BYTES = _accepting(
    r"([1-9][0-9]*(\.[0-9]+)?|0\.0*[1-9][0-9]*)([kMGTP]|[KMGTP]i)?", 1, "must be a size above zero, such as 512Mi"
)

_ROOM = _accepting(r"[0-9]+(\.[0-9]+)?([kMGTP]|[KMGTP]i)?", 0, "must be 0, or a size such as 512Mi")

Quantity = Annotated[int | str, *_ANY]
Bytes = Annotated[int | str, *_BYTES]
BytesOrZero = Annotated[int | str, *_ROOM]
