"""Transforms that make transformers' own modules run on a backend."""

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
from quartet_server.models.sharding import Maker, Sharder

M = TypeVar("M", bound=nn.Module)

ENCODER_ATTENTION = "quartet_encoder"


@dataclass(frozen=True)
class Weights:
    """Makes this rank's part of a model from a checkpoint."""

    checkpoint: Checkpoint
    backend: Backend
    tp_group: TensorParallelGroup

    @property
    def sharder(self) -> Sharder:
        return Sharder(self.backend, self.tp_group)

    def table(self, name: str, vocabulary: int, width: int) -> Matrix:
        """An embedding, or an output head."""
        return self.sharder.by_vocabulary(self.checkpoint.projection(name, vocabulary, width))

    def module(self, build: Callable[[], M], *prefixes: str) -> M:
        """One module of a larger model. Each tensor is looked for under each of the prefixes."""
        # Parameters get no memory. Buffers do, since those that are computed are in no checkpoint.
        with register_module_parameter_registration_hook(_without_memory):
            module = build().eval().requires_grad_(False)
        tied: dict[str, str] = getattr(module, "all_tied_weights_keys", None) or {}
        shapes = {name: tensor.shape for name, tensor in module.state_dict().items() if name not in tied}
        stored = {name: self.checkpoint.stored_name(name, prefixes) for name in shapes}
        module.load_state_dict({n: self.checkpoint.tensor(stored[n], *shapes[n]) for n in shapes}, False, assign=True)
        for copy, source in tied.items():
            owner, _, name = copy.rpartition(".")
            setattr(module.get_submodule(owner), name, module.get_parameter(source))
        use_backend_matrices(module, self.backend, dict(self.sharder.blocks(module)), stored)
        for parameter in module.parameters():
            parameter.data = parameter.data.to(self.backend.device, self.backend.dtype, copy=True)
        for buffer in module.buffers():
            if buffer.untyped_storage().nbytes() > buffer.nbytes:  # a view, which would keep the whole file mapped
                buffer.data = buffer.clone()
        for child in module.modules():
            child.__dict__["quartet_backend"] = self.backend  # not every encoder passes keywords on to its attention
        return module.to(self.backend.device)


def _without_memory(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"))


def use_backend_matrices(
    model: nn.Module, backend: Backend, makers: Mapping[str, Maker], stored: Mapping[str, str] = {}
) -> None:
    """Replace every linear layer. Subclasses of them may compute something else, and stay.

    `stored` has the checkpoint's names for its tensors.
    """
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        linear: Any = model.get_submodule(name)
        weight = linear.weight if type(linear) is nn.Linear else linear.weight.T
        model.set_submodule(
            name,
            makers.get(name, backend.matrix)(Projection(weight, linear.bias, (stored.get(f"{name}.weight", name),))),
        )


def with_encoder_attention(config: Any) -> Any:
    config._attn_implementation = ENCODER_ATTENTION
    return config


def stacked(pieces: list[Tile], name: str, backend: Backend) -> Tensor:
    return upload(torch.stack([piece[name] for piece in pieces]), backend.device).to(backend.dtype)


def _encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """In place of a mask it takes each item's length. The rows past that are padding, and get zeros."""
    backend: Backend = module.quartet_backend
    rows = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    if attention_mask is None:
        return backend.self_attention(rows[0], rows[1], rows[2], scaling), None
    output = torch.zeros_like(rows[0])
    for item, length in enumerate(attention_mask.tolist()):
        queries, keys, values = (tensor[item : item + 1, :length] for tensor in rows)
        output[item, :length] = backend.self_attention(queries, keys, values, scaling)[0]
    return output, None


transformers.AttentionInterface.register(ENCODER_ATTENTION, _encoder_attention)
