"""Reading what workers and gateways say of themselves."""

from typing import TypeVar

import aiohttp
from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)

_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def read_report(session: aiohttp.ClientSession, url: str, kind: type[M], token: str) -> M | None:
    """None if the pod does not answer."""
    try:
        async with session.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=_TIMEOUT) as response:
            response.raise_for_status()
            return kind.model_validate_json(await response.read())
    except (aiohttp.ClientError, OSError, ValueError):
        return None


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
