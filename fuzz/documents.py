"""Changes one value of a document. Nearly any change of a byte would stop at the syntax, and reach none of our code."""

import json
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

_ODD_NUMBERS = [0, 1, -1, 2**31, 2**63, 2**64 - 1, 10**400, 0.5, 1e-320, 1e308, math.inf, math.nan]
_ODD_TEXTS = ["", " ", "0", "-1", "9" * 5000, "²", "\0", "\n", "\ud800", "😀", "..", "/", "%", "{x}", "[", "data:,"]
_ODD_VALUES: list[object] = [*_ODD_NUMBERS, *_ODD_TEXTS, None, True, False, [], {}, [[]], [None], [{}], {"": None}]


class Codec(NamedTuple):
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]


JSON = Codec(json.loads, lambda document: json.dumps(document).encode())


def mutate(data: bytes, donor: bytes, codec: Codec, random: Random) -> bytes | None:
    """Removes or replaces one value, or adds one of `donor`'s. Returns None if no document can be made so."""
    try:
        document = codec.decode(data)
        container, key = random.choice(list(_places(document)))
        other, other_key = random.choice(list(_places(codec.decode(donor))))
        match random.choice(["remove", "odd value", "donor's value", "add"]):
            case "remove":
                del container[key]
            case "odd value":
                container[key] = random.choice(_ODD_VALUES)
            case "donor's value":
                container[key] = other[other_key]
            case "add" if isinstance(container, list):
                container.append(container[key])
            case "add":
                container[other_key] = other[other_key]
        return codec.encode(document)
    except Exception:  # the input is no document, or the format cannot hold the value
        return None


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields every container in a document, once with each of its keys or indices."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
