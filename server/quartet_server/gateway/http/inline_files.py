"""The files that a JSON body carries, as base64 or as data URLs. Their stated types are not trusted."""

import binascii
import io
import re
from urllib.parse import unquote_to_bytes

from quartet_server.gateway import pools

_SLICE_CHARACTERS = 1 << 20  # decoding holds the GIL, and lets go of it only between slices
_DATA_URL = re.compile(r"\s{0,16}data:(?P<type>(?:[^,\"]|\"[^\"]{0,256}\"){0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_data_url(url: str) -> bytes:
    """Returns the file in a data URL, or raises `ValueError`."""
    header = _DATA_URL.match(url)
    if not header:
        raise ValueError("this is not a data URL, such as data:image/jpeg;base64,..., nor an http or https one")
    if "base64" in (parameter.strip() for parameter in header["type"].lower().split(";")):
        return _decode_base64(url, header.end())
    if len(url) > _SLICE_CHARACTERS:
        raise ValueError("a data URL of this size must be base64, and say so with ;base64 before its comma")
    return unquote_to_bytes(url[header.end() :])


def from_base64(text: str) -> bytes:
    """Decodes base64 or a data URL, which is what browsers' FileReader gives and clients often pass on whole."""
    return from_data_url(text) if _DATA_URL.match(text) else _decode_base64(text, 0)


def _decode_base64(text: str, start: int) -> bytes:
    """Takes either alphabet, with or without line breaks and padding. Any other character is an error."""
    file = io.BytesIO()
    rest = b""
    try:
        for offset in range(start, len(text), _SLICE_CHARACTERS):
            pools.stop_if_abandoned()
            rest += text[offset : offset + _SLICE_CHARACTERS].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
            whole = max(len(rest.rstrip(b"=")) - 1, 0) // 4 * 4  # the last group waits: only it may be padded
            file.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole : whole + 8]  # the last group, and as much padding as could matter
        rest = rest.rstrip(b"=")
        file.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise ValueError("the file is not valid base64") from None
    return file.getvalue()
