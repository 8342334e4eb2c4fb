"""Finding a model's files in an image's layers.

No name in an archive is ever written to. Each file that could be a model's is copied to a blob under a name of our own,
and links, devices and names that lead out of the archive are passed over.
"""

import hashlib
import secrets
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from quartet_server.contract.eviction import size_text
from quartet_server.storage import selection
from quartet_server.storage.errors import SourceError
from quartet_server.storage.hub_cache import Listing, RemoteFile, RepositoryCache
from quartet_server.storage.permissions import free_bytes
from quartet_server.storage.safetensors_format import is_inner_path

MOST_FILES = 10_000
MODELS_FOLDER = PurePosixPath("models")
"""Where KServe's images keep their model."""

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


def apply_layer(archive: Path, below: Listing, commit: str, cache: RepositoryCache) -> Listing:
    """Unpacks a layer, and returns the files that the image has with it. What it hides stays in the cache."""
    kept = dict(below)
    added: Listing = {}
    try:
        with tarfile.open(archive, "r|*") as members:
            for number, member in enumerate(members):
                path = PurePosixPath(member.name.lstrip("/"))
                if not is_inner_path(str(path)):
                    continue
                if path.name.startswith(_WHITEOUT):
                    hidden = path.parent if path.name == _OPAQUE else path.parent / path.name.removeprefix(_WHITEOUT)
                    kept = {name: file for name, file in kept.items() if not PurePosixPath(name).is_relative_to(hidden)}
                elif member.isfile() and selection.may_be_used(path.name) and str(path).isprintable():
                    blob = hashlib.sha256(f"{commit} {archive.name} {number}".encode()).hexdigest()[:40]
                    added[str(path)] = RemoteFile(member.size, blob)
                    with cache.try_lock(added[str(path)]):  # or another download would sweep the partial file away
                        _copy(members, member, cache.blob_path(added[str(path)]))
                if len(added) > MOST_FILES:
                    raise SourceError(
                        f"one of its layers has over {MOST_FILES} files that could be a model's.", "final"
                    )
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise SourceError(f"one of its layers is no tar archive, plain or in gzip ({error}).", "final") from error
    return kept | added


def model_files(files: Listing) -> Listing:
    """Returns the files in /models if there are any, or else all. A folder that holds all of those is the model's."""
    root = MODELS_FOLDER if any(MODELS_FOLDER in PurePosixPath(name).parents for name in files) else PurePosixPath()
    inner = {PurePosixPath(name): file for name, file in files.items() if root in PurePosixPath(name).parents}
    while len(tops := {root / path.relative_to(root).parts[0] for path in inner}) == 1 and not tops & inner.keys():
        (root,) = tops
    return {str(path.relative_to(root)): file for path, file in inner.items()}


def _copy(archive: tarfile.TarFile, member: tarfile.TarInfo, blob: Path) -> None:
    free = free_bytes(blob.parent)
    if free is not None and member.size > free:
        raise SourceError(
            f"unpacking it needs {size_text(member.size)} more, and the cache has {size_text(free)} free."
        )
    source = archive.extractfile(member)
    assert source is not None
    partial = blob.with_name(f"{blob.name}.{secrets.token_hex(4)}.incomplete")
    try:
        with partial.open("wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)
        partial.replace(blob)
    finally:
        partial.unlink(missing_ok=True)
