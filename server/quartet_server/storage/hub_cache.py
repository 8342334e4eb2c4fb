"""One repository's folder in the hub's cache, in the layout that `huggingface_hub` reads and writes.

    .locks/models--org--name/BLOB.lock     held by the one pod that writes BLOB
    models--org--name/refs/REVISION        the commit that a branch or a tag was last found to be
                      blobs/BLOB           a file's bytes, which are BLOB.incomplete until all have come
                      snapshots/COMMIT/    the files by name, as links to the blobs
                      quartet/COMMIT/      our own records, which that library ignores: a listing, and outlines

Several pods may share a cache, and may be killed at any moment. So every file gets its name only when it is whole.
"""

import contextlib
import errno
import logging
import os
import secrets
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock
import msgspec
from huggingface_hub.file_download import repo_folder_name

from quartet_server.storage.outlines import COMMIT, RECORDS_FOLDER, Outline, outline_path

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 3600
"""A partial file that has not grown for this long is not going to be resumed."""

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


class RemoteFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file of a commit."""

    size: int
    blob: str
    is_named_by_sha256: bool = False
    """The blob's name is the SHA-256 of its bytes, as it is for large files."""
    etag: str = ""
    """In a bucket, the object is this file only while it has this ETag."""


Listing = dict[str, RemoteFile]
"""The files of a commit, by their paths in the repository."""


class RepositoryCache:
    """Reads and writes one repository's files in the cache at `root`."""

    def __init__(self, root: Path, repo: str) -> None:
        self.root = root
        self._folder = root / repo_folder_name(repo_id=repo, repo_type="model")

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        """Returns the commit that a revision is, or was last found to be."""
        if COMMIT.fullmatch(revision):
            return revision
        reference = self._folder / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else ""
        return commit if COMMIT.fullmatch(commit) else None

    def record_commit(self, revision: str, commit: str) -> None:
        if self.commit_of(revision) != commit:
            with contextlib.suppress(OSError):  # a cache that has all the files may be read-only
                _write_whole(self._folder / "refs" / revision, commit.encode())

    def listing(self, commit: str) -> Listing | None:
        """Returns the recorded files of a commit."""
        try:
            return msgspec.json.decode(self._listing_path(commit).read_bytes(), type=Listing)
        except (OSError, msgspec.DecodeError):
            return None

    def record_listing(self, commit: str, listing: Listing) -> None:
        with contextlib.suppress(OSError):
            _write_whole(self._listing_path(commit), msgspec.json.encode(listing))

    def forget_listing(self, commit: str) -> None:
        self._listing_path(commit).unlink(missing_ok=True)

    def archive_path(self, commit: str, layer: RemoteFile) -> Path:
        """Returns the name that an image's layer has until it is unpacked."""
        return self._folder / RECORDS_FOLDER / commit / layer.blob

    def _listing_path(self, commit: str) -> Path:
        # Given a listing in its own `trees` folder, the library would refuse the snapshot for the files that it lacks.
        return self._folder / RECORDS_FOLDER / commit / "listing.json"

    def files_present(self, commit: str) -> Listing:
        """Lists what a snapshot holds, for when nothing tells what it should hold."""
        snapshot = self.snapshot(commit)
        files = (file for file in snapshot.rglob("*") if file.is_file())
        return {str(file.relative_to(snapshot)): RemoteFile(file.stat().st_size, file.resolve().name) for file in files}

    def record_outline(self, shard: Path, outline: Outline) -> None:
        path = outline_path(shard)
        assert path is not None
        _write_whole(path, msgspec.msgpack.encode(outline))

    # Blobs

    def blob_path(self, file: RemoteFile) -> Path:
        return self._folder / "blobs" / file.blob

    def partial_path(self, file: RemoteFile) -> Path:
        return self._folder / "blobs" / f"{file.blob}.incomplete"

    def bytes_present(self, file: RemoteFile) -> int:
        """Returns how much of a file is here, whichever pod is writing it."""
        # The hub's client, and so an older pod, writes to BLOB.RANDOM.incomplete.
        for path in (self.blob_path(file), *self._folder.glob(f"blobs/{file.blob}.*incomplete")):
            with contextlib.suppress(FileNotFoundError):
                return min(path.stat().st_size, file.size)
        return 0

    def try_lock(self, file: RemoteFile) -> contextlib.AbstractContextManager[bool]:
        """Tells whether this pod may write the file's blob until the block is left. A pod's death frees its locks."""
        return _try_lock(self._folder, file.blob)

    def link(self, file: RemoteFile, path: Path) -> None:
        """Gives a whole blob its name in a snapshot. The caller holds its lock."""
        blob = self.blob_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            path.symlink_to(os.path.relpath(blob, path.parent))
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            blob.replace(path)  # SMB shares have no links, and the hub's client does the same there

    def discard(self, file: RemoteFile, path: Path) -> None:
        """Removes a file that is damaged, so that it is fetched again."""
        self.blob_path(file).unlink(missing_ok=True)
        path.unlink(missing_ok=True)

    def sweep(self, resumable: Collection[RemoteFile] = ()) -> None:
        """Removes the partial files that no pod is writing, and that none is going to resume.

        In this repository those are all but `resumable`. In the others they are the ones that have long been left.
        """
        kept = {self.partial_path(file) for file in resumable if not self.blob_path(file).exists()}
        for partial in self.root.glob("models--*/blobs/*.incomplete"):
            repository = partial.parents[1]
            with contextlib.suppress(OSError):  # another pod may be sweeping too, or the cache may be read-only
                may_be_resumed = partial in kept or repository != self._folder
                if may_be_resumed and time.time() - partial.stat().st_mtime < ABANDONED_SECONDS:
                    continue
                with _try_lock(repository, partial.name.partition(".")[0]) as locked:
                    if locked:
                        partial.unlink()
                        log.info("Removed %s, which a download left behind.", partial)


@contextlib.contextmanager
def _try_lock(repository: Path, blob: str) -> Iterator[bool]:
    path = repository.parent / ".locks" / repository.name / f"{blob}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, mode=0o664)
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _write_whole(path: Path, data: bytes) -> None:
    """Writes a small file so that no reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
