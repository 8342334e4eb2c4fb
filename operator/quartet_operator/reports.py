"""Reading what workers say of themselves."""

import asyncio
from collections.abc import Iterable

import aiohttp

from quartet_server.contract.report import REPORT_PATH, WorkerReport

_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def read_reports(session: aiohttp.ClientSession, addresses: Iterable[str], token: str) -> dict[str, WorkerReport]:
    """By `host:port`. A worker that does not answer is left out."""

    async def read(address: str) -> tuple[str, WorkerReport | None]:
        headers = {"Authorization": f"Bearer {token}"}
        try:
            async with session.get(f"http://{address}{REPORT_PATH}", headers=headers, timeout=_TIMEOUT) as response:
                response.raise_for_status()
                return address, WorkerReport.model_validate_json(await response.read())
        except (aiohttp.ClientError, OSError, ValueError):
            return address, None

    return {address: report for address, report in await asyncio.gather(*map(read, addresses)) if report}


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
