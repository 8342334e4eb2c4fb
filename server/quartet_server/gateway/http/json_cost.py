"""The memory that a JSON body will take once it is parsed, told from its bytes."""

import re
from typing import NamedTuple

from quartet_server.gateway import pools

VALUE_BYTES = 160
"""The most that a list, an object or an item takes besides its text: `{"a":0}` is 7 bytes, and over 200 when parsed."""

_SLICE_BYTES = 1 << 16  # one long scan would keep the GIL from other streams
_ASTRAL_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
_ASTRAL_LEADS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")


class JsonCost(NamedTuple):
    """Upper bounds for one body."""

    separators: int
    """Its commas and opening brackets, those in strings included. Every value but the outermost follows one."""
    kept: int
    """The bytes of its parsed values."""
    passing: int
    """The bytes of the one more copy that a string has while it is unescaped, widened or decoded as a file."""


def json_cost(body: bytearray) -> JsonCost:
    """Reads a body in UTF-8.

    Python keeps a string at the width of its widest character, so one emoji makes a long text four times its size.
    Strings are told apart, or an emoji in a question would be charged to the photo beside it.
    """
    separators = 0
    kept = 0
    passing = 0
    length = 0  # of the string that runs on from the last slice
    width = 1
    start = 0
    while start < len(body):
        pools.stop_if_abandoned()
        piece = body[start : start + _SLICE_BYTES]
        if start + len(piece) < len(body):  # no escape is cut in two
            backslash = piece.find(b"\\", -4)
            piece = piece if backslash < 0 else piece[:backslash]
        start += len(piece)
        separators += sum(piece.count(separator) for separator in b",[{")
        head, quote, rest = piece.replace(b'\\"', b"__").partition(b'"')
        length += len(head)
        width = max(width, _width(head))
        if quote:
            middle, _, tail = rest.rpartition(b'"')
            kept += length * width + len(middle) * _width(middle)
            passing = max(passing, _passing(length, width))
            length = len(tail)
            width = _width(tail)
    kept += length * width + separators * VALUE_BYTES
    return JsonCost(separators, kept, max(passing, _passing(length, width)))


def _width(text: bytearray) -> int:
    """The most bytes a character that a string with this text needs."""
    has_escapes = b"\\" in text and b"\\u" in text  # one byte is found far faster than two
    if text.isascii() and not has_escapes:
        return 1
    return 4 if any(lead in text for lead in _ASTRAL_LEADS) or _ASTRAL_ESCAPE.search(text) else 2


def _passing(length: int, width: int) -> int:
    """A wide string is first unescaped, then decoded at a narrower width, and then copied to its own."""
    return length * (1 + width // 2)
