"""Reading what workers and gateways say of themselves, and passing orders to workers."""

from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel

from quartet_server.contract.report import MEMORY_PATH, MemoryOrder, MemoryResult

M = TypeVar("M", bound=BaseModel)

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_ORDER_TIMEOUT = aiohttp.ClientTimeout(total=8)  # a pod waits 5 s for a release


async def read_report(session: aiohttp.ClientSession, url: str, kind: type[M], token: str) -> M | None:
    """None if the pod does not answer."""
    try:
        async with session.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=_TIMEOUT) as response:
            response.raise_for_status()
            return kind.model_validate_json(await response.read())
    except (aiohttp.ClientError, OSError, ValueError):
        return None


async def send_order(session: aiohttp.ClientSession, url: str, order: MemoryOrder, token: str) -> MemoryResult | None:
    """None if the pod does not answer."""
    options: dict[str, Any] = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": _ORDER_TIMEOUT}
    try:
        async with session.post(
            url + MEMORY_PATH, json=order.model_dump(), raise_for_status=True, **options
        ) as response:
            return MemoryResult.model_validate_json(await response.read())
    except (aiohttp.ClientError, OSError, ValueError):
        return None


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
