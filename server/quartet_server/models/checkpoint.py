"""Reads a model's folder. Tensors are read one at a time, so a pod reads only those of its own part."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from quartet_server.kernels.backend import Projection

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_DTYPES = {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_HEADER_LENGTH_BYTES = 8  # a safetensors file opens with the length of its JSON header
_FINGERPRINT_SAMPLE_BYTES = 1024  # taken from the middle of each tensor


class LoadError(Exception):
    """A model cannot be served. The message is for the resource's status."""


@dataclass(frozen=True)
class _TensorInfo:
    """Where a tensor is stored. `start` and `size` are in bytes, and `dtype` is safetensors' name for its type."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


class Checkpoint:
    """A folder with a config.json and safetensors files. Opening it reads only the config and the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise LoadError(f"There is no config.json in {folder}.")
        self._entries = {name: entry for file in self._files() for name, entry in _read_header(file).items()}
        self.config = _read_config(folder)
        if getattr(self.config, "quantization_config", None):
            raise LoadError("The checkpoint is quantised. Use one in float32, float16 or bfloat16.")

    def _files(self) -> list[Path]:
        single_file = self.folder / "model.safetensors"
        if single_file.is_file():
            return [single_file]
        index = self.folder / "model.safetensors.index.json"
        if index.is_file():
            file_names = set(json.loads(index.read_bytes())["weight_map"].values())
            return [self.folder / name for name in sorted(file_names)]
        raise LoadError(f"There is no model.safetensors in {self.folder}. Other formats are not loaded.")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self, *prefixes: str) -> list[str]:
        """Returns the names of the tensors under any of the prefixes."""
        return [name for name in self._entries if name.startswith(prefixes)]

    def prefix(self, *candidates: str, holding: str = "") -> str:
        """Returns the first candidate that has the tensor `holding` under it, or any tensor if none is named."""
        for prefix in candidates:
            if self.names(prefix + holding):
                return prefix
        raise LoadError(f"The checkpoint has no tensor {candidates[0]}{holding or '*'}.")

    def size(self, *prefixes: str) -> int:
        """Returns the bytes that the tensors under the prefixes take in their files."""
        return sum(self._entries[name].size for name in self.names(*prefixes))

    def largest(self, *prefixes: str) -> int:
        """Returns the bytes of the largest tensor under the prefixes."""
        return max((self._entries[name].size for name in self.names(*prefixes)), default=0)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[self.stored_name(name, [""])].shape

    def stored_name(self, name: str, prefixes: Sequence[str]) -> str:
        """Returns the full name under which a tensor is stored, trying each prefix in turn."""
        # Older checkpoints call a norm's weight and bias its gamma and beta.
        older_name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        for prefix in prefixes:
            for candidate in (prefix + name, prefix + older_name):
                if candidate in self:
                    return candidate
        raise LoadError(f"The checkpoint has no tensor {prefixes[0]}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor, which must have this shape, as a view of its file.

        The file stays mapped until the tensor is dropped, so copy what is to be kept.
        """
        if name not in self._entries:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        entry = self._entries[name]
        if entry.shape != shape:
            raise LoadError(f"{name} is {entry.shape}, but config.json makes it {shape}.")
        dtype = (_FLOAT_DTYPES | _OTHER_DTYPES).get(entry.dtype)
        if dtype is None or math.prod(shape) * dtype.itemsize != entry.size:
            raise LoadError(f"{name} is {entry.dtype} in {entry.size} bytes, which cannot be read.")
        # safetensors' own reader would parse the header again for each tensor, or keep all that was read mapped.
        data = torch.from_file(str(entry.file), size=entry.start + entry.size, dtype=torch.uint8)[entry.start :]
        if entry.start % dtype.itemsize:  # torch cannot view bytes that are not aligned for the type
            data = data.clone()
        return data.view(dtype).view(shape)

    def projection(self, name: str, outputs: int, inputs: int) -> Projection:
        """Returns a linear layer's weight, [outputs, inputs], with its bias if it has one."""
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Projection(self.tensor(f"{name}.weight", outputs, inputs), bias, (name,))

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that most of the checkpoint's bytes are in."""
        sizes: Counter[str] = Counter()
        for entry in self._entries.values():
            sizes[entry.dtype] += entry.size
        commonest = max(sizes, key=sizes.__getitem__)
        if commonest not in _FLOAT_DTYPES:
            raise LoadError(f"The checkpoint's weights are {commonest}. Use one in float32, float16 or bfloat16.")
        return _FLOAT_DTYPES[commonest]

    @cached_property
    def generation_config(self) -> Any:
        if (self.folder / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_pretrained(self.folder)
        return transformers.GenerationConfig.from_model_config(self.config)

    def fingerprint(self) -> str:
        """Hashes the configuration and a sample of every tensor, which is quick and tells fine-tunes apart."""
        digest = hashlib.sha256()
        patterns = ("*config.json", "[0-9]*/config.json", "tokenizer.json")  # sentence-transformers numbers its folders
        for file in sorted(file for pattern in patterns for file in self.folder.glob(pattern)):
            digest.update(file.read_bytes())
        for name, entry in sorted(self._entries.items()):
            with entry.file.open("rb", buffering=0) as stream:
                stream.seek(entry.start + entry.size // 2)
                sample = stream.read(min(_FINGERPRINT_SAMPLE_BYTES, entry.size // 2))
            digest.update(f"{name}:{entry.size}".encode() + sample)
        return digest.hexdigest()


def _read_config(folder: Path) -> Any:
    values, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if values.get("model_type") == "GLiClass":  # transformers does not know it
        return SimpleNamespace(**values)
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _read_header(file: Path) -> dict[str, _TensorInfo]:
    """Lists the tensors of a safetensors file, and checks that they all lie inside it."""
    damaged = LoadError(f"{file} is damaged, or was not fully copied. Is it a Git LFS pointer?")
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_HEADER_LENGTH_BYTES), "little")
        try:
            header = json.loads(stream.read(length if length < _MAX_HEADER_BYTES else 0))
        except ValueError as error:
            raise damaged from error
    data_start = _HEADER_LENGTH_BYTES + length
    entries = {}
    for name, tensor in header.items():
        if name != "__metadata__":
            start, end = tensor["data_offsets"]
            entries[name] = _TensorInfo(file, tensor["dtype"], tuple(tensor["shape"]), data_start + start, end - start)
    if not entries or any(entry.size < 0 or entry.start < data_start for entry in entries.values()):
        raise damaged
    if max(entry.start + entry.size for entry in entries.values()) > file.stat().st_size:
        raise damaged
    return entries
