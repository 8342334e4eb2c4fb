"""The control plane's HTTP calls to pods: reading their reports, and sending memory orders to workers."""

from typing import TypeVar

import aiohttp
from pydantic import BaseModel

from quartet_server.contract.report import MEMORY_PATH, MemoryOrder, MemoryResult

ReportT = TypeVar("ReportT", bound=BaseModel)

_REPORT_TIMEOUT = aiohttp.ClientTimeout(total=3)
_ORDER_TIMEOUT = aiohttp.ClientTimeout(total=8)  # a pod waits 5 s for a release
_NO_ANSWER = (aiohttp.ClientError, OSError, ValueError)


async def read_report(session: aiohttp.ClientSession, url: str, kind: type[ReportT], token: str) -> ReportT | None:
    """Fetches a report from its full URL. Returns None if the pod does not answer with one."""
    try:
        async with session.get(url, headers=_authorization(token), timeout=_REPORT_TIMEOUT) as response:
            response.raise_for_status()
            return kind.model_validate_json(await response.read())
    except _NO_ANSWER:
        return None


async def send_order(session: aiohttp.ClientSession, url: str, order: MemoryOrder, token: str) -> MemoryResult | None:
    """Sends an order to the worker at this base URL. Returns None if the worker does not answer with a result."""
    try:
        async with session.post(
            url + MEMORY_PATH, json=order.model_dump(), headers=_authorization(token), timeout=_ORDER_TIMEOUT
        ) as response:
            response.raise_for_status()
            return MemoryResult.model_validate_json(await response.read())
    except _NO_ANSWER:
        return None


def http_url(host: str, port: int) -> str:
    """The base URL of a server, with brackets around an IPv6 address."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _authorization(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}
