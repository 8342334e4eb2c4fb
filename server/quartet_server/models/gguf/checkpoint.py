"""A GGUF file, or the files of a split one, as a `Checkpoint`."""

import hashlib
import math
from collections import Counter
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quartet_server.kernels.quantized import QuantizedWeight, Weight
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.checkpoint_files import Entry, map_bytes, missing_file, read_sample
from quartet_server.models.errors import DamagedCheckpointError, LoadError
from quartet_server.models.gguf.blocks import read_blocks
from quartet_server.models.gguf.config import read_config, scale_rope
from quartet_server.models.gguf.names import ROPE_FACTORS, checkpoint_name
from quartet_server.models.gguf.tokenizer import tokenizer_folder
from quartet_server.storage.gguf_format import TYPES, GgufHeader, next_span, parse_gguf_header, split_names
from quartet_server.storage.outlines import read_outline
from quartet_server.storage.safetensors_format import DamagedFileError, StoredTensor

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_EXPERTS = 4096
_INTERLEAVED_ROPE = ("llama", "mixtral", "granite")
"""In these models' heads llama.cpp rotates neighbours, and transformers halves. So a file's rows are permuted."""


class GgufCheckpoint(Checkpoint):
    """Has the tensors under transformers' names and in its layout, with each expert apart.

    Its `folder` is not the file's, but one with the tokenizer's files, which are made from the metadata.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        headers = {path: _read_header(path) for path in map(file.with_name, split_names(file.name))}
        metadata = next(iter(headers.values())).metadata
        if (metadata.get("split.count") or 1) != len(headers):
            raise LoadError(f"{file.name} is part of a split model. Keep the names that end in -0000N-of-0000M.gguf.")
        entries: dict[str, Entry] = {}
        for path, header in headers.items():
            sample = None if path.is_file() else b""
            entries |= {name: Entry(path, tensor, sample) for name, tensor in header.tensors.items()}
        self.config = read_config(metadata, {name: entry.stored for name, entry in entries.items()})
        _check_types(entries)
        self._rope_factors = entries.pop(ROPE_FACTORS, None)
        if self._rope_factors and self._rope_factors.sample is None:
            scale_rope(self.config, _floats(self._rope_factors).float())
        self._described = {}
        for name, entry in entries.items():
            new_name = checkpoint_name(name, self.config.model_type, self.config.num_hidden_layers)
            self._described |= _by_expert(new_name, entry) if "{}" in new_name else {new_name: entry}
        self._weight_names = self._names = dict.fromkeys(self._described)
        self._absent_tensors = [name for name, entry in self._described.items() if entry.sample is not None]
        self._quantized = {
            name: {"weight": name} for name, entry in self._described.items() if entry.stored.dtype not in _FLOAT_DTYPES
        }
        self._header_digest = hashlib.sha256(b"".join(header.data for header in headers.values())).digest()
        self.folder = tokenizer_folder(metadata)

    @property
    def location(self) -> Path:
        return self._file.parent.resolve() / self._file.name  # the file itself may be a link to one of the hub's blobs

    @cached_property
    def dtype(self) -> torch.dtype:
        """Norms are in float32 in any file, so they do not tell. A quantised model runs in bfloat16."""
        sizes: Counter[str] = Counter()
        for entry in self._described.values():
            sizes[entry.stored.dtype] += entry.stored.size
        return _FLOAT_DTYPES.get(max(sizes, key=sizes.__getitem__), torch.bfloat16)

    def weight(self, name: str) -> Weight:
        entry = self._described.get(name)
        if entry is None:
            raise LoadError(f"The GGUF file has no tensor for {name}.")
        if self.is_quantized(name):
            rows = map_bytes(entry).view(entry.stored.shape[0], -1)
            return read_blocks(self._in_halves(name, rows), entry.stored.dtype)
        tensor = self._in_halves(name, _floats(entry))
        if self.config.model_type == "gemma3_text" and name.endswith("norm.weight"):
            return tensor.float() - 1  # which Gemma's norms add again
        return tensor

    def _in_halves(self, name: str, rows: Tensor) -> Tensor:
        """Puts the rows of each head of queries or keys back in transformers' order."""
        config = self.config
        if config.model_type not in _INTERLEAVED_ROPE or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        if len(rows) % config.head_dim or config.head_dim % 2:
            raise LoadError(f"{name} has {len(rows)} rows, which are no heads of {config.head_dim}.")
        return torch.unflatten(rows, 0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    def _describe_quantized(self, name: str) -> tuple[int, QuantizedWeight]:
        stored = self._described[name].stored
        rows = torch.empty(stored.shape[0], stored.size // stored.shape[0], dtype=torch.uint8, device="meta")
        return 1, read_blocks(rows, stored.dtype)

    def reading_bytes(self, *prefixes: str) -> int:
        """Until a quantised weight is packed, it takes a byte for each code."""
        codes = (
            math.prod(self._described[name].stored.shape) for name in self.names(*prefixes) if self.is_quantized(name)
        )
        return self.largest(*prefixes) + max(codes, default=0)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._header_digest)
        for entry in filter(None, (*self._described.values(), self._rope_factors)):
            digest.update(read_sample(entry) if entry.sample is None else entry.sample)
        return digest.hexdigest()


def _read_header(file: Path) -> GgufHeader:
    """Reads the header from the file, or else from its outline in the hub's cache."""
    try:
        if not file.is_file():
            outline = read_outline(file)
            header = parse_gguf_header(outline.header, outline.file_size) if outline else None
            if header is None:
                raise missing_file(file)
            return header
        size = file.stat().st_size
        opening = b""
        with file.open("rb") as stream:
            while (header := parse_gguf_header(opening, size)) is None:
                span = next_span(opening, size)
                opening += stream.read(len(span))
                size = size if len(opening) == span.stop else len(opening)  # it has been cut meanwhile
        return header
    except DamagedFileError as error:
        raise DamagedCheckpointError(f"{file} is damaged, or was not fully copied: {error}. Copy it again.") from error


def _check_types(entries: dict[str, Entry]) -> None:
    unknown = sorted({entry.stored.dtype for entry in entries.values()} - TYPES.keys())
    if unknown:
        raise LoadError(
            f"The GGUF file has tensors in {', '.join(unknown[:10])}, which Quartet does not read. Use a file that has "
            f"only {', '.join(TYPES)}, such as a Q4_K_M."
        )
    for name, entry in entries.items():
        is_quantized = entry.stored.dtype not in _FLOAT_DTYPES
        if is_quantized and (name == ROPE_FACTORS or len(entry.stored.shape) != (3 if "_exps." in name else 2)):
            raise LoadError(f"The GGUF file's {name[:200]} cannot be {entry.stored.shape} in {entry.stored.dtype}.")


def _by_expert(name: str, stack: Entry) -> dict[str, Entry]:
    stored = stack.stored
    if len(stored.shape) != 3 or stored.shape[0] > _MOST_EXPERTS:
        raise LoadError(f"The GGUF file's {name.format('*')} is {stored.shape}, which is no stack of experts.")
    size = stored.size // stored.shape[0]
    return {
        name.format(index): Entry(
            stack.file, StoredTensor(stored.dtype, stored.shape[1:], stored.start + index * size, size), stack.sample
        )
        for index in range(stored.shape[0])
    }


def _floats(entry: Entry) -> Tensor:
    data = map_bytes(entry)
    dtype = _FLOAT_DTYPES[entry.stored.dtype]
    return (data.clone() if entry.stored.start % dtype.itemsize else data).view(dtype).view(entry.stored.shape)
