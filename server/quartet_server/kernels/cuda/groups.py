"""A layer's experts in one product, in any format. The host never learns their rows, so a graph can hold it."""

import torch
from torch import Tensor

from quartet_server.kernels.backend import Matrix, MatrixGroup
from quartet_server.kernels.cuda.int8 import CudaInt8Matrix, multiply
from quartet_server.kernels.cuda.quantized import CudaQuantizedMatrix
from quartet_server.kernels.reference import FloatMatrix

_SHARED_TENSORS = ("groups", "blocks")
"""Of a quantised matrix's tensors, these describe its inputs. The rest but `levels` have a row for each output."""


def can_stack(matrices: list[Matrix]) -> bool:
    """Tells whether the matrices have one format, and group their inputs alike."""

    def layout(matrix: Matrix) -> object:
        tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in matrix.named_buffers()]
        return type(matrix), getattr(matrix, "encoding", None), getattr(matrix, "shared_zero", None), tensors

    first = matrices[0]
    if not isinstance(first, FloatMatrix | CudaInt8Matrix | CudaQuantizedMatrix):
        return False
    shared = [(name, tensor) for name, tensor in first.named_buffers() if name in _SHARED_TENSORS]
    return all(
        layout(matrix) == layout(first) and all(torch.equal(tensor, matrix.get_buffer(name)) for name, tensor in shared)
        for matrix in matrices
    )


class CudaMatrixGroup(MatrixGroup):
    """Takes over matrices of which `can_stack` holds. The first is given the outputs of all."""

    def __init__(self, matrices: list[Matrix]) -> None:
        super().__init__()
        stack = matrices[0]
        shared = (*_SHARED_TENSORS, "levels") if isinstance(stack, CudaQuantizedMatrix) else ()
        for name, _ in list(stack.named_buffers()):
            if name not in shared:
                setattr(stack, name, torch.cat([matrix.get_buffer(name) for matrix in matrices]))
        if isinstance(stack, CudaQuantizedMatrix):
            stack.tables = {name: stack.get_buffer(name) for name in stack.tables}
        self.stack = stack

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        if isinstance(self.stack, FloatMatrix):
            return multiply(inputs, self.stack.weight, None, self.stack.bias, ends)
        output: Tensor = self.stack(inputs, ends)
        return output
