"""Loads transformers' own modules from a checkpoint, and makes them run on a backend's matrices and attention."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.encoder import Tile
from quartet_server.kernels.backend import Backend, Matrix, Projection
from quartet_server.kernels.transfer import upload
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.sharding import MatrixFactory, Sharder

ModuleT = TypeVar("ModuleT", bound=nn.Module)

ENCODER_ATTENTION = "quartet_encoder"
"""The name under which transformers finds `_encoder_attention`."""


@dataclass(frozen=True)
class Weights:
    """Loads this rank's shard of a model from a checkpoint."""

    checkpoint: Checkpoint
    backend: Backend
    tp_group: TensorParallelGroup

    @property
    def sharder(self) -> Sharder:
        return Sharder(self.backend, self.tp_group)

    def load_embedding(self, name: str, vocabulary: int, width: int) -> Matrix:
        """Loads a token embedding or an output head."""
        return self.sharder.vocab_parallel(self.checkpoint.projection(name, vocabulary, width))

    def load_module(self, build: Callable[[], ModuleT], *prefixes: str) -> ModuleT:
        """Builds one module of a larger model, fills it from the checkpoint, shards it, and moves it to the device.

        Each of its tensors is looked for under each of the prefixes.
        """
        # Parameters get no memory. Buffers do, since those that are computed are in no checkpoint.
        with register_module_parameter_registration_hook(_to_meta_device):
            module = build().eval().requires_grad_(False)
        stored_names = self._map_tensors(module, prefixes)
        use_backend_matrices(module, self.backend, dict(self.sharder.shard_blocks(module)), stored_names)
        # Whatever is still a view of the checkpoint would keep its whole file mapped, so it is copied.
        for parameter in module.parameters():
            parameter.data = parameter.data.to(self.backend.device, self.backend.dtype, copy=True)
        for child in module.modules():
            if not isinstance(child, Matrix):  # a matrix has made its own copy, and native code holds its address
                for buffer in child.buffers(recurse=False):
                    buffer.data = buffer.clone()
            child.__dict__["quartet_backend"] = self.backend  # not every encoder passes keywords on to its attention
        return module.to(self.backend.device)

    def _map_tensors(self, module: nn.Module, prefixes: tuple[str, ...]) -> dict[str, str]:
        """Points the module's tensors at views of the checkpoint, and returns the checkpoint's name for each."""
        tied: dict[str, str] = getattr(module, "all_tied_weights_keys", None) or {}
        shapes = {name: tensor.shape for name, tensor in module.state_dict().items() if name not in tied}
        stored_names = {name: self.checkpoint.stored_name(name, prefixes) for name in shapes}
        views = {name: self.checkpoint.tensor(stored_names[name], *shape) for name, shape in shapes.items()}
        module.load_state_dict(views, strict=False, assign=True)
        for alias, source in tied.items():
            owner, _, name = alias.rpartition(".")
            setattr(module.get_submodule(owner), name, module.get_parameter(source))
        return stored_names


def _to_meta_device(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"))


def use_backend_matrices(
    model: nn.Module, backend: Backend, factories: Mapping[str, MatrixFactory], stored_names: Mapping[str, str] = {}
) -> None:
    """Replaces every linear layer with a backend's matrix. Their subclasses may compute something else, and stay.

    A layer that has no entry in `factories` is kept whole. `stored_names` has the checkpoint's names for the model's
    tensors, which `unquantizedLayers` is matched against.
    """
    # Only names are listed, so that each layer's old weight is freed as soon as it is replaced.
    names = [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]
    for name in names:
        linear: Any = model.get_submodule(name)
        weight = linear.weight if type(linear) is nn.Linear else linear.weight.T
        stored_name = stored_names.get(f"{name}.weight", name)
        factory = factories.get(name, backend.matrix)
        model.set_submodule(name, factory(Projection(weight, linear.bias, (stored_name,))))


def with_encoder_attention(config: Any) -> Any:
    """Makes the encoder that is built from this config use the backend's attention, and returns the config."""
    config._attn_implementation = ENCODER_ATTENTION
    return config


def stack_tiles(tiles: list[Tile], name: str, backend: Backend) -> Tensor:
    """Stacks the tensor `name` of each tile into one batch, on the backend's device and in its type."""
    return upload(torch.stack([tile[name] for tile in tiles]), backend.device).to(backend.dtype)


def _encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface for an encoder.

    It takes [items, heads, tokens, head size], and returns [items, tokens, heads, head size]. `attention_mask` is not
    a mask here, but each item's length. The tokens past that are padding, and get zeros.
    """
    backend: Backend = module.quartet_backend
    queries, keys, values = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if attention_mask is None:
        return backend.self_attention(queries, keys, values, scaling), None
    output = torch.zeros_like(queries)
    for item, length in enumerate(attention_mask.tolist()):
        unpadded = (slice(item, item + 1), slice(length))
        output[item, :length] = backend.self_attention(queries[unpadded], keys[unpadded], values[unpadded], scaling)[0]
    return output, None


transformers.AttentionInterface.register(ENCODER_ATTENTION, _encoder_attention)
