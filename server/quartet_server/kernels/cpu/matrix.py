"""Weights packed into panels: at the narrowest width that loses nothing, or in int8."""

import ctypes
import math

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Activation, Matrix, Norm, Projection
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.library import address
from quartet_server.kernels.int8 import BYTES_EACH, GROUP


def narrowest(weights: list[Tensor]) -> list[Tensor]:
    if all(weight.dtype == weights[0].dtype and weight.itemsize == 2 for weight in weights):
        return weights
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(it[0].to(dtype), it[0]) for it in weights):  # one row nearly always settles it
            narrow = [weight.to(dtype) for weight in weights]
            if all(map(torch.equal, narrow, weights)):
                return narrow
    return [weight.float() for weight in weights]


def _in_panels(halves: list[Tensor], width: int) -> Tensor:
    """With two biases, each panel gets half of its columns from each."""
    unit = width // len(halves)
    return torch.cat([functional.pad(half, (0, -len(half) % unit)).view(-1, unit) for half in halves], dim=1)


class PackedMatrix(Matrix):
    """One projection, or a gate and its values, which give `silu(gate(x)) * values(x)`."""

    def __init__(self, kernels: ctypes.CDLL, arena: Arena, dtype: torch.dtype | None, *projections: Projection) -> None:
        super().__init__()
        self._kernels, width = kernels, kernels.qt_panel_width()
        self.outputs, self.inputs = shape = projections[0].weight.shape
        if any(projection.weight.shape != shape for projection in projections):
            raise ValueError("A gate and its values differ in shape.")
        weights = narrowest([it.weight if dtype in (None, torch.int8) else it.weight.to(dtype) for it in projections])
        weights = [weight if weight.stride(1) == 1 else weight.contiguous() for weight in weights]
        kept, depth = weights[0].dtype, self.inputs
        if dtype == torch.int8:
            kept, depth = dtype, math.ceil(depth / GROUP) * round(GROUP * BYTES_EACH)
        self.panels = torch.nn.Buffer(arena.zeros((math.ceil(self.outputs * len(weights) / width), depth, width), kept))
        biases = [projection.bias for projection in projections if projection.bias is not None]
        if biases and [bias.shape for bias in biases] != [(self.outputs,)] * len(projections):
            raise ValueError(f"A bias does not fit its {self.outputs} outputs.")
        self.bias = torch.nn.Buffer(_in_panels(biases, width).float()) if biases else None
        self.struct = library.Matrix(
            self.panels.data_ptr(),
            None if self.bias is None else self.bias.data_ptr(),
            self.inputs,
            self.outputs,
            library.DTYPES[kept],
            len(projections) == 2,
        )
        sources = (library.Rows * 2)(*(library.Rows(it.data_ptr(), it.stride(0)) for it in weights))
        kernels.qt_pack(self.struct, sources, library.DTYPES[weights[0].dtype])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.fused(inputs)

    def fused(
        self, inputs: Tensor, norm: Norm | None = None, activation: Activation | None = None, onto: Tensor | None = None
    ) -> Tensor:
        inputs, leading = inputs.contiguous(), inputs.shape[:-1]
        output = torch.empty(*leading, self.outputs, dtype=torch.float32) if onto is None else onto
        fused = library.Fused(activation=library.ACTIVATIONS[activation], add=onto is not None)
        if norm:
            fused.norm, fused.epsilon = address(norm.weight, self.inputs), norm.epsilon
            fused.norm_bias = None if norm.bias is None else address(norm.bias, self.inputs)
        source, target = address(inputs, *leading, self.inputs), address(output, *leading, self.outputs)
        self._kernels.qt_linear(self.struct, fused, source, math.prod(leading), target)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        if not all(0 <= it < self.outputs for it in ids.tolist()):
            raise IndexError(f"The table has {self.outputs} rows.")
        output = torch.empty(count := len(ids), self.inputs, dtype=torch.float32)
        self._kernels.qt_rows(self.struct, address(ids, count, dtype=torch.int64), count, output.data_ptr())
        return output
