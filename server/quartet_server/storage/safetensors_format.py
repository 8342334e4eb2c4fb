"""Parsing the header of a safetensors file, and the index of a checkpoint's shards. This needs no torch."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated

import msgspec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

LENGTH_BYTES = 8
"""A safetensors file opens with the length of its JSON header."""

_MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_SAMPLE_BYTES = 1024

_Count = Annotated[int, msgspec.Meta(ge=0)]


class DamagedFileError(ValueError):
    """A header or an index is not what the format says. The message is a clause that says how."""


class StoredTensor(msgspec.Struct, frozen=True):
    """Where a tensor lies in its file. `start` and `size` are in bytes, and `dtype` is safetensors' name for a type."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def sample(self) -> range:
        """The bytes of the file, from the middle of the tensor, that stand for it in a checkpoint's fingerprint."""
        middle = self.start + self.size // 2
        return range(middle, middle + min(_SAMPLE_BYTES, self.size // 2))


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def header_length(opening: bytes, file_size: int) -> int:
    """Returns the length of the header of a file that begins with these bytes."""
    length = int.from_bytes(opening[:LENGTH_BYTES], "little")
    if length > min(_MAX_HEADER_BYTES, file_size - LENGTH_BYTES):
        raise DamagedFileError("it does not begin with a safetensors header")
    return length


def parse_header(header: bytes, file_size: int) -> dict[str, StoredTensor]:
    """Lists a file's tensors, and checks that they all lie inside it."""
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(field, type=_HeaderEntry) for name, field in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFileError(f"its header cannot be read ({error})") from error
    if not entries:
        raise DamagedFileError("its header lists no tensor")
    data_start = LENGTH_BYTES + len(header)
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        if not start <= end <= file_size - data_start:
            raise DamagedFileError(f"the tensor {name[:200]} does not lie inside it")
        tensors[name] = StoredTensor(entry.dtype, entry.shape, data_start + start, end - start)
    return tensors


def parse_index(index: bytes) -> dict[str, str]:
    """Returns the name of each tensor's shard."""
    try:
        shard_by_tensor = msgspec.json.decode(index, type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFileError(f"it is not an index of shards ({error})") from error
    if not shard_by_tensor:
        raise DamagedFileError("it lists no tensor")
    for shard in set(shard_by_tensor.values()):
        if not is_inner_path(shard):
            raise DamagedFileError(f"it names {shard[:200]!r}, which is no file of its folder")
    return shard_by_tensor


def shards_holding(shard_by_tensor: Mapping[str, str], prefixes: tuple[str, ...]) -> set[str]:
    """Returns the shards that hold a tensor under any of the prefixes."""
    return {shard for tensor, shard in shard_by_tensor.items() if tensor.startswith(prefixes)}


def is_inner_path(name: str) -> bool:
    """Tells whether a relative path, which comes from outside, stays inside the folder that it is joined to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
