"""Requests for a source's files, each with a deadline, and tried again after a passing error."""

import asyncio
import contextlib
import email.utils
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import ClassVar, TypeVar

import httpx2
from huggingface_hub import constants
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from quartet_server.contract.backoff import Backoff
from quartet_server.storage.errors import SourceError
from quartet_server.storage.hub_cache import Listing, RemoteFile

T = TypeVar("T")

log = logging.getLogger(__name__)

MOST_TRIES = 5
"""After this many tries in a row that brought no byte, the error is reported."""
FIRST_SILENCE_SECONDS = 10
"""How long a server may send nothing, in any call to its API and in the first try at a file."""
LONGEST_PAUSE_SECONDS = 30
"""If a server asks for a longer pause, its error is reported meanwhile."""

_LONGEST_RETRY_AFTER_SECONDS = 3600
_API_CALL_SECONDS = 120  # so that an answer that trickles also ends
_LARGEST_ANSWER_BYTES = 64 << 20
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass(eq=False)
class Hub:
    """How a pod reaches the hub, and what all of its downloads share. The defaults are the `HF_*` variables."""

    endpoint: str = constants.ENDPOINT
    cache: Path = field(default_factory=lambda: Path(constants.HF_HUB_CACHE).expanduser().resolve())
    offline: bool = constants.HF_HUB_OFFLINE
    longest_silence_seconds: float = constants.HF_HUB_DOWNLOAD_TIMEOUT
    """A mirror may fetch a whole file before it sends any, so each try at a file waits longer, up to this."""
    backoff: Backoff = field(default_factory=lambda: Backoff(first_seconds=1, longest_seconds=8))
    paused_until: dict[str, float] = field(default_factory=dict)
    """When the pause that each server has asked for ends, on the monotonic clock."""

    @cached_property
    def session(self) -> httpx2.Client:
        """Its connections have no shared limit, which stuck downloads could use up. Each model has its own."""
        return httpx2.Client(follow_redirects=True, limits=httpx2.Limits(max_keepalive_connections=20))


class RevisionNotFoundError(SourceError):
    """The server has the repository, and says that it has no such branch, tag or commit."""


