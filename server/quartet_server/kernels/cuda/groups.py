"""A layer's experts in one product, in any format. The host never learns their rows, so a graph can hold it."""

import torch
from torch import Tensor

from quartet_server.kernels.backend import Matrix, MatrixGroup
from quartet_server.kernels.cuda.floats import multiply
from quartet_server.kernels.cuda.quantized import CudaQuantizedMatrix
from quartet_server.kernels.reference import FloatMatrix

_SHARED_TENSORS = ("places", "levels")
"""Of a quantised matrix's tensors, only these have no axis of outputs."""


def can_stack(matrices: list[Matrix]) -> bool:
    """Tells whether the matrices have one format, and order their inputs alike."""

    def layout(matrix: Matrix) -> object:
        tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in matrix.named_buffers()]
        return type(matrix), getattr(matrix, "form", None), tensors

    first = matrices[0]
    if not isinstance(first, FloatMatrix | CudaQuantizedMatrix):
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
        output_axis = 0 if isinstance(stack, FloatMatrix) else 1
        for name, _ in list(stack.named_buffers()):
            if name not in _SHARED_TENSORS:
                setattr(stack, name, torch.cat([matrix.get_buffer(name) for matrix in matrices], output_axis))
        self.stack = stack

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        if isinstance(self.stack, FloatMatrix):
            return multiply(inputs, self.stack.weight, self.stack.bias, ends)
        output: Tensor = self.stack(inputs, ends)
        return output
