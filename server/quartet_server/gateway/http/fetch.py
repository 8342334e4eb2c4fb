"""Fetching the files that a request names by URL."""

import asyncio
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from quartet_server.contract.settings import GatewaySettings
from quartet_server.gateway.concurrency import together
from quartet_server.gateway.http.addresses import may_connect
from quartet_server.gateway.timeline import timed
from quartet_server.wire.errors import ServingError

MAX_URL_LENGTH = 16_384
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "Quartet", "Accept-Encoding": "identity"}


@dataclass(eq=False)
class Link:
    url: URL
    data: bytes = b""
    """Once it has been fetched."""


def web_url(text: str, base: URL | None = None) -> URL:
    """Raises `ValueError`."""
    if len(text) > MAX_URL_LENGTH:
        raise ValueError(f"a URL may have {MAX_URL_LENGTH} characters")
    url = base.join(URL(text)) if base else URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("only http and https URLs are fetched")
    return url


class _ForbiddenError(OSError):
    """An `OSError`, so that the name's next address is tried."""


class Fetcher:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings

    async def fill(self, links: Iterable[Link], count: Callable[[int], None]) -> None:
        """`count` is told of the bytes as they come, and raises when they are too many."""
        if not (links := list(links)):
            return
        if not self._settings.fetch_media:
            raise _refusal("This deployment fetches no URLs. Send the file itself, as data:image/jpeg;base64,...")
        with timed("fetch"):
            await together(self._fill(link, count) for link in links)

    async def _fill(self, link: Link, count: Callable[[int], None]) -> None:
        limits, url = self._settings.limits, link.url
        try:
            async with asyncio.timeout(limits.fetch_seconds):
                for _ in range(1 + limits.fetch_redirects):
                    if isinstance(found := await self._get(url, count), bytes):
                        link.data = found
                        return
                    url = found
            cause = f"it redirects more than {limits.fetch_redirects} times"
        except TimeoutError:
            cause = f"it took over {limits.fetch_seconds} seconds"
        except aiohttp.ClientConnectorCertificateError:
            cause = "its certificate is not trusted"
        except aiohttp.ClientConnectorError as error:
            # One answer for both, or requests could ask which names exist inside the cluster.
            hidden = isinstance(error, aiohttp.ClientConnectorDNSError) or isinstance(error.os_error, _ForbiddenError)
            cause = (
                "it has no public address, and is not in gateway.allowedMediaHosts" if hidden else "it does not answer"
            )
        except (aiohttp.ClientError, OSError):
            cause = "its answer is broken or cut short"
        except ValueError as error:
            cause = str(error)
        raise _refusal(f"The file at {(url.host or '')[:253]} cannot be fetched: {cause}.")

    async def _get(self, url: URL, count: Callable[[int], None]) -> bytes | URL:
        """The file, or where it has moved to."""

        def open_socket(found: tuple[Any, ...]) -> socket.socket:
            """The check is of the very address that is then connected to, so no second lookup can change it."""
            family, kind, protocol, _, address = found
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
            count(response.content_length or 0)
            chunks = []
            async for chunk in response.content.iter_any():
                count(len(chunk) if response.content_length is None else 0)
                chunks.append(chunk)
            return b"".join(chunks)


def _refusal(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_media_url", param="messages")
