"""Finds a model's tensors in a checkpoint, which may name and arrange them otherwise. transformers says how."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from quartet_server.kernels.backend import Projection
from quartet_server.kernels.quantized import Weight, concatenated, dense
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.generic.experts import is_transposed

_COMPUTED = (r"rotary_emb\.inv_freq", r"position_ids$")
"""Old checkpoints store these buffers, which models now compute."""


@dataclass
class _Source:
    """The stored tensors from which one or more of a model's tensors are made."""

    first_target: str
    converter: Any = None
    """What makes them, or None for one tensor that is stored as it is."""
    names_by_pattern: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def names(self) -> list[str]:
        return [name for names in self.names_by_pattern.values() for name in names]


class StoredTensors:
    """The `Tensors` of a checkpoint. `model` is the skeleton, with all of its towers."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint = checkpoint
        self._model = model
        self._tied: dict[str, str] = model.all_tied_weights_keys
        self._sources: dict[str, _Source] = {}
        self._converted: tuple[_Source | None, dict[str, Any]] = (None, {})
        """The last source that was converted whole, and its results."""
        self._unplaced: list[str] = []
        self._find_sources()

    def prefixes_of(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns the prefixes of just what these tensors of the model are made from. Raises if one is not stored."""
        checkpoint = self._checkpoint
        used = {stored for name in names for stored in self._source(name).names}
        unused = [name for name in checkpoint.names("") if name not in used]
        # They must cover both the name of a quantised weight, and those of its stored tensors.
        return _covering_prefixes([*used, *(part for name in used for part in checkpoint.stored_names(name))], unused)

    def unexpected_names(self) -> list[str]:
        """Returns the stored tensors that the model has no place for, but for those that transformers knows of."""
        known = [*(self._model._keys_to_ignore_on_load_unexpected or ()), *_COMPUTED]
        return [name for name in self._unplaced if not any(re.search(pattern, name) for pattern in known)]

    def identity(self, name: str) -> str:
        """transformers does not tie two tensors that are both stored and that differ, whatever the config says."""
        other = self._tied.get(name)
        if other is None or self._source(name) is self._source(other):
            return other or name
        return other if torch.equal(self._read(name), self._read(other)) else name

    def projection(self, layer: str, shape: torch.Size, bias_shape: torch.Size | None) -> Projection:
        bias = None if bias_shape is None else self._read_as(f"{layer}.bias", bias_shape)
        name = f"{layer}.weight"
        source = self._source(name)
        weight = self._quantized(source, dim=0) or self._read(name)
        _check_shape(name, weight, shape)
        return Projection(weight, bias, tuple(source.names))

    def expert(self, name: str, shape: torch.Size, has_bias: bool, index: int) -> Projection:
        source = self._source(name)
        lists = source.names_by_pattern.values()
        bias = self._read(f"{name}_bias", keep=False)[index] if has_bias else None
        if len(source.names) == 1 and self._checkpoint.is_quantized(source.names[0]):
            return Projection(self._from_quantized_stack(name, shape, index), bias, tuple(source.names))
        if source.converter is None or any(len(names) != shape[0] for names in lists):
            return Projection(self._read_as(name, shape)[index], bias, tuple(source.names))
        # Each expert is stored apart. Converted alone, it becomes a stack of one.
        own = defaultdict(list, {pattern: [names[index]] for pattern, names in source.names_by_pattern.items()})
        own_source = _Source(source.first_target, source.converter, own)
        weight = self._quantized(own_source, dim=1) or self._convert(own_source)[name][0]
        _check_shape(name, weight, shape[1:])
        return Projection(weight, bias, tuple(own_source.names))

    def tensor(self, name: str, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._read_as(name, like.shape).to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _from_quantized_stack(self, name: str, shape: torch.Size, index: int) -> Weight:
        """Returns one matrix as [outputs, inputs]. The stack is stored as the model has it, or else transposed."""
        source = self._source(name)
        transposed = is_transposed(self._model.get_submodule(name.rpartition(".")[0]))
        wanted = (shape[2], shape[1]) if transposed else shape[1:]
        read = partial(self._checkpoint.stacked_weight, source.names[0], index)
        for operation in source.converter.operations if source.converter else ():
            if not isinstance(operation, Transpose) or {operation.dim0 % 3, operation.dim1 % 3} != {1, 2}:
                raise LoadError(f"{source.names[0]} is quantised in a layout that is not supported.")
            if operation.check_dims:  # transformers then transposes it only if it does not fit as it is
                with contextlib.suppress(LoadError):
                    weight = read(transposed)
                    if weight.shape == wanted:
                        return weight
            transposed = not transposed
        weight = read(transposed)
        _check_shape(name, weight, wanted)
        return weight

    def _quantized(self, source: _Source, dim: int) -> Weight | None:
        """Returns a weight as it is quantised, if its conversion at most joins outputs, which are along `dim`."""
        if not all(map(self._checkpoint.is_quantized, source.names)):
            return None
        names = source.names
        if source.converter:
            for operation in source.converter.operations:
                joins_outputs = isinstance(operation, Concatenate) and operation.dim == dim
                if not joins_outputs and not (dim and isinstance(operation, MergeModulelist)):
                    return None
            names = [name for pattern in source.converter.source_patterns for name in source.names_by_pattern[pattern]]
        return concatenated([self._checkpoint.weight(name) for name in names])

    def _find_sources(self) -> None:
        """Places each stored tensor as `from_pretrained` does."""
        model = self._model
        wanted = model.state_dict()
        # A language model that was built without its towers is looked for where the whole model has it.
        is_part = type(model.config) is not type(self._checkpoint.config)
        transforms = get_model_conversion_mapping(model, {r"^model\.language_model\.": "model."} if is_part else None)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        converter_by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for stored in sorted(self._checkpoint.names(""), key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted and stored in wanted:
                name, pattern = stored, None
            if name not in wanted:
                self._unplaced += [] if is_part else [stored]
                continue
            source = self._sources.setdefault(name, _Source(name, converter_by_pattern.get(pattern)))
            source.names_by_pattern[pattern or stored].append(stored)
            for target in source.converter.target_patterns[1:] if source.converter else ():
                self._sources[name.replace(source.converter.target_patterns[0], target)] = source

    def _stored_as(self, name: str) -> str:
        """Returns the name, among this one and those that are tied to it, for which the checkpoint has a tensor."""
        if name in self._sources:
            return name
        origin = self._tied.get(name, name)
        for candidate in (origin, *(target for target in self._tied if self._tied[target] == origin)):
            if candidate in self._sources:
                return candidate
        raise LoadError(f"The checkpoint has no tensor {name}.")

    def _source(self, name: str) -> _Source:
        return self._sources[self._stored_as(name)]

    def _read_as(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self._read(name)
        _check_shape(name, tensor, shape)
        return tensor

    def _read(self, name: str, keep: bool = True) -> Tensor:
        """Returns a tensor. A conversion's results are kept, if asked, since the next read is often of them too."""
        name = self._stored_as(name)
        source = self._sources[name]
        if source.converter is None:
            return self._view(source.names[0])
        converted_source, results = self._converted
        if converted_source is not source:
            results = self._convert(source)
        if keep:
            self._converted = (source, results)
        tensor: Tensor = results[name]
        return tensor

    def _convert(self, source: _Source) -> dict[str, Tensor]:
        converter = copy.deepcopy(source.converter)
        for pattern, names in source.names_by_pattern.items():
            for stored in names:
                converter.add_tensor(source.first_target, stored, pattern, partial(self._view, stored))
        results = converter.convert(source.first_target, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def _view(self, stored: str) -> Tensor:
        return dense(self._checkpoint.weight(stored))


def _check_shape(name: str, tensor: Weight, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise LoadError(f"{name} is {tuple(tensor.shape)}, but config.json makes it {tuple(shape)}.")


def _covering_prefixes(wanted: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    """Returns the shortest prefixes under which all the wanted names lie, and none of the others."""

    def prefixes_of(name: str) -> list[str]:
        return ["", *(name[: match.end()] for match in re.finditer(r"\.", name)), name]

    mixed = {prefix for name in others for prefix in prefixes_of(name)}
    return tuple(sorted({next(prefix for prefix in prefixes_of(name) if prefix not in mixed) for name in wanted}))
