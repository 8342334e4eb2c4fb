"""Reads a model's folder. Tensors are read one at a time, so a pod reads only those of its own part."""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from quartet_server.kernels.backend import Projection
from quartet_server.kernels.quantized import QuantizedWeight, Weight
from quartet_server.models.checkpoint_files import (
    Entry,
    check_readable,
    list_files,
    map_bytes,
    missing_file,
    read_ahead,
    read_config,
    read_entries,
    read_sample,
)
from quartet_server.models.errors import LoadError
from quartet_server.models.quantization.formats import pick_matrix, read_weight, stack_size
from quartet_server.models.quantization.layers import QuantizedLayers
from quartet_server.models.quantization.settings import QuantizationSettings, read_settings
from quartet_server.storage.safetensors_format import (
    StoredTensor,
)

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_DTYPES = {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_QUANTIZED_DTYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}


class QuantizedSizes(NamedTuple):
    """The sizes of some quantised weights."""

    values: int
    file_bytes: int
    packed_bytes: int
    """What they take in a backend's matrices."""


class Checkpoint:
    """A folder with a config.json and safetensors files. Opening it reads only the config and the files' headers.

    In the hub's cache a shard may be absent. If its outline is there, all is known of its tensors but their values.
    If not, only their names are, from the index, which is enough to judge the model before it is downloaded.

    A quantised weight is several stored tensors. Here it is one, under the name that it would have in floats.
    """

    quantization: QuantizationSettings | None = None
    reads_ahead = False
    """Whether a tensor begins to be read when it is asked for. A layer's are then read while its first is uploaded."""
    _quantized: Mapping[str, Mapping[str, str]] = {}
    """The stored tensors of each quantised weight, by their suffixes."""
    _weight_names: Collection[str] = ()
    """The names that models ask for."""
    _absent_tensors: Collection[str] = ()
    """The tensors whose values are not here."""
    _undescribed_files: Collection[Path] = ()
    """The shards of which neither the bytes nor an outline is here."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        check_readable(folder)
        if not (folder / "config.json").is_file():
            raise LoadError(f"There is no config.json in {folder}.")
        if (folder / "adapter_config.json").is_file():  # transformers would apply it, and we would not
            raise LoadError(
                "There is a PEFT adapter (adapter_config.json) beside the weights, and Quartet applies none. Merge it "
                "into the weights with peft's merge_and_unload, or remove it to serve the base model."
            )
        self.config = read_config(folder)
        self.quantization = read_settings(self.config, folder)
        tensors_by_file = list_files(folder)
        entries_by_file = {file: read_entries(file) for file in tensors_by_file}
        self._described = {name: entry for entries in entries_by_file.values() for name, entry in entries.items()}
        self._undescribed_files = [file for file, entries in entries_by_file.items() if not entries]
        indexed_only = [name for file in self._undescribed_files for name in tensors_by_file[file]]
        self._absent_tensors = [
            *indexed_only,
            *(name for name, entry in self._described.items() if entry.sample is not None),
        ]
        self._names = dict.fromkeys([*self._described, *indexed_only])
        self._weight_names = self._names
        if self.quantization:
            layers = QuantizedLayers(self._names)
            self._quantized = layers.parts
            self._weight_names = dict.fromkeys([*layers.plain_names, *layers.parts])

    @property
    def location(self) -> Path:
        """The path by which the download of its files knows it."""
        return self.folder.resolve()

    @property
    def _entries(self) -> dict[str, Entry]:
        for file in self._undescribed_files:
            raise missing_file(file)
        return self._described

    def is_fetched(self, *prefixes: str) -> bool:
        """Tells whether the tensors under the prefixes can be read, and the sizes and samples of all are known."""
        return not self._undescribed_files and not any(name.startswith(prefixes) for name in self._absent_tensors)

    @property
    def knows_names(self) -> bool:
        """A checkpoint of one file has no index. Until that file is fetched, it is taken to hold what it should."""
        return not self._undescribed_files or bool(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._weight_names or not self.knows_names

    def names(self, *prefixes: str) -> list[str]:
        """Returns the names of the tensors under any of the prefixes."""
        return [name for name in self._weight_names if name.startswith(prefixes)]

    def stored_names(self, name: str) -> Collection[str]:
        """Returns the names, in the files, of the tensors that make up a weight."""
        return self._quantized[name].values() if name in self._quantized else (name,)

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def prefix(self, *candidates: str, holding: str = "") -> str:
        """Returns the first candidate that has the tensor `holding` under it, or any tensor if none is named."""
        for prefix in candidates:
            if self.names(prefix + holding) or not self.knows_names:
                return prefix
        raise LoadError(f"The checkpoint has no tensor {candidates[0]}{holding or '*'}.")

    def size(self, *prefixes: str) -> int:
        """Returns the bytes that the tensors under the prefixes take in their files."""
        return sum(map(self._file_bytes, self.names(*prefixes)))

    def largest(self, *prefixes: str) -> int:
        """Returns the bytes of the largest tensor under the prefixes."""
        return max(map(self._file_bytes, self.names(*prefixes)), default=0)

    def reading_bytes(self, *prefixes: str) -> int:
        """Returns the most bytes that it takes to read one of the tensors under the prefixes."""
        return self.largest(*prefixes)

    def quantized_sizes(self, *prefixes: str) -> QuantizedSizes:
        """Returns the sizes of the quantised weights under the prefixes."""
        sizes_by_shapes: dict[object, QuantizedSizes] = {}
        sizes = [QuantizedSizes(0, 0, 0)]
        for name in filter(self.is_quantized, self.names(*prefixes)):
            stored = [self._entries[part].stored for part in self.stored_names(name)]
            shapes = tuple((tensor.shape, tensor.dtype) for tensor in stored)
            if shapes not in sizes_by_shapes:
                count, weight = self._describe_quantized(name)
                values = count * math.prod(weight.shape)
                sizes_by_shapes[shapes] = QuantizedSizes(values, self._file_bytes(name), count * weight.packed_bytes)
            sizes.append(sizes_by_shapes[shapes])
        return QuantizedSizes(*map(sum, zip(*sizes, strict=True)))

    def _file_bytes(self, name: str) -> int:
        return sum(self._entries[part].stored.size for part in self.stored_names(name))

    def _describe_quantized(self, name: str) -> tuple[int, QuantizedWeight]:
        """Returns how many matrices a quantised weight is, and one of them on the meta device."""
        stored = {suffix: self._entries[part].stored for suffix, part in self._quantized[name].items()}
        dtypes = {suffix: _dtype_of(name, tensor, _QUANTIZED_DTYPES) for suffix, tensor in stored.items()}
        parts = {suffix: torch.empty(stored[suffix].shape, dtype=dtypes[suffix], device="meta") for suffix in stored}
        count = stack_size(parts)
        if count is None:
            return 1, self._read_quantized(name, parts)
        # Only the model knows which way a stack lies. The wrong way, if it can be read at all, has far more scales.
        readings = []
        for transposed in (False, True):
            with contextlib.suppress(LoadError):
                readings.append(self._read_quantized(name, parts, 0, transposed))
        readings = readings or [self._read_quantized(name, parts, 0)]  # which raises
        return count, min(readings, key=lambda weight: weight.packed_bytes)

    def _read_quantized(
        self, name: str, parts: Mapping[str, Tensor], index: int | None = None, transposed: bool = False
    ) -> QuantizedWeight:
        assert self.quantization
        try:
            return read_weight(parts if index is None else pick_matrix(parts, index, transposed), self.quantization)
        except (ValueError, KeyError, IndexError, RuntimeError, TypeError, ZeroDivisionError) as error:
            raise LoadError(f"The quantised weight {name} cannot be read: {error}.") from error

    def weight(self, name: str) -> Weight:
        """Returns a tensor of any shape, which stays quantised if it is."""
        return self._read_quantized(name, self._parts(name)) if self.is_quantized(name) else self._view(name)

    def stacked_weight(self, name: str, index: int, transposed: bool) -> QuantizedWeight:
        """Returns one matrix of a quantised stack, which if `transposed` is stored as [experts, inputs, outputs]."""
        return self._read_quantized(name, self._parts(name), index, transposed)

    def _parts(self, name: str) -> dict[str, Tensor]:
        return {suffix: self._view(part, _QUANTIZED_DTYPES) for suffix, part in self._quantized[name].items()}

    def shape(self, name: str) -> tuple[int, ...]:
        if self.is_quantized(name):
            return self._describe_quantized(name)[1].shape
        return self._entries[self.stored_name(name, [""])].stored.shape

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
        """Returns a tensor, which must have this shape, as a view of its file. A quantised one is widened.

        The file stays mapped until the tensor is dropped, so copy what is to be kept.
        """
        weight = self._weight_of_shape(name, shape)
        return weight if isinstance(weight, Tensor) else weight.dequantized()

    def _weight_of_shape(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self.weight(name)
        if weight.shape != shape:
            raise LoadError(f"{name} is {tuple(weight.shape)}, but config.json makes it {shape}.")
        return weight

    def _view(self, name: str, further_dtypes: Mapping[str, torch.dtype] = {}) -> Tensor:
        if name not in self._entries:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        data = map_bytes(self._entries[name])
        if self.reads_ahead:
            read_ahead(self._entries[name])
        entry = self._entries[name].stored
        dtype = _dtype_of(name, entry, further_dtypes)
        if entry.start % dtype.itemsize:  # older files are not aligned, and `view` refuses such bytes
            data = torch.frombuffer(data.numpy(), dtype=dtype) if entry.size else torch.empty(0, dtype=dtype)
        return data.view(dtype).view(entry.shape)

    def projection(self, name: str, outputs: int, inputs: int) -> Projection:
        """Returns a linear layer's weight, [outputs, inputs], with its bias if it has one."""
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Projection(self._weight_of_shape(f"{name}.weight", (outputs, inputs)), bias, (name,))

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that most of the checkpoint's bytes are in, leaving out its quantised weights."""
        sizes: Counter[str] = Counter()
        for name, entry in self._entries.items():
            if name in self._weight_names and not self.is_quantized(name):
                sizes[entry.stored.dtype] += entry.stored.size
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
            sample = read_sample(entry) if entry.sample is None else entry.sample
            digest.update(f"{name}:{entry.stored.size}".encode() + sample)
        return digest.hexdigest()


def _dtype_of(name: str, tensor: StoredTensor, further_dtypes: Mapping[str, torch.dtype]) -> torch.dtype:
    dtype = {**_FLOAT_DTYPES, **_OTHER_DTYPES, **further_dtypes}.get(tensor.dtype)
    if dtype is None or math.prod(tensor.shape) * dtype.itemsize != tensor.size:
        raise LoadError(f"{name} is {tensor.dtype} in {tensor.size} bytes, which cannot be read.")
    return dtype
