"""What differs between the kinds of remote source: its client, its folder in the cache, and its name in errors."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from quartet_server.contract.settings import RemoteSource, StoreSource
from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import FileClient, Hub
from quartet_server.storage.hub_cache import RepositoryCache
from quartet_server.storage.hub_client import HubClient
from quartet_server.storage.oci_client import OciClient
from quartet_server.storage.permissions import explain_write_error
from quartet_server.storage.progress import ProgressMeter


def client_of(source: RemoteSource, hub: Hub, meter: ProgressMeter) -> FileClient:
    if not isinstance(source, StoreSource):
        return HubClient(hub, source)
    if not source.is_s3:
        return OciClient(hub, source, cache_of(source, hub), meter)
    from quartet_server.storage.s3_client import S3Client  # here, so that only the pods that use obstore load it

    return S3Client(hub, source)


def cache_of(source: RemoteSource, hub: Hub) -> RepositoryCache:
    if not isinstance(source, StoreSource):
        return RepositoryCache(hub.cache, source.repo)
    readable = re.sub(r"[^A-Za-z0-9]+", "_", source.repo)[:60]
    digest = hashlib.sha256(f"{source.repo}/{source.path}".encode()).hexdigest()[:16]
    return RepositoryCache(hub.cache, f"quartet.dev/{readable}-{digest}")


def is_immutable(source: RemoteSource) -> bool:
    return not (isinstance(source, StoreSource) and source.is_s3)


def name_of(source: RemoteSource) -> str:
    """The source as a uri."""
    if isinstance(source, StoreSource):
        return source.uri
    return f"hf://{PurePosixPath(source.repo, source.path)}" + (f"@{source.revision}" if source.revision else "")


@contextlib.contextmanager
def errors_naming(source: RemoteSource, cache: Path) -> Iterator[None]:
    """Makes whole sentences, which name the source, of the errors of fetching it."""
    try:
        yield
    except SourceError as error:
        outlook = "lasting" if error.outlook == "final" and not is_immutable(source) else error.outlook
        raise SourceError(f"{name_of(source)} cannot be downloaded: {error.message}", outlook) from error
    except OSError as error:
        raise SourceError(f"{name_of(source)} cannot be downloaded: {explain_write_error(error, cache)}") from error
