"""Requests to the hub or its mirror, each with a deadline, and tried again after a passing error.

`huggingface_hub` gives the settings, the token and the kinds of error, and its HTTP library gives the same proxies,
certificates and redirects. Its functions that download are not called, since they cannot do what a pod needs:

- They call the API with no timeout, wait for a lock without end, and cannot be stopped.
- They write each try to a file with a new name, so no process goes on with what a killed one had fetched.
- They fetch whole files, while a pod needs only a few bytes of the shards that another role loads.
"""

import asyncio
import contextlib
import email.utils
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.parse import quote

import httpx2
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from quartet_server.contract.backoff import Backoff
from quartet_server.storage.errors import SourceError
from quartet_server.storage.hub_cache import Listing, RemoteFile
from quartet_server.storage.safetensors_format import is_inner_path

T = TypeVar("T")

log = logging.getLogger(__name__)
logging.getLogger("huggingface_hub").handlers.clear()  # its own handler would repeat each warning, and not as JSON

MOST_TRIES = 5
"""After this many tries in a row that brought no byte, the error is reported."""
FIRST_SILENCE_SECONDS = 10
"""How long the hub may send nothing, in any call to its API and in the first try at a file."""
LONGEST_PAUSE_SECONDS = 30
"""If the hub asks for a longer pause, its error is reported meanwhile."""

_LONGEST_RETRY_AFTER_SECONDS = 3600
_API_CALL_SECONDS = 120  # so that an answer that trickles also ends
_MOST_LISTING_PAGES = 1000
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_GATED = "it is gated. Accept its terms on the hub, and set hub.tokenSecret."


@dataclass(eq=False)
class Hub:
    """How a pod reaches the hub, and what all of its downloads share. The defaults are the `HF_*` variables."""

    endpoint: str = constants.ENDPOINT
    cache: Path = field(default_factory=lambda: Path(constants.HF_HUB_CACHE).expanduser().resolve())
    offline: bool = constants.HF_HUB_OFFLINE
    longest_silence_seconds: float = constants.HF_HUB_DOWNLOAD_TIMEOUT
    """A mirror may fetch a whole file before it sends any, so each try at a file waits longer, up to this."""
    backoff: Backoff = field(default_factory=lambda: Backoff(first_seconds=1, longest_seconds=8))
    paused_until: float = 0.0
    """When the pause that the hub has asked for ends, on the monotonic clock."""

    @cached_property
    def session(self) -> httpx2.Client:
        """Its connections have no shared limit, which stuck downloads could use up. Each model has its own."""
        return httpx2.Client(follow_redirects=True, limits=httpx2.Limits(max_keepalive_connections=20))


class RevisionNotFoundError(SourceError):
    """The hub has the repository, and says that it has no such branch, tag or commit."""


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40}\Z")]


_Hash = Annotated[str, msgspec.Meta(pattern=r"^([\w-]{1,128}|\*+)\Z")]
"""It becomes a file's name. The hub puts asterisks in its place for those who may not have a gated file."""


class _LargeFile(msgspec.Struct):
    oid: _Hash


class _TreeEntry(msgspec.Struct):
    type: str
    path: str
    oid: _Hash
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    lfs: _LargeFile | None = None

    def as_file(self) -> RemoteFile:
        blob = self.lfs.oid if self.lfs else self.oid
        if "*" in blob:
            raise SourceError(_GATED)
        return RemoteFile(self.size, blob, is_named_by_sha256=self.lfs is not None)


