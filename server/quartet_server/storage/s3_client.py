"""A model's folder in an S3 bucket. obstore lists it and signs addresses, and the bytes come as the hub's do.

A bucket has no commits. So the hash of the files' names, sizes and ETags stands for one, and each object is read only
on the condition that it still has the ETag that was listed.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from quartet_server.contract.settings import S3_KEYS_VARIABLE, StoreSource
from quartet_server.storage import gguf_format, selection
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import FIRST_SILENCE_SECONDS, FileClient, Hub, answered, untrusted
from quartet_server.storage.hub_cache import Listing, RemoteFile
from quartet_server.storage.safetensors_format import is_inner_path

MOST_OBJECTS = 100_000

_KEY_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_IDENTITIES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
)
_SIGNATURE_LIFE = timedelta(minutes=15)
_CHANGED = (
    "its objects have changed since this version was found, and all pods must load the same. "
    "To serve the new ones, end the uri with a new @label."
)


class S3Client(FileClient):
    NAME = "the bucket"

    def __init__(self, hub: Hub, source: StoreSource) -> None:
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or f"https://s3.{self._region}.amazonaws.com"
        self._endpoint = endpoint.rstrip("/")
        super().__init__(hub, self._endpoint)
        self._bucket, _, folder = source.repo.removeprefix("s3://").partition("/")
        self._prefix = f"{folder}/" if folder else ""  # with its slash, so that `m` does not take in `m-hf`
        self._file_name = source.path
        self._keys = _mounted_keys()
        self._is_anonymous = not any(
            all(self._keys.get(name.lower()) or os.environ.get(name) for name in names) for names in _IDENTITIES
        )
        self._store: S3Store | None = None
        self._listing: Listing | None = None
        self._objects: dict[str, tuple[str, str]] = {}
        """The key and the ETag for each result of `file_url`."""

    async def commit(self, tries: int) -> str:
        self._listing = await self.persist(lambda _: self._list(), tries=tries)
        return _hash(
            f"{name}\0{file.blob}" for name, file in sorted(self._listing.items()) if selection.may_be_fetched(name)
        )

    async def listing(self, commit: str, tries: int) -> Listing:
        if self._listing is None and await self.commit(tries) != commit:
            raise SourceError(_CHANGED)
        assert self._listing is not None
        return self._listing

    def file_url(self, commit: str, path: str, file: RemoteFile) -> str:
        url = f"{self._endpoint}/{self._bucket}/{quote(self._prefix + path)}"
        self._objects[url] = (self._prefix + path, file.etag)
        return url

    def _first_request(self, url: str) -> tuple[httpx2.URL, Mapping[str, str]]:
        key, etag = self._objects[url]
        try:
            signed = url if self._is_anonymous else obstore.sign(self._open_store(), "GET", key, _SIGNATURE_LIFE)
        except BaseError as error:
            raise self._explain(error) from None
        return httpx2.URL(signed), {"If-Match": etag} if etag else {}

    def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.status_code in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.NOT_FOUND):
            raise SourceError(_CHANGED)
        if not response.is_success:
            raise SourceError(f"{answered(response)} {self._remedy(response.status_code)}")

    def _open_store(self) -> S3Store:
        """With no identity, obstore would ask the node's metadata service for one. So requests then go unsigned."""
        if self._store is None:
            config: Any = self._keys | {"endpoint": self._endpoint, "region": self._region}
            silence = timedelta(seconds=FIRST_SILENCE_SECONDS)
            self._store = S3Store(
                self._bucket,
                config=config | {"skip_signature": self._is_anonymous},
                client_options={"allow_http": self._endpoint.startswith("http:"), "read_timeout": silence},
                retry_config={"max_retries": 0},
            )
        return self._store

    def _list(self) -> Listing:
        self.require_online()
        listing = {}
        try:
            for count, entry in enumerate(self._entries()):
                if count >= MOST_OBJECTS:
                    raise SourceError(f"it has over {MOST_OBJECTS} objects. Name the model's own folder.")
                name = entry["path"].removeprefix(self._prefix)
                if is_inner_path(name) and entry["size"] and self._is_wanted(name):  # a folder's marker is empty
                    etag = entry["e_tag"] or ""
                    version = (name, str(entry["size"]), etag or str(entry["last_modified"]))
                    listing[name] = RemoteFile(entry["size"], _hash(version), etag=etag)
        except BaseError as error:
            raise self._explain(error) from None
        if not listing:
            raise SourceError(f"there is no object {self._prefix}{self._file_name or '*'} in the bucket.")
        return listing

    def _entries(self) -> Iterable[Any]:
        if self._file_name:  # the folders beside it may hold any number of other models
            return obstore.list_with_delimiter(self._open_store(), self._prefix or None)["objects"]
        return (entry for chunk in obstore.list(self._open_store(), self._prefix or None) for entry in chunk)

    def _is_wanted(self, name: str) -> bool:
        if self._file_name.endswith(gguf_format.SUFFIX):
            return name in gguf_format.split_names(self._file_name)
        return not self._file_name or name in selection.voice_files(self._file_name)

    def _explain(self, error: BaseError) -> SourceError:
        """obstore's own text can hold a key's id, so only the status and S3's code are taken from it."""
        host = httpx2.URL(self._endpoint).host
        text = str(error)
        status = re.search(r"status code: (\d{3})", text)
        if status:
            code = re.search(r"<Code>(\w+)</Code>", text)
            number = int(status[1])
            answer = f"{host} answered {number}{f' {code[1]}' if code else ''}."
            if number >= HTTPStatus.INTERNAL_SERVER_ERROR or number == HTTPStatus.TOO_MANY_REQUESTS:
                return SourceError(answer, "passing")
            return SourceError(f"{answer} {self._remedy(number)}")
        if "redirect" in text.lower():
            return SourceError(f"the bucket is not in {self._region}. Set storage.s3.region.")
        if "certificate" in text.lower():
            return untrusted(host)
        if "Missing" in text:
            return SourceError("its keys need both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if re.search("illegal|empty path segment", text):
            return SourceError("one of its objects has .., // or a control character in its name.")
        return SourceError(f"{host} cannot be reached, or does not answer as S3 does.", "passing")

    def _remedy(self, status: int) -> str:
        if status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "Check the bucket's name, and storage.s3's endpoint and region."
        if self._is_anonymous:
            return "No keys were found. Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in storage.s3.secret."
        return "Check the keys, and that they may list and read the folder."


def _mounted_keys() -> dict[str, str]:
    """They are read for each try, so that a mended Secret needs no restart."""
    folder = os.environ.get(S3_KEYS_VARIABLE)
    files = [Path(folder, name) for name in _KEY_NAMES] if folder else []
    keys = {file.name.lower(): file.read_text("utf-8-sig", "replace").strip() for file in files if file.is_file()}
    if not all(key.isascii() and key.isprintable() for key in keys.values()):
        raise SourceError("a key in storage.s3.secret has a line break or a character that is not ASCII.")
    return keys


def _hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]
