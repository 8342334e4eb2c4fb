"""Quantities and durations, against the readers in the Python client of Kubernetes."""

import contextlib
import math
from typing import Any

from kubernetes.utils import parse_duration, parse_quantity
from pydantic import TypeAdapter, ValidationError

from fuzz.targets import Target
from quartet_operator.spec import duration, quantity

_KINDS: list[Any] = [quantity.Quantity, quantity.Bytes, quantity.BytesOrZero]
_QUANTITIES: list[TypeAdapter[Any]] = [TypeAdapter(kind) for kind in _KINDS]
_DURATION = TypeAdapter(duration.Duration)


def check(data: bytes) -> None:
    text = data.decode(errors="replace")
    for kind in _QUANTITIES:
        with contextlib.suppress(ValidationError):
            value = kind.validate_python(text)
            expected = +parse_quantity(text)  # the sign rounds it to 28 digits, as any arithmetic does
            assert quantity.amount(value) == expected
            assert quantity.whole(value) == math.ceil(expected)
    with contextlib.suppress(ValidationError):
        seconds = duration.seconds(_DURATION.validate_python(text))
        assert seconds > 0
        with contextlib.suppress(ValueError):  # the client reads no more than four parts, of five digits each
            assert seconds == parse_duration(text).total_seconds()


TARGET = Target(check, lambda: [b"500m", b"2Gi", b"0.5", b"1.25k", b"0", b"3P", b"90s", b"1h0m30s"])
