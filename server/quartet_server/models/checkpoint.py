"""A model's folder. Tensors are read one at a time, so a pod reads only those of its own part."""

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

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHERS = {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_MOST_HEADER_BYTES = 100 << 20  # the format's own limit
_SAMPLE_BYTES = 1024


class LoadError(Exception):
    """A model cannot be served. The message is for the resource's status."""


@dataclass(frozen=True)
class _Entry:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise LoadError(f"There is no config.json in {folder}.")
        self._entries = {name: entry for file in self._files() for name, entry in _read_header(file).items()}
        self.config = _read_config(folder)
        if getattr(self.config, "quantization_config", None):
            raise LoadError("The checkpoint is quantised. Use one in float32, float16 or bfloat16.")

    def _files(self) -> list[Path]:
        if (single := self.folder / "model.safetensors").is_file():
            return [single]
        if (index := self.folder / "model.safetensors.index.json").is_file():
            return [self.folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        raise LoadError(f"There is no model.safetensors in {self.folder}. Other formats are not loaded.")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self, *prefixes: str) -> list[str]:
        return [name for name in self._entries if name.startswith(prefixes)]

    def prefix(self, *candidates: str, holding: str = "") -> str:
        """The first that has tensors under it, or that has the one named."""
        if found := next((prefix for prefix in candidates if self.names(prefix + holding)), None):
            return found
        raise LoadError(f"The checkpoint has no tensor {candidates[0]}{holding or '*'}.")

    def size(self, *prefixes: str) -> int:
        return sum(self._entries[name].size for name in self.names(*prefixes))

    def largest(self, *prefixes: str) -> int:
        return max((self._entries[name].size for name in self.names(*prefixes)), default=0)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[self.stored_name(name, [""])].shape

    def stored_name(self, name: str, prefixes: Sequence[str]) -> str:
        """Older checkpoints call a norm's weight and bias its gamma and beta."""
        older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        if found := next((prefix + it for prefix in prefixes for it in (name, older) if prefix + it in self), None):
            return found
        raise LoadError(f"The checkpoint has no tensor {prefixes[0]}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A view of the file, which stays mapped until the tensor is dropped. Copy what is to be kept."""
        if name not in self._entries:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        if (entry := self._entries[name]).shape != shape:
            raise LoadError(f"{name} is {entry.shape}, but config.json makes it {shape}.")
        dtype = (_FLOATS | _OTHERS).get(entry.dtype)
        if dtype is None or math.prod(shape) * dtype.itemsize != entry.size:
            raise LoadError(f"{name} is {entry.dtype} in {entry.size} bytes, which cannot be read.")
        # safetensors' own reader would parse the header again for each tensor, or keep all that was read mapped.
        data = torch.from_file(str(entry.file), size=entry.start + entry.size, dtype=torch.uint8)[entry.start :]
        return (data.clone() if entry.start % dtype.itemsize else data).view(dtype).view(shape)

    def projection(self, name: str, outputs: int, inputs: int) -> Projection:
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Projection(self.tensor(f"{name}.weight", outputs, inputs), bias, (name,))

    @cached_property
    def dtype(self) -> torch.dtype:
        """The one that most of its bytes are in."""
        sizes: Counter[str] = Counter()
        for entry in self._entries.values():
            sizes[entry.dtype] += entry.size
        if (most := max(sizes, key=sizes.__getitem__)) not in _FLOATS:
            raise LoadError(f"The checkpoint's weights are {most}. Use one in float32, float16 or bfloat16.")
        return _FLOATS[most]

    @cached_property
    def generation_config(self) -> Any:
        if (self.folder / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_pretrained(self.folder)
        return transformers.GenerationConfig.from_model_config(self.config)

    def fingerprint(self) -> str:
        """Of the configuration and of a sample of every tensor: enough to tell fine-tunes apart, and quick."""
        digest = hashlib.sha256()
        for file in sorted(
            [
                *self.folder.glob("*config.json"),
                *self.folder.glob("[0-9]*/config.json"),
                *self.folder.glob("tokenizer.json"),
            ]
        ):
            digest.update(file.read_bytes())
        for name, entry in sorted(self._entries.items()):
            with entry.file.open("rb", buffering=0) as stream:
                stream.seek(entry.start + entry.size // 2)
                digest.update(f"{name}:{entry.size}".encode() + stream.read(min(_SAMPLE_BYTES, entry.size // 2)))
        return digest.hexdigest()


def _read_config(folder: Path) -> Any:
    values, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    if values.get("model_type") == "GLiClass":  # transformers does not know it
        return SimpleNamespace(**values)
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _read_header(file: Path) -> dict[str, _Entry]:
    damaged = LoadError(f"{file} is damaged, or was not fully copied. Is it a Git LFS pointer?")
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(length if length < _MOST_HEADER_BYTES else 0))
        except ValueError as error:
            raise damaged from error
    entries = {}
    for name, tensor in header.items():
        if name != "__metadata__":
            start, end = tensor["data_offsets"]
            entries[name] = _Entry(file, tensor["dtype"], tuple(tensor["shape"]), 8 + length + start, end - start)
    if not entries or any(it.size < 0 or it.start < 8 + length for it in entries.values()):
        raise damaged
    if max(entry.start + entry.size for entry in entries.values()) > file.stat().st_size:
        raise damaged
    return entries
