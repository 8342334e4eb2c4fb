"""A request's bytes to plain values, within the limits."""

import asyncio
import codecs
import json
import sys
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from quartet_server.contract.eviction import size_text
from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.wire.errors import ServingError

MAX_JSON_SEPARATORS = 500_000  # a value of two bytes takes fifty times that once it is parsed
MAX_FORM_FIELDS = 64

_SLICE_BYTES = 1 << 16


async def read_body(request: Request, count_bytes: Callable[[int], None], limit: int) -> bytearray:
    """Reads a whole body. One that announces more than `limit` bytes is refused unread."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ServingError(415, "A compressed body is not supported. Send it without Content-Encoding.")
    check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        count_bytes(len(chunk))
        body += chunk
    return body


def take_json(body: bytearray, max_depth: int = DEFAULT_LIMITS.json_depth) -> dict[str, Any]:
    """Returns the object in `body`, which is emptied so that a large request is not held twice."""
    if _count_separators(body) > MAX_JSON_SEPARATORS:
        raise ServingError(400, f"The body has more than {MAX_JSON_SEPARATORS:,} commas and opening brackets.")
    too_deep = ServingError(400, f"The body is nested more than {max_depth} levels deep.")
    try:
        if body.startswith(codecs.BOM_UTF8):
            del body[: len(codecs.BOM_UTF8)]
        encoding = json.detect_encoding(bytes(body[:4]))  # Windows PowerShell writes UTF-16
        value = msgspec.json.decode(body if encoding == "utf-8" else body.decode(encoding))
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise ServingError(400, "The body is not valid UTF-8.", code="invalid_json") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ServingError(400, f"The body is not valid JSON: {error}", code="invalid_json") from None
    body.clear()
    if not isinstance(value, dict):
        raise ServingError(400, "The body must be a JSON object.", code="invalid_json")
    if _depth(value) > max_depth:
        raise too_deep
    return value


async def take_form(headers: Headers, body: bytearray, contents: str) -> dict[str, Any]:
    """Returns the fields in `body`, which is emptied. A file is bytes, and a field `name[]` is the list `name`.

    `contents` says what the form should hold, for the error if the body is no form.
    """
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ServingError(400, f"The body must be multipart/form-data, with {contents}.")
    try:
        form = await _FormParser(headers, _slices(body), max_files=1, max_fields=MAX_FORM_FIELDS).parse()
    except MultiPartException as error:
        raise ServingError(400, f"The form cannot be read: {error.message}") from None
    values_by_name: dict[str, list[str | bytes]] = {}
    for name, value in form.multi_items():
        values_by_name.setdefault(name, []).append(value if isinstance(value, str) else await value.read())
    await form.close()
    return {
        name.removesuffix("[]"): values if name.endswith("[]") or len(values) > 1 else values[0]
        for name, values in values_by_name.items()
    }


class _FormParser(MultiPartParser):
    spool_max_size = sys.maxsize  # never to disk, which may be read-only


async def _slices(body: bytearray) -> AsyncGenerator[bytes, None]:
    while body:
        yield bytes(body[:_SLICE_BYTES])
        del body[:_SLICE_BYTES]
        await asyncio.sleep(0)  # the parser is Python, and other streams have tokens to send


def check_size(size: int, limit: int) -> None:
    """Raises a 413 if a request is too large."""
    if size > limit:
        raise ServingError(413, f"The request, with its files, is larger than the limit of {size_text(limit)}.")


def _count_separators(body: bytearray) -> int:
    """Counts commas and opening brackets in slices, since one long count would keep the GIL from other streams."""
    starts = range(0, len(body), _SLICE_BYTES)
    return sum(body.count(separator, start, start + _SLICE_BYTES) for start in starts for separator in b",[{")


def _depth(value: dict[str, Any]) -> int:
    """Returns how deeply objects and lists are nested, going level by level so as not to recurse."""
    depth = 0
    containers: list[Any] = [value]
    while containers:
        depth += 1
        children = (child for item in containers for child in (item.values() if isinstance(item, dict) else item))
        containers = [child for child in children if isinstance(child, dict | list)]
    return depth
