"""A model in a registry: an image, or an artifact with a layer for each file. Its manifest's digest is its commit.

A layer that is one file is fetched as a file of the hub is, so a role takes only its own shards. Archives have to be
fetched and unpacked before their files can even be listed.
"""

import asyncio
import hashlib
import os
import re
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Annotated

import httpx2
import msgspec

from quartet_server.contract.settings import PLAIN_REGISTRIES_VARIABLE, TAG_PREFIX, StoreSource
from quartet_server.storage import oci_layers
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import FileClient, Hub, answered
from quartet_server.storage.hub_cache import Listing, RemoteFile, RepositoryCache
from quartet_server.storage.oci_auth import DOCKER_HUB, DOCKER_HUB_NAMES, RegistryAuth
from quartet_server.storage.progress import ProgressMeter
from quartet_server.storage.safetensors_format import is_inner_path
from quartet_server.storage.transfer import LOCK_POLL_SECONDS, Transfer, fetch_each

_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3})(:[0-9]+)?")


class _Descriptor(msgspec.Struct, rename="camel"):
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    media_type: str = ""
    annotations: dict[str, str] = {}

    @property
    def file(self) -> RemoteFile:
        return RemoteFile(self.size, self.digest.removeprefix("sha256:"), is_named_by_sha256=True)

    @property
    def file_name(self) -> str | None:
        """The name of the one file that the layer is, or None for an archive. ORAS gives either a tar's media type."""
        if self.media_type.startswith("application/vnd.cncf.model."):
            return self.annotations.get("org.cncf.model.filepath") if self.media_type.endswith(".raw") else None
        is_folder = self.annotations.get("io.deis.oras.content.unpack") == "true"
        return None if is_folder else self.annotations.get("org.opencontainers.image.title")


class _Manifest(msgspec.Struct):
    layers: list[_Descriptor] = []
    manifests: list[_Descriptor] = []
    """An index has one for each platform. A model's files are the same on all."""


class OciClient(FileClient):
    NAME = "the registry"

    def __init__(self, hub: Hub, source: StoreSource, cache: RepositoryCache, meter: ProgressMeter) -> None:
        host, _, repository = source.repo.removeprefix("oci://").partition("/")
        is_plain = _LOOPBACK.fullmatch(host) or host in os.environ.get(PLAIN_REGISTRIES_VARIABLE, "").split()
        if host in DOCKER_HUB_NAMES:
            host = DOCKER_HUB
            repository = repository if "/" in repository else f"library/{repository}"
        self._base = f"{'http' if is_plain else 'https'}://{host}/v2/{repository}"
        try:
            super().__init__(hub, host, RegistryAuth(httpx2.URL(self._base), repository))
        except httpx2.InvalidURL as error:
            raise SourceError(f"{host} is no host's name or address.", "final") from error
        self._tag = (source.revision or "").removeprefix(TAG_PREFIX)
        self._cache = cache
        self._meter = meter

    async def commit(self, tries: int) -> str:
        return hashlib.sha256(await self._manifest_bytes(self._tag, tries)).hexdigest()

    async def listing(self, commit: str, tries: int) -> Listing:
        manifest = await self._manifest(commit, tries)
        images = [image for image in manifest.manifests if "vnd.docker.reference.type" not in image.annotations]
        if images:
            manifest = await self._manifest(images[0].file.blob, tries)
        if all(layer.file_name for layer in manifest.layers):
            return await self._gather(manifest.layers, commit)
        while (listing := self._cache.listing(commit)) is None:  # of pods that share a cache, one unpacks
            with self._cache.try_lock(RemoteFile(0, commit)) as locked:
                if locked and self._cache.listing(commit) is None:
                    listing = await self._gather(manifest.layers, commit)
                    self._cache.record_listing(commit, listing)
                    return listing
            await asyncio.sleep(LOCK_POLL_SECONDS)
        return listing

    def file_url(self, commit: str, path: str, file: RemoteFile) -> str:
        if not file.is_named_by_sha256 and not (self._cache.snapshot(commit) / path).exists():
            self._cache.forget_listing(commit)
            raise SourceError(f"{path} has gone from the cache, so the image is unpacked again.", "passing")
        return f"{self._base}/blobs/sha256:{file.blob}"

    def _first_request(self, url: str) -> tuple[httpx2.URL, Mapping[str, str]]:
        return httpx2.URL(url), {}

    def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        if not str(response.url).startswith(self._base):  # a signed address may expire, and the next try gets another
            raise SourceError(answered(response), "passing")
        if response.status_code == HTTPStatus.NOT_FOUND:
            raise SourceError(f"the registry has no such image: {answered(response)}")
        raise SourceError(f"{answered(response)} Check the image's name, and storage.oci.pullSecret.")

    async def _manifest_bytes(self, reference: str, tries: int) -> bytes:
        url = httpx2.URL(f"{self._base}/manifests/{reference}")
        try:
            body, _ = await self._get_whole(url, {"Accept": ", ".join(_MANIFEST_TYPES)}, tries)
        except SourceError as error:
            if re.search("WRONG_VERSION_NUMBER|record layer failure", error.message):
                raise SourceError(
                    f"{self._server} has no TLS. If that is meant, list it in storage.oci.plainHttp."
                ) from error
            raise
        return body

    async def _manifest(self, digest: str, tries: int) -> _Manifest:
        body = await self._manifest_bytes(f"sha256:{digest}", tries)
        if hashlib.sha256(body).hexdigest() != digest:
            raise SourceError("the registry sent another manifest than was asked for.")
        try:
            return msgspec.json.decode(body, type=_Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SourceError(f"its manifest cannot be read: {error}.", "final") from error

    async def _gather(self, layers: list[_Descriptor], commit: str) -> Listing:
        """Lists the model's files. Those that come from archives are in the snapshot afterwards."""
        cache = self._cache
        archives = {layer.digest: layer.file for layer in layers if not layer.file_name}
        if any(layer.media_type.endswith("zstd") for layer in layers):
            raise SourceError("it has a layer in zstd. Push it with gzip, or with no compression.", "final")
        await self._fetch_archives(archives, commit)
        files: Listing = {}
        unpacked = set()
        for layer in layers:
            if not layer.file_name:
                archive = cache.archive_path(commit, layer.file)
                files = await asyncio.to_thread(oci_layers.apply_layer, archive, files, commit, cache)
                unpacked |= {file for file in files.values() if not file.is_named_by_sha256}
            elif is_inner_path(layer.file_name):
                files[str(PurePosixPath(layer.file_name))] = layer.file
        listing = oci_layers.model_files(files)
        for name, file in listing.items():
            if file in unpacked:
                cache.link(file, cache.snapshot(commit) / name)
        for file in unpacked - set(listing.values()):
            cache.blob_path(file).unlink(missing_ok=True)
        for file in archives.values():
            cache.discard(file, cache.archive_path(commit, file))
        if not listing:
            raise SourceError("it holds no model. Put the files in /models, or push each as a layer.", "final")
        return listing

    async def _fetch_archives(self, archives: Mapping[str, RemoteFile], commit: str) -> None:
        if not archives:
            return

        async def fetch(digest: str) -> None:
            path = self._cache.archive_path(commit, archives[digest])
            url = self.file_url(commit, "", archives[digest])
            await Transfer(self, self._cache, url, archives[digest], path, partial(self._meter.note, path)).fetch()

        for file in archives.values():
            self._meter.expect(self._cache.archive_path(commit, file), file.size)
        self._meter.close_list()
        await fetch_each(archives, fetch)
