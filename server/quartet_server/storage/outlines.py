"""The outline of a shard, which a pod keeps in place of a shard that it does not load.

A checkpoint's fingerprint covers every tensor, and all roles must agree on it. An outline has all that the fingerprint
and the load plan take from a shard: its header, and a sample of each tensor.
"""

import re
from pathlib import Path

import msgspec

RECORDS_FOLDER = "quartet"
COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
"""A snapshot's name: a commit of the hub, the hash of a bucket's listing, or an image's digest."""


class Outline(msgspec.Struct, frozen=True):
    file_size: int
    header: bytes
    samples: dict[str, bytes]
    """Each tensor's `StoredTensor.sample`, by its name. That of a GGUF file has none: a role that takes its
    fingerprint fetches it whole."""


def outline_path(shard: Path) -> Path | None:
    """Returns where the outline of a file in the hub's cache is kept, or None for a file outside that cache.

    Outlines lie beside the snapshots and not in them, where the hub's own tools would take them for the model's files.
    """
    for snapshot in shard.parents:
        if snapshot.parent.name == "snapshots" and COMMIT.fullmatch(snapshot.name):
            return snapshot.parents[1] / RECORDS_FOLDER / snapshot.name / f"{shard.relative_to(snapshot)}.msgpack"
    return None


def read_outline(shard: Path) -> Outline | None:
    """Returns a shard's outline, or None if there is none that can be used."""
    path = outline_path(shard)
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Outline) if path else None
    except (FileNotFoundError, msgspec.DecodeError):
        return None
