"""The files that a JSON body carries, as base64 or as data URLs. Their stated types are not trusted."""

import binascii
import io
import re
from urllib.parse import unquote_to_bytes

_SLICE = 1 << 20  # decoding holds the interpreter's lock, and lets go of it only between slices
_DATA_URL = re.compile(r"\s{0,16}data:(?P<type>(?:[^,\"]|\"[^\"]{0,256}\"){0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_data_url(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise ValueError("this is not a data URL, such as data:image/jpeg;base64,..., nor an http or https one")
    if "base64" in (parameter.strip() for parameter in header["type"].lower().split(";")):
        return _base64(url, header.end())
    if len(url) > _SLICE:
        raise ValueError("a data URL of this size must be base64, and say so with ;base64 before its comma")
    return unquote_to_bytes(url[header.end() :])


def from_base64(text: str) -> bytes:
    """Browsers' FileReader gives a data URL, which clients often pass on whole."""
    return from_data_url(text) if _DATA_URL.match(text) else _base64(text, 0)


def _base64(text: str, start: int) -> bytes:
    """Either alphabet, with or without line breaks and padding. Any other character is an error, and is not skipped."""
    file, rest = io.BytesIO(), b""
    try:
        for at in range(start, len(text), _SLICE):
            rest += text[at : at + _SLICE].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
            whole = max(len(rest.rstrip(b"=")) - 1, 0) // 4 * 4  # the last group waits: only it may be padded
            file.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole : whole + 8]
        rest = rest.rstrip(b"=")
        file.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise ValueError("the file is not valid base64") from None
    return file.getvalue()
