"""Fills a model's skeleton with one rank's weights, one tensor at a time."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quartet_server.kernels.backend import Matrix, Projection
from quartet_server.kernels.quantized import dense
from quartet_server.models.generic.experts import group_experts, is_experts
from quartet_server.models.generic.latent import has_latent, keep_latent
from quartet_server.models.generic.tp_plan import Cut, block_of
from quartet_server.models.lora import layer_name
from quartet_server.models.sharding import MatrixFactory, Sharder


class Tensors(Protocol):
    """A model's tensors, by the names that they have in the model. Each method is given the shape to expect."""

    def identity(self, name: str) -> str:
        """Returns a name that is the same for tensors that are tied."""

    def projection(self, layer: str, shape: torch.Size, bias_shape: torch.Size | None) -> Projection:
        """Returns the `weight` and the `bias` of a module."""

    def expert(self, name: str, shape: torch.Size, has_bias: bool, index: int) -> Projection:
        """Returns one matrix of a stack."""

    def tensor(self, name: str, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns a tensor that the model may keep."""


@dataclass(frozen=True)
class Layout:
    """The choices that go into an assembly. Each is by the name of a module."""

    cuts: Mapping[str, Cut] = field(default_factory=dict)
    kv_heads: Mapping[str, int] = field(default_factory=dict)
    unpacked: Collection[str] = ()
    """The linear layers and embeddings that stay as they are, since the model reads their weights itself."""
    adaptable: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The linear layers that LoRA adapters may add to, with their outputs and inputs."""


class Assembly:
    """Puts matrices in place of a skeleton's large weights, and plain tensors in place of the others."""

    def __init__(self, model: Any, tensors: Tensors, sharder: Sharder, layout: Layout) -> None:
        self._model = model
        self._tensors = tensors
        self._sharder = sharder
        self._backend = sharder.backend
        self._layout = layout
        self._stored_names = set(model.state_dict())
        self._matrices: dict[tuple[str, bool], Matrix] = {}
        """The matrices so far, by their weight's identity and whether they have a bias."""
        self._layer_by_identity = {tensors.identity(f"{name}.weight"): name for name in layout.adaptable}
        """By this an embedding finds the output head that it shares its matrix with."""

    def run(self, *, is_tower: bool = False) -> None:
        """A tower has neither an output head nor a table of tokens."""
        model = self._model
        head = None if is_tower else model.get_output_embeddings()
        vocabulary = math.inf if is_tower else model.get_input_embeddings().num_embeddings
        for name, module in list(model.named_modules()):
            if is_experts(module):
                self._group_experts(name, module)
            elif has_latent(module):
                self._keep_latent(name, module)
        for name, module in list(model.named_modules()):
            if name in self._layout.unpacked:
                continue
            if type(module) in (nn.Linear, Conv1D):
                factory = self._sharder.vocab_parallel if module is head else self._factory(name)
                model.set_submodule(name, self._matrix(name, module, factory))
            elif isinstance(module, nn.Embedding) and module.num_embeddings >= vocabulary:
                _pack_embedding(module, self._matrix(name, module, self._sharder.vocab_parallel))
        self._fill_the_rest()

    def _factory(self, name: str) -> MatrixFactory:
        sharder = self._sharder
        match self._layout.cuts.get(name):
            case Cut.OUTPUTS:
                return sharder.column_parallel
            case Cut.KV_HEADS:
                return partial(sharder.kv_parallel, self._layout.kv_heads[block_of(name)])
            case Cut.INPUTS:
                return sharder.row_parallel
            case Cut.GATHERED:
                return sharder.gathered
        return self._backend.matrix

    def _matrix(self, name: str, module: Any, factory: MatrixFactory) -> Matrix:
        bias = getattr(module, "bias", None)
        key = (self._tensors.identity(f"{name}.weight"), bias is not None)
        if key not in self._matrices:
            projection = self._tensors.projection(name, module.weight.shape, None if bias is None else bias.shape)
            if type(module) is Conv1D:
                projection = Projection(dense(projection.weight).T, projection.bias, projection.names)
            layer = self._layer_by_identity.get(key[0], "") if isinstance(module, nn.Embedding) else name
            if layer in self._layout.adaptable:
                projection = projection.as_layer(layer_name(layer))
            matrix = factory(projection)
            if not hasattr(matrix, "weight"):  # models ask a weight for its type and device, and `probe` for no more
                not_a_number = torch.full((), torch.nan, dtype=self._backend.dtype, device=self._backend.device)
                matrix.weight = not_a_number.expand(module.weight.shape)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _group_experts(self, name: str, experts: Any) -> None:
        def read(stack: str, index: int) -> Projection:
            has_bias = getattr(experts, "has_bias", False)
            return self._tensors.expert(f"{name}.{stack}", getattr(experts, stack).shape, has_bias, index)

        group_experts(self._model.get_submodule(block_of(name)), experts, read, self._sharder)

    def _keep_latent(self, name: str, attention: Any) -> None:
        layer = f"{name}.kv_b_proj"
        backend = self._backend
        weight = self._tensors.tensor(f"{layer}.weight", attention.kv_b_proj.weight, backend.dtype, backend.device)
        if self._layout.cuts.get(layer) is Cut.OUTPUTS:
            weight = _own_copy(weight[self._sharder.tp_group.cut(len(weight))])
        keep_latent(attention, weight)

    def _fill_the_rest(self) -> None:
        """Reads every tensor that is still to be read, and moves the computed ones to the backend's device."""
        backend = self._backend
        wide = [f"*{pattern}*" for pattern in self._model._get_dtype_plan(backend.dtype)]
        by_identity: dict[str, Tensor] = {}
        for path, module in self._model.named_modules():
            if isinstance(module, Matrix):
                continue
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                full_name = f"{path}.{name}".lstrip(".")
                if full_name in self._stored_names:
                    keeps_dtype = not tensor.is_floating_point() or any(map(partial(fnmatch, full_name), wide))
                    identity = self._tensors.identity(full_name)
                    if identity not in by_identity:
                        dtype = tensor.dtype if keeps_dtype else backend.dtype
                        read = self._tensors.tensor(full_name, tensor, dtype, backend.device)
                        is_parameter = isinstance(tensor, nn.Parameter)
                        by_identity[identity] = nn.Parameter(read, requires_grad=False) if is_parameter else read
                    setattr(module, name, by_identity[identity])
                elif tensor.device.type != backend.device.type:
                    setattr(module, name, tensor.to(backend.device))


def _own_copy(part: Tensor) -> Tensor:
    """Copies a part of a tensor, so that the whole is freed. A probe's tensors have one number, and are not copied."""
    return part.clone() if any(part.stride()) else part


class _PackedEmbedding(nn.Embedding):
    """An embedding that looks its rows up in a matrix."""

    table: Matrix

    def forward(self, input: Tensor) -> Tensor:
        return torch.unflatten(self.table.rows(input.flatten().long().contiguous()), 0, input.shape)


@cache
def _packed_class(embedding_class: type) -> type:
    """A model's embedding may scale what it looks up. So ours goes beneath its class, and not in place of it."""
    if embedding_class is nn.Embedding:
        return _PackedEmbedding
    return type(embedding_class.__name__, (embedding_class, _PackedEmbedding), {})


def _pack_embedding(embedding: Any, table: Matrix) -> None:
    embedding_class: type = type(embedding)
    embedding.__class__ = _packed_class(embedding_class)
    del embedding.weight
    embedding.table = table
    embedding.__dict__["weight"] = table.weight