class HubClient:
    """Raises every failure as a `SourceError`, whose message is a clause that follows "cannot be downloaded:"."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._endpoint = hub.endpoint.rstrip("/")
        self._headers = build_hf_headers(library_name="quartet")
        self._redirects: dict[str, httpx2.Request] = {}
        """The request at which each file's redirects ended. Going straight there spares the hub's limit on requests."""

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

    async def commit_of(self, repo: str, revision: str | None, tries: int) -> str:
        path = f"/revision/{quote(revision, safe='')}" if revision else ""
        answer, _ = await self._call_api(httpx2.URL(f"{self._endpoint}/api/models/{repo}{path}"), _Revision, tries)
        return answer.sha

    async def listing(self, repo: str, commit: str, tries: int) -> Listing:
        listing = {}
        url = httpx2.URL(f"{self._endpoint}/api/models/{repo}/tree/{commit}?recursive=true&expand=false")
        for _ in range(_MOST_LISTING_PAGES):
            entries, next_page = await self._call_api(url, list[_TreeEntry], tries)
            for entry in entries:
                if entry.type == "file" and is_inner_path(entry.path):
                    listing[entry.path] = entry.as_file()
            if next_page is None:
                return listing
            # A mirror may pass on the hub's own address, which pods cannot reach.
            url = url.copy_with(query=httpx2.URL(next_page).query)
        raise SourceError(f"its list of files has over {_MOST_LISTING_PAGES} pages.")

    def require_online(self) -> None:
        if self._hub.offline:
            raise SourceError("it is not in the cache, or not all of it, and hub.offline is set.")

    def file_url(self, repo: str, commit: str, path: str) -> str:
        return f"{self._endpoint}/{repo}/resolve/{commit}/{quote(path)}"

    @contextlib.contextmanager
    def open_file(self, url: str, span: range | None, silence_seconds: float) -> Iterator[httpx2.Response]:
        """Asks for some bytes of a file, or for all. A server that knows no ranges sends all, with the status 200."""
        redirect = self._redirects.pop(url, None)  # it is put back only if it works
        # The session has taken the token out of a request that it sent on to another host.
        headers = httpx2.Headers(redirect.headers if redirect else self._headers)
        headers["Accept-Encoding"] = "identity"
        headers.pop("Range", None)
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        target = redirect.url if redirect else httpx2.URL(url)
        with self._get(target, headers, silence_seconds) as response:
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            expected = f"bytes {span.start if span else 0}-"
            if is_partial and not response.headers.get("Content-Range", "").startswith(expected):
                raise SourceError("the hub sent another part of a file than was asked for.")
            yield response
            if response.history or redirect:
                self._redirects[url] = response.request

    async def _call_api(self, url: httpx2.URL, answer_type: type[T], tries: int) -> tuple[T, str | None]:
        """Returns the answer, and the address of its next page if it has one."""

        def attempt(silence_seconds: float) -> tuple[T, str | None]:
            deadline = time.monotonic() + _API_CALL_SECONDS
            body = bytearray()
            with self._get(url, self._headers, min(silence_seconds, FIRST_SILENCE_SECONDS)) as response:
                for block in response.iter_bytes():
                    body += block
                    if time.monotonic() > deadline:
                        raise SourceError(f"{url.host} took over {_API_CALL_SECONDS} seconds to answer.", "passing")
            try:
                return msgspec.json.decode(body, type=answer_type), response.links.get("next", {}).get("url")
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                message = f"{url.host} does not answer as the hub does ({error}). Check hub.endpoint."
                raise SourceError(message) from error

        return await self.persist(attempt, tries=tries)

    @contextlib.contextmanager
    def _get(self, url: httpx2.URL, headers: Mapping[str, str], silence_seconds: float) -> Iterator[httpx2.Response]:
        """Sends a request. The errors of reading its body, inside the block, are put into words too."""
        self.require_online()
        try:
            with self._hub.session.stream("GET", url, headers=headers, timeout=silence_seconds) as response:
                self._raise_if_busy(response)
                for step in (*response.history, response):
                    hf_raise_for_status(step)  # a redirect is no error, but may carry a warning, which this logs
                yield response
        except errors.HfHubHTTPError as error:
            raise _refusal(error) from None  # its text may hold a signed address or a password
        except httpx2.TimeoutException as error:
            raise SourceError(f"{url.host} sent nothing for {silence_seconds:g} seconds.", "passing") from error
        except httpx2.RequestError as error:
            host = error.request.url.host
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "Name its authority's certificate in the variable SSL_CERT_FILE."
                raise SourceError(f"the certificate of {host} is not trusted. {remedy}") from error
            cause = str(error).rstrip(".") or type(error).__name__
            raise SourceError(f"the connection to {host} failed: {cause}.", "passing") from error

    def _raise_if_busy(self, response: httpx2.Response) -> None:
        """The pause that the hub asks for holds for all of the pod's downloads, since its limits are by client."""
        if response.status_code in _BUSY or response.is_server_error:
            pause = min(retry_after(response.headers, time.time()), _LONGEST_RETRY_AFTER_SECONDS)
            self._hub.paused_until = max(self._hub.paused_until, time.monotonic() + pause)
            raise SourceError(_answered(response), "passing")

    async def _keep_pause(self, longest_seconds: float) -> None:
        while (pause := self._hub.paused_until - time.monotonic()) > 0:
            if pause > longest_seconds:
                raise SourceError(f"the hub is busy (429 or 503), and asks for a pause of {pause:.0f} s.", "passing")
            await asyncio.sleep(pause)


def _answered(response: httpx2.Response) -> str:
    return f"{response.url.host} answered {response.status_code} {response.reason_phrase}."


def _refusal(error: errors.HfHubHTTPError) -> SourceError:
    response = error.response
    if isinstance(error, errors.GatedRepoError):
        return SourceError(_GATED)
    if isinstance(error, errors.RevisionNotFoundError):
        return RevisionNotFoundError("the hub has no such revision.")
    if response.url.query and "/api/" not in response.url.path:
        return SourceError(_answered(response), "passing")  # a signed address may expire, and the next try gets another
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
        return SourceError(f"the hub has no such model: {_answered(response)} If it is private, set hub.tokenSecret.")
    return SourceError(f"{_answered(response)} {response.headers.get('X-Error-Message', '')}".strip())


def retry_after(headers: Mapping[str, str], now: float) -> float:
    """Returns the seconds of pause that an answer asks for, with `Retry-After` or the hub's `RateLimit`."""
    value = headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - now)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
