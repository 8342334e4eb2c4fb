"""Parsing the header of a GGUF file: its metadata, and where its tensors lie. This needs no torch."""

import math
import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from quartet_server.storage.safetensors_format import DamagedFileError, StoredTensor

SUFFIX = ".gguf"

_FIRST_READ_BYTES = 1 << 20
_MAX_HEADER_BYTES = 128 << 20  # the largest vocabularies take a tenth of this
_MAX_DIMENSIONS = 4
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

# The types of the metadata's values: the numbers by their codes in `struct`, and then the two of varying size.
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    """One of ggml's types. A row of a tensor is a run of blocks."""

    number: int
    block_values: int
    block_bytes: int


TYPES = {
    "F32": TensorType(0, 1, 4),
    "F16": TensorType(1, 1, 2),
    "BF16": TensorType(30, 1, 2),
    "Q8_0": TensorType(8, 32, 34),
    "Q4_0": TensorType(2, 32, 18),
    "Q4_1": TensorType(3, 32, 20),
    "Q5_0": TensorType(6, 32, 22),
    "Q5_1": TensorType(7, 32, 24),
    "Q2_K": TensorType(10, 256, 84),
    "Q3_K": TensorType(11, 256, 110),
    "Q4_K": TensorType(12, 256, 144),
    "Q5_K": TensorType(13, 256, 176),
    "Q6_K": TensorType(14, 256, 210),
    "IQ4_NL": TensorType(20, 32, 18),
    "IQ4_XS": TensorType(23, 256, 136),
    "MXFP4": TensorType(39, 32, 17),
}
"""The types that are read. A tensor of any other is listed under its type's name, with a size of 0."""

_TYPE_NAMES = {
    **{kind.number: name for name, kind in TYPES.items()},
    **{9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"},
    **{24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4"},
    **{41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"},
}


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    """Their shapes are in torch's order, which is the reverse of the file's."""
    data: bytes
    """The header as the file has it."""


class _CutShortError(Exception):
    """The header goes on beyond the bytes that are at hand."""


def split_names(name: str) -> list[str]:
    """Returns the names of all the files of a model, given any one. Most models have one, and large ones are split."""
    match = _SPLIT_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{index:05}-of-{match[2]}{SUFFIX}" for index in range(1, int(match[2]) + 1)]


def advice_for_folder(names: Collection[str]) -> str | None:
    """For a folder whose only weights are in GGUF, returns the rest of a sentence that says to name one file."""
    files = [name for name in names if name.endswith(SUFFIX) and "mmproj" not in name]
    if not files or any(name.endswith(".safetensors") for name in names):
        return None
    example = min(files, key=lambda name: ("q4_k_m" not in name.lower(), name))
    return f"has its weights in GGUF. End the uri with one file, such as {example}."


def next_span(opening: bytes, file_size: int) -> range:
    """Returns the bytes to read next of a file whose header has not ended yet. No field tells a header's length."""
    if len(opening) >= min(file_size, _MAX_HEADER_BYTES):
        raise DamagedFileError("its header does not end" if opening else "it is empty")
    return range(len(opening), min(file_size, max(_FIRST_READ_BYTES, 2 * len(opening))))


def parse_gguf_header(opening: bytes, file_size: int) -> GgufHeader | None:
    """Parses a file's first bytes, and checks that its tensors lie inside it. Returns None if more are needed."""
    try:
        return _parse(_Cursor(opening), file_size)
    except _CutShortError:
        return None
    except UnicodeDecodeError as error:
        raise DamagedFileError("its header has text that is not UTF-8") from error


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise _CutShortError
        return self.data[start : self.position]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(_LENGTH.size))[0]).decode()

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self.numbers("I")
        return self._values(kind, *self.numbers("Q"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBER_CODES:
            raise DamagedFileError(f"its metadata has a value of the unknown type {kind}")
        return list(self.numbers(_NUMBER_CODES[kind], count))


def _parse(cursor: _Cursor, file_size: int) -> GgufHeader:
    if cursor.take(4) != b"GGUF":
        raise DamagedFileError("it does not begin with a GGUF header")
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        raise DamagedFileError("it is not in version 2 or 3 of GGUF, in little-endian order")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    listed = [_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise DamagedFileError("its alignment is not a positive number")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, tensor in listed:
        if name in tensors:
            raise DamagedFileError(f"it lists the tensor {name[:200]} twice")
        if data_start + tensor.start + tensor.size > file_size:
            raise DamagedFileError(f"the tensor {name[:200]} does not lie inside it")
        tensors[name] = StoredTensor(tensor.dtype, tensor.shape, data_start + tensor.start, tensor.size)
    return GgufHeader(metadata, tensors, cursor.data[: cursor.position])


def _tensor_entry(cursor: _Cursor) -> tuple[str, StoredTensor]:
    """Reads one tensor's entry, whose start is counted from the end of the header."""
    name = cursor.string()
    (dimensions,) = cursor.numbers("I")
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise DamagedFileError(f"the tensor {name[:200]} has {dimensions} dimensions")
    shape = cursor.numbers("Q", dimensions)[::-1]
    (number,) = cursor.numbers("I")
    (start,) = cursor.numbers("Q")
    type_name = _TYPE_NAMES.get(number, f"type {number}")
    kind = TYPES.get(type_name, TensorType(number, 1, 0))
    if 0 in shape or shape[-1] % kind.block_values:
        raise DamagedFileError(f"the tensor {name[:200]} cannot be {shape} in {type_name}")
    return name, StoredTensor(type_name, shape, start, math.prod(shape) // kind.block_values * kind.block_bytes)
