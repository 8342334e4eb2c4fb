"""Transforms that make transformers' own modules run on a backend."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quartet_server.kernels.backend import Backend, Projection
from quartet_server.models.checkpoint import Checkpoint

M = TypeVar("M", bound=nn.Module)

ENCODER_ATTENTION = "quartet_encoder"


def use_backend_matrices(model: nn.Module, backend: Backend) -> None:
    """Replace every linear layer. Subclasses of them may compute something else, and stay."""
    for parent in [module for module in model.modules() if next(module.children(), None) is not None]:
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, child in children:
            if type(child) is nn.Linear:
                setattr(parent, name, backend.matrix(Projection(child.weight, child.bias)))
            elif type(child) is Conv1D:
                setattr(parent, name, backend.matrix(Projection(child.weight.T, child.bias)))


def load_module(build: Callable[[], M], checkpoint: Checkpoint, prefix: str, backend: Backend) -> M:
    """One module of a larger model, from the tensors under `prefix`."""
    with torch.device("meta"):
        module = build().eval().requires_grad_(False)
    state = {name: checkpoint.tensor(prefix + name, *tensor.shape) for name, tensor in module.state_dict().items()}
    module.load_state_dict(state, assign=True)
    use_backend_matrices(module, backend)
    for parameter in module.parameters():
        parameter.data = parameter.data.to(backend.device, backend.dtype, copy=True)
    for child in module.modules():
        child.__dict__["quartet_backend"] = backend  # not every encoder passes keywords on to its attention
    return module


def _encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    if mask is not None:
        raise NotImplementedError("An encoder's items must be whole, not padded.")
    backend: Backend = module.quartet_backend
    return backend.self_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scaling), None


transformers.AttentionInterface.register(ENCODER_ATTENTION, _encoder_attention)
