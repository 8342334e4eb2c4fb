"""A request's bytes to plain values, within the limits."""

import asyncio
import codecs
import json
import sys
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from quartet_server.contract.eviction import size_text
from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.gateway.http.json_cost import JsonCost, json_cost
from quartet_server.wire.errors import ServingError

MAX_JSON_SEPARATORS = 500_000  # a value of two bytes takes fifty times that once it is parsed
MAX_FORM_FIELDS = 64

_SLICE_BYTES = 1 << 16


def measure_json(body: bytearray) -> JsonCost:
    """Returns what parsing the body will take, or raises a 400 if it has too many values. It is left as plain UTF-8."""
    _recode(body)
    cost = json_cost(body)
    if cost.separators > MAX_JSON_SEPARATORS:
        raise ServingError(400, f"The body has more than {MAX_JSON_SEPARATORS:,} commas and opening brackets.")
    return cost


def take_json(body: bytearray, max_depth: int = DEFAULT_LIMITS.json_depth) -> dict[str, Any]:
    """Returns the object in a body that has been measured. The body is emptied, so that it is not held twice."""
    too_deep = ServingError(400, f"The body is nested more than {max_depth} levels deep.")
    try:
        value = msgspec.json.decode(body)
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise _not_unicode() from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ServingError(400, f"The body is not valid JSON: {error}", code="invalid_json") from None
    body.clear()
    if not isinstance(value, dict):
        raise ServingError(400, "The body must be a JSON object.", code="invalid_json")
    if _depth(value) > max_depth:
        raise too_deep
    return value


async def take_form(headers: Headers, body: bytearray) -> dict[str, Any]:
    """Returns the fields in `body`, which is emptied. A file is bytes, and a field `name[]` is the list `name`.

    A form has no null, so clients send an empty field for it, which is left out.
    """
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ServingError(400, "The body must be multipart/form-data, with the recording as `file`.")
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
        if values != [""] or name.endswith("[]")
    }


class _FormParser(MultiPartParser):
    spool_max_size = sys.maxsize  # never to disk, which may be read-only


async def _slices(body: bytearray) -> AsyncGenerator[bytes, None]:
    while body:
        yield bytes(body[:_SLICE_BYTES])
        del body[:_SLICE_BYTES]
        await asyncio.sleep(0)  # the parser is Python, and other streams have tokens to send


def check_size(size: int, limit: int, remedy: str = "") -> None:
    """Raises a 413 if a request is too large."""
    if size > limit:
        raise ServingError(413, f"The request, with its files, is larger than the limit of {size_text(limit)}.{remedy}")


def _recode(body: bytearray) -> None:
    """Rewrites a body as UTF-8 with no byte order mark. Windows PowerShell writes UTF-16."""
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    encoding = json.detect_encoding(bytes(body[:4]))
    if encoding == "utf-8":
        return
    slices = (bytes(body[start : start + _SLICE_BYTES]) for start in range(0, len(body), _SLICE_BYTES))
    recoded = bytearray()
    try:
        for text in codecs.iterdecode(slices, encoding):
            recoded += text.encode()
    except UnicodeError:
        raise _not_unicode() from None
    body.clear()
    body += recoded


def _not_unicode() -> ServingError:
    return ServingError(400, "The body is not valid UTF-8.", code="invalid_json")


def _depth(value: dict[str, Any]) -> int:
    """Returns how deeply objects and lists are nested, going level by level so as not to recurse."""
    depth = 0
    containers: list[Any] = [value]
    while containers:
        depth += 1
        children = (child for item in containers for child in (item.values() if isinstance(item, dict) else item))
        containers = [child for child in children if isinstance(child, dict | list)]
    return depth
