"""Requests to the hub or its mirror.

`huggingface_hub` gives the settings, the token and the kinds of error, and its HTTP library gives the same proxies,
certificates and redirects. Its functions that download are not called, since they cannot do what a pod needs:

- They call the API with no timeout, wait for a lock without end, and cannot be stopped.
- They write each try to a file with a new name, so no process goes on with what a killed one had fetched.
- They fetch whole files, while a pod needs only a few bytes of the shards that another role loads.
"""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, TypeVar
from urllib.parse import quote

import httpx2
import msgspec
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from quartet_server.contract.settings import RemoteSource
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import FileClient, Hub, RevisionNotFoundError, answered
from quartet_server.storage.hub_cache import Listing, RemoteFile
from quartet_server.storage.safetensors_format import is_inner_path

T = TypeVar("T")

logging.getLogger("huggingface_hub").handlers.clear()  # its own handler would repeat each warning, and not as JSON

_MOST_LISTING_PAGES = 1000
_GATED = "it is gated. Accept its terms on the hub, and set hub.tokenSecret."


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


class HubClient(FileClient):
    NAME = "the hub"

    def __init__(self, hub: Hub, source: RemoteSource) -> None:
        super().__init__(hub, hub.endpoint)
        self._endpoint = hub.endpoint.rstrip("/")
        self._source = source
        self._headers = build_hf_headers(library_name="quartet")

    async def commit(self, tries: int) -> str:
        revision = self._source.revision
        path = self._source.repo + (f"/revision/{quote(revision, safe='')}" if revision else "")
        answer, _ = await self._call_api(httpx2.URL(f"{self._endpoint}/api/models/{path}"), _Revision, tries)
        return answer.sha

    async def listing(self, commit: str, tries: int) -> Listing:
        listing = {}
        url = httpx2.URL(f"{self._endpoint}/api/models/{self._source.repo}/tree/{commit}?recursive=true&expand=false")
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

    def file_url(self, commit: str, path: str, file: RemoteFile) -> str:
        return f"{self._endpoint}/{self._source.repo}/resolve/{commit}/{quote(path)}"

    def _first_request(self, url: str) -> tuple[httpx2.URL, Mapping[str, str]]:
        return httpx2.URL(url), self._headers

    def _raise_for_status(self, response: httpx2.Response) -> None:
        try:
            for step in (*response.history, response):
                hf_raise_for_status(step)  # a redirect is no error, but may carry a warning, which this logs
        except errors.HfHubHTTPError as error:
            raise _refusal(error) from None  # its text may hold a signed address or a password

    async def _call_api(self, url: httpx2.URL, answer_type: type[T], tries: int) -> tuple[T, str | None]:
        """Returns the answer, and the address of its next page if it has one."""
        body, response = await self._get_whole(url, self._headers, tries)
        try:
            return msgspec.json.decode(body, type=answer_type), response.links.get("next", {}).get("url")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SourceError(f"{url.host} does not answer as the hub does ({error}). Check hub.endpoint.") from error


def _refusal(error: errors.HfHubHTTPError) -> SourceError:
    response = error.response
    if isinstance(error, errors.GatedRepoError):
        return SourceError(_GATED)
    if isinstance(error, errors.RevisionNotFoundError):
        return RevisionNotFoundError("the hub has no such revision.")
    if response.url.query and "/api/" not in response.url.path:
        return SourceError(answered(response), "passing")  # a signed address may expire, and the next try gets another
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
        return SourceError(f"the hub has no such model: {answered(response)} If it is private, set hub.tokenSecret.")
    return SourceError(f"{answered(response)} {response.headers.get('X-Error-Message', '')}".strip())
