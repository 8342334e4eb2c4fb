"""Weights, a backend and a group of ranks that have the right shapes and take no memory, for a probe to run on.

Every number is the same, but a NaN in a row of the input still reaches that row of the output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.backend import Matrix, MatrixGroup, Projection
from quartet_server.kernels.batch import Span
from quartet_server.kernels.quantized import dense
from quartet_server.kernels.reference import TorchBackend

NUMBER = 0.01
SPOILT_TOKEN = 3
"""The token whose embedding is NaN."""

_DESCRIPTIONS = {Tensor.dtype, Tensor.device, Tensor.shape}


def _constant(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full((), NUMBER).to(dtype).expand(shape)


class StandInTensors:
    """The `Tensors` of a model that has no checkpoint."""

    def __init__(self, model: Any) -> None:
        self._tied: dict[str, str] = model.all_tied_weights_keys

    def identity(self, name: str) -> str:
        return self._tied.get(name, name)

    def projection(self, layer: str, shape: torch.Size, bias_shape: torch.Size | None) -> Projection:
        return Projection(_constant(shape), None if bias_shape is None else _constant(bias_shape), (layer,))

    def expert(self, name: str, shape: torch.Size, has_bias: bool, index: int) -> Projection:
        return Projection(_constant(shape[1:]), None, (name,))

    def tensor(self, name: str, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _constant(like.shape, dtype)


class _WatchedWeight(Tensor):
    """A weight that notes whether anything computes with it."""

    was_used = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__self__", None) not in _DESCRIPTIONS:
            for argument in torch.utils._pytree.tree_leaves((arguments, keywords)):
                if isinstance(argument, cls):
                    argument.was_used = True
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(keywords or {}))


class StandInMatrix(Matrix):
    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.names = projection.names
        self.outputs, self.inputs = projection.weight.shape
        self.weight = dense(projection.weight).as_subclass(_WatchedWeight)
        self.bias = None if projection.bias is None else projection.bias.as_subclass(_WatchedWeight)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.inputs:
            raise ValueError(f"{self.names[0]} takes {self.inputs} inputs, and was given {inputs.shape[-1]}.")
        return (inputs.sum(-1, keepdim=True) * 0 + NUMBER).repeat_interleave(self.outputs, dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        return torch.where(ids == SPOILT_TOKEN, torch.nan, NUMBER)[:, None].expand(-1, self.inputs).contiguous()


class StandInMatrices(MatrixGroup):
    def __init__(self, count: int, projection: Projection) -> None:
        super().__init__()
        self.count = count
        self._matrix = [StandInMatrix(projection)]  # in a list, so that it is not counted as a module of its own

    @property
    def matrix(self) -> StandInMatrix:
        return self._matrix[0]

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        output: Tensor = self.matrix(inputs)
        return output


class StandInIndexLayer(NamedTuple):
    width: int

    def write(self, span: Span, vectors: Tensor) -> None:
        pass

    def read(self, span: Span, start: int, end: int) -> Tensor:
        return _constant((end - start, self.width))


class StandInBackend(TorchBackend):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, torch.float32, page_size=1, step_tokens=1)

    def matrix(self, projection: Projection) -> Matrix:
        return StandInMatrix(projection)

    def matrix_group(self, count: int, read: Callable[[int], Projection]) -> MatrixGroup:
        return StandInMatrices(count, read(0))


class StandInGroup(TensorParallelGroup):
    """The first rank of a group whose other ranks do not exist."""

    def __init__(self, size: int) -> None:
        super().__init__(0, size)

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        return [tensor] * self.size
