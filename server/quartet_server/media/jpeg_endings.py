"""Endings for a JPEG that has none, by which to tell whether it lacks anything else.

Given an end mark, libjpeg makes up whatever pixels are missing, and Pillow does not pass its warning on. But a file
that has all of its scans, and gives the same pixels whatever data follow it, has every pixel.
"""

import re

from quartet_server.media.preparation import KeepGoing

END_MARK = b"\xff\xd9"

_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_SCAN = 0xDA
_RESTART_MARKS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_COEFFICIENTS = 64
# These leave out 0xFF, which would begin a marker. One of them alone may happen to decode as the end mark's zeros do.
_NOISES = [bytes((167 * index + first) % 255 for index in range(255)) for first in (0x5A, 0xA5, 0xEE)]


def has_every_scan(data: bytes, keep_going: KeepGoing) -> bool:
    """Tells whether a scan has begun for the last bit of each coefficient of each component."""
    missing: dict[int, set[int]] = {}
    is_progressive = False
    position = 0
    while segment := _SEGMENT.search(data, position):
        keep_going()
        kind = segment[0][1]
        position = segment.end() + int.from_bytes(data[segment.end() : segment.end() + 2])
        if position > len(data):
            return False
        body = data[segment.end() + 2 : position]
        if kind in _FRAMES:
            is_progressive = kind in _PROGRESSIVE_FRAMES
            missing = {component: set(range(_COEFFICIENTS)) for component in body[6::3]}
        elif kind == _SCAN and len(body) > 3:
            first, last, bits = body[-3:] if is_progressive else (0, _COEFFICIENTS - 1, 0)
            is_final = not bits & 0xF
            for component in body[1:-3:2]:
                if is_final and component in missing:
                    missing[component].difference_update(range(first, last + 1))
    return bool(missing) and not any(missing.values())


def noisy_endings(data: bytes) -> list[bytes]:
    """Returns endings that change the pixels if the file's last scan is unfinished.

    The file may stop just before a restart mark, which the decoder then skips ahead to. So that mark is in them too.
    """
    scan = data.rfind(bytes([0xFF, _SCAN]))
    places = [data.rfind(mark, scan) for mark in _RESTART_MARKS]
    next_restart = (places.index(max(places)) + 1) % len(places) if max(places) >= 0 else 0
    stuffing = b"\0" if data.endswith(b"\xff") else b""
    return [stuffing + noise + _RESTART_MARKS[next_restart] + noise + END_MARK for noise in _NOISES]
