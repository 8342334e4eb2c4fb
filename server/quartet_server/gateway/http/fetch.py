"""Fetching the files that a request names by URL."""

import asyncio
import io
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from quartet_server.contract.settings import GatewaySettings
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.context import RequestContext
from quartet_server.gateway.http.addresses import may_connect
from quartet_server.wire.errors import ServingError

MAX_URL_LENGTH = 16_384
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "Quartet", "Accept-Encoding": "identity"}

CountBytes = Callable[[int], Awaitable[None]]
"""Is told of bytes before they are kept. It may wait for memory, and raises at too many."""


# A file that a request names by URL. The class is in `/openapi.json`, where its name, and any docstring, are public.
@dataclass(eq=False)
class Link:
    url: URL
    data: bytes = b""
    """The file's bytes, once it has been fetched."""


def web_url(text: str, base: URL | None = None) -> URL:
    """Parses an http or https URL, which may be relative to `base`, or raises `ValueError`."""
    if len(text) > MAX_URL_LENGTH:
        raise ValueError(f"a URL may have {MAX_URL_LENGTH} characters")
    url = base.join(URL(text)) if base else URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("only http and https URLs are fetched")
    return url


class _ForbiddenError(OSError):
    """An address may not be connected to. This is an `OSError`, so that the name's next address is tried."""


class Fetcher:
    """Downloads files for requests, from public addresses and from the hosts that the settings allow."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings

    async def download(
        self, context: RequestContext, files: Sequence[Link], count_bytes: CountBytes, param: str
    ) -> None:
        """Fills in the files' data."""
        if not files:
            return
        if not self._settings.fetch_media:
            raise _refusal(
                "This deployment fetches no URLs. Send the file itself, as data:image/jpeg;base64,...", param
            )
        with context.timeline.timed("fetch"):
            await together(self._download_one(context, file, count_bytes, param) for file in files)

    async def _download_one(self, context: RequestContext, file: Link, count_bytes: CountBytes, param: str) -> None:
        limits = context.limits
        url = file.url
        try:
            async with asyncio.timeout(limits.fetch_seconds) as deadline:
                for _ in range(1 + limits.fetch_redirects):
                    result = await self._get(url, partial(_count_off_the_clock, deadline, count_bytes))
                    if isinstance(result, bytes):
                        file.data = result
                        return
                    url = result
            cause = f"it redirects more than {limits.fetch_redirects} times"
        except TimeoutError:
            cause = f"it took over {limits.fetch_seconds} seconds"
        except aiohttp.ClientConnectorCertificateError:
            cause = "its certificate is not trusted"
        except aiohttp.ClientConnectorError as error:
            # One answer for both, or requests could ask which names exist inside the cluster.
            if isinstance(error, aiohttp.ClientConnectorDNSError) or isinstance(error.os_error, _ForbiddenError):
                cause = "it has no public address, and is not in gateway.allowedMediaHosts"
            else:
                cause = "it does not answer"
        except (aiohttp.ClientError, OSError):
            cause = "its answer is broken or cut short"
        except ValueError as error:
            cause = str(error)
        raise _refusal(f"The file at {(url.host or '')[:253]} cannot be fetched: {cause}.", param)

    async def _get(self, url: URL, count_bytes: CountBytes) -> bytes | URL:
        """Returns the file, or the URL that it has moved to."""

        def open_socket(address_info: tuple[Any, ...]) -> socket.socket:
            """Checks the very address that is then connected to, so no second lookup can change it."""
            family, kind, protocol, _, address = address_info
            if not may_connect(url.raw_host or "", address[0], self._settings.allowed_media_hosts):
                raise _ForbiddenError
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(socket_factory=open_socket)
        async with (
            aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "location" in response.headers:
                return web_url(response.headers["location"], url)
            if response.status != 200:
                raise ValueError(f"it answered with HTTP {response.status}")
            await count_bytes(response.content_length or 0)
            file = io.BytesIO()  # its value is handed over without a copy
            async for chunk in response.content.iter_any():
                if response.content_length is None:
                    await count_bytes(len(chunk))
                file.write(chunk)
            return file.getvalue()


async def _count_off_the_clock(deadline: asyncio.Timeout, count_bytes: CountBytes, size: int) -> None:
    """Stops a download's deadline while it waits for memory, which is not its server's fault."""
    clock = asyncio.get_running_loop().time
    seconds_left = (deadline.when() or 0) - clock()
    deadline.reschedule(None)
    await count_bytes(size)
    deadline.reschedule(clock() + seconds_left)


def _refusal(message: str, param: str) -> ServingError:
    return ServingError(400, message, code="invalid_media_url", param=param)