class FileClient(ABC):
    """Raises every failure as a `SourceError`, whose message is a clause that follows "cannot be downloaded:"."""

    NAME: ClassVar[str]
    """What messages call the server."""

    def __init__(self, hub: Hub, server: str, auth: httpx2.Auth | None = None) -> None:
        self._hub = hub
        self._server = server
        self._auth = auth
        self._redirects: dict[str, httpx2.Request] = {}
        """The request at which each file's redirects ended. Going straight there spares a limit on requests."""

    @abstractmethod
    async def commit(self, tries: int) -> str:
        """Returns the commit that the source's revision is now."""

    @abstractmethod
    async def listing(self, commit: str, tries: int) -> Listing:
        """Returns a commit's files. No name among them leads out of a folder."""

    @abstractmethod
    def file_url(self, commit: str, path: str, file: RemoteFile) -> str:
        """Returns what `open_file` knows a file by."""

    @abstractmethod
    def _first_request(self, url: str) -> tuple[httpx2.URL, Mapping[str, str]]:
        """Returns the address and the headers with which to ask for a file, before any redirect."""

    @abstractmethod
    def _raise_for_status(self, response: httpx2.Response) -> None:
        """Puts a refusal into words, in which there is no signed address and no password."""

    async def persist(
        self, attempt: Callable[[float], T], *, tries: int = MOST_TRIES, arrived: Callable[[], int] = int
    ) -> T:
        """Calls `attempt`, with the seconds of silence that it may bear, until it ends without a passing error.

        A try during which `arrived()` has grown starts the count anew. Each runs on a thread, since blocking reads of
        TLS take under half the CPU that asynchronous ones do.
        """
        failures = 0
        while True:
            await self._keep_pause(LONGEST_PAUSE_SECONDS if tries > 1 else 0)
            before = arrived()
            silence_seconds = min(FIRST_SILENCE_SECONDS * 3**failures, self._hub.longest_silence_seconds)
            try:
                return await asyncio.to_thread(attempt, silence_seconds)
            except SourceError as error:
                failures = 0 if arrived() > before else failures + 1
                if error.outlook != "passing" or failures >= tries:
                    raise
                log.warning("A download will be tried again: %s", error.message)
            # Pods that started together should not come back together.
            await asyncio.sleep(self._hub.backoff.after(max(1, failures)) * random.uniform(1, 1.25))

    def require_online(self) -> None:
        if self._hub.offline:
            raise SourceError("it is not in the cache, or not all of it, and hub.offline is set.")

    @contextlib.contextmanager
    def open_file(self, url: str, span: range | None, silence_seconds: float) -> Iterator[httpx2.Response]:
        """Asks for some bytes of a file, or for all. A server that knows no ranges sends all, with the status 200."""
        redirect = self._redirects.pop(url, None)  # it is put back only if it works
        # The session has taken the token out of a request that it sent on to another host.
        target, first_headers = (redirect.url, redirect.headers) if redirect else self._first_request(url)
        headers = httpx2.Headers(first_headers)
        headers["Accept-Encoding"] = "identity"
        headers.pop("Range", None)
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        with self._get(target, headers, silence_seconds) as response:
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            expected = f"bytes {span.start if span else 0}-"
            if is_partial and not response.headers.get("Content-Range", "").startswith(expected):
                raise SourceError(f"{self.NAME} sent another part of a file than was asked for.")
            yield response
            if response.history or redirect:
                self._redirects[url] = response.request

    async def _get_whole(
        self, url: httpx2.URL, headers: Mapping[str, str], tries: int
    ) -> tuple[bytes, httpx2.Response]:
        """Calls an API, and returns its answer's body beside the answer."""

        def attempt(silence_seconds: float) -> tuple[bytes, httpx2.Response]:
            deadline = time.monotonic() + _API_CALL_SECONDS
            body = bytearray()
            with self._get(url, headers, min(silence_seconds, FIRST_SILENCE_SECONDS)) as response:
                for block in response.iter_bytes():
                    body += block
                    if time.monotonic() > deadline:
                        raise SourceError(f"{url.host} took over {_API_CALL_SECONDS} seconds to answer.", "passing")
                    if len(body) > _LARGEST_ANSWER_BYTES:
                        raise SourceError(f"the answer of {url.host} has over {_LARGEST_ANSWER_BYTES >> 20} MiB.")
            return bytes(body), response

        return await self.persist(attempt, tries=tries)

    @contextlib.contextmanager
    def _get(self, url: httpx2.URL, headers: Mapping[str, str], silence_seconds: float) -> Iterator[httpx2.Response]:
        """Sends a request. The errors of reading its body, inside the block, are put into words too."""
        self.require_online()
        try:
            with self._hub.session.stream(
                "GET", url, headers=headers, timeout=silence_seconds, auth=self._auth
            ) as response:
                self._raise_if_busy(response)
                self._raise_for_status(response)
                yield response
        except httpx2.TimeoutException as error:
            raise SourceError(f"{url.host} sent nothing for {silence_seconds:g} seconds.", "passing") from error
        except httpx2.RequestError as error:
            host = error.request.url.host
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise untrusted(host) from error
            cause = str(error).rstrip(".") or type(error).__name__
            raise SourceError(f"the connection to {host} failed: {cause}.", "passing") from error

    def _raise_if_busy(self, response: httpx2.Response) -> None:
        """A pause holds for all of the pod's downloads from that server, since its limits are by client."""
        if response.status_code in _BUSY or response.is_server_error:
            pause = min(retry_after(response.headers, time.time()), _LONGEST_RETRY_AFTER_SECONDS)
            pauses = self._hub.paused_until
            pauses[self._server] = max(pauses.get(self._server, 0), time.monotonic() + pause)
            raise SourceError(answered(response), "passing")

    async def _keep_pause(self, longest_seconds: float) -> None:
        while (pause := self._hub.paused_until.get(self._server, 0) - time.monotonic()) > 0:
            if pause > longest_seconds:
                message = f"{self.NAME} is busy (429 or 503), and asks for a pause of {pause:.0f} s."
                raise SourceError(message, "passing")
            await asyncio.sleep(pause)


def answered(response: httpx2.Response) -> str:
    return f"{response.url.host} answered {response.status_code} {response.reason_phrase}."


def untrusted(host: str) -> SourceError:
    remedy = "Name its authority's certificate in the variable SSL_CERT_FILE."
    return SourceError(f"the certificate of {host} is not trusted. {remedy}")


def retry_after(headers: Mapping[str, str], now: float) -> float:
    """Returns the seconds of pause that an answer asks for, with `Retry-After` or the hub's `RateLimit`."""
    value = headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - now)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
