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

_SLICE = 1 << 16


async def read_body(request: Request, count: Callable[[int], None], limit: int) -> bytearray:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ServingError(415, "A compressed body is not supported. Send it without Content-Encoding.")
    check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        count(len(chunk))
        body += chunk
    return body


def take_json(body: bytearray, depth: int = DEFAULT_LIMITS.json_depth) -> dict[str, Any]:
    """The object in `body`, which is emptied so that a large request is not held twice."""
    slices = range(0, len(body), _SLICE)  # one long count would keep the interpreter's lock from other streams
    if sum(body.count(separator, at, at + _SLICE) for at in slices for separator in b",[{") > MAX_JSON_SEPARATORS:
        raise ServingError(400, f"The body has more than {MAX_JSON_SEPARATORS:,} commas and opening brackets.")
    too_deep = ServingError(400, f"The body is nested more than {depth} levels deep.")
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
    if _depth(value) > depth:
        raise too_deep
    return value


async def take_form(headers: Headers, body: bytearray) -> dict[str, Any]:
    """The fields in `body`, which is emptied. A file is bytes, and a field named `name[]` is the list `name`."""
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ServingError(400, "The body must be multipart/form-data, with the recording as `file`.")
    try:
        form = await _FormParser(headers, _slices(body), max_files=1, max_fields=MAX_FORM_FIELDS).parse()
    except MultiPartException as error:
        raise ServingError(400, f"The form cannot be read: {error.message}") from None
    lists: dict[str, list[str | bytes]] = {}
    for name, value in form.multi_items():
        lists.setdefault(name, []).append(value if isinstance(value, str) else await value.read())
    await form.close()
    return {
        name.removesuffix("[]"): values if name.endswith("[]") or len(values) > 1 else values[0]
        for name, values in lists.items()
    }


class _FormParser(MultiPartParser):
    spool_max_size = sys.maxsize  # never to disk, which may be read-only


async def _slices(body: bytearray) -> AsyncGenerator[bytes, None]:
    while body:
        yield bytes(body[:_SLICE])
        del body[:_SLICE]
        await asyncio.sleep(0)  # the parser is Python, and other streams have tokens to send


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ServingError(413, f"The request, with its files, is larger than the limit of {size_text(limit)}.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
