"""The headers of safetensors files, against the format's own library, and the indices of shards."""

import contextlib
import os
from collections.abc import Iterator

import safetensors

from fuzz.documents import JSON
from fuzz.targets import Target
from quartet_server.storage.safetensors_format import (
    LENGTH_BYTES,
    DamagedFileError,
    header_length,
    parse_header,
    parse_index,
)

_TENSOR_DATA = bytes(range(32))


def check(data: bytes) -> None:
    with contextlib.suppress(DamagedFileError):
        for shard in parse_index(data).values():
            assert os.path.normpath(os.path.join("/model", shard)).startswith("/model/")  # noqa: PTH118
    with contextlib.suppress(DamagedFileError):
        assert LENGTH_BYTES + header_length(data, len(data)) <= len(data)

    file = len(data).to_bytes(LENGTH_BYTES, "little") + data + _TENSOR_DATA
    ours = {}
    with contextlib.suppress(DamagedFileError):
        for name, tensor in parse_header(data, len(file)).items():
            assert LENGTH_BYTES + len(data) <= tensor.start <= tensor.start + tensor.size <= len(file)
            stored = file[tensor.start : tensor.start + tensor.size]
            ours[name] = {"dtype": tensor.dtype, "shape": list(tensor.shape), "data": stored}
    with contextlib.suppress(safetensors.SafetensorError):
        assert dict(safetensors.deserialize(file)) == ours


def seeds() -> Iterator[bytes]:
    header = {
        "__metadata__": {"format": "pt"},
        "weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "bias": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
    }
    yield JSON.encode(header)
    yield JSON.encode({"metadata": {"total_size": 32}, "weight_map": {"weight": "a.safetensors", "bias": "b/c"}})


TARGET = Target(check, seeds, JSON)
