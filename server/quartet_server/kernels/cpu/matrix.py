"""Weights packed into panels, at the narrowest width that loses nothing."""

import ctypes
import math

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Matrix, Projection
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.library import address


def narrowest(weights: list[Tensor]) -> list[Tensor]:
    if all(weight.dtype == weights[0].dtype and weight.itemsize == 2 for weight in weights):
        return weights
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(it[0].to(dtype), it[0]) for it in weights):  # one row nearly always settles it
            narrow = [weight.to(dtype) for weight in weights]
            if all(map(torch.equal, narrow, weights)):
                return narrow
    return [weight.float() for weight in weights]


def _in_panels(halves: list[Tensor], lanes: int) -> Tensor:
    """With two biases, each panel gets half of its columns from each."""
    unit = 2 * lanes // len(halves)
    return torch.cat([functional.pad(half, (0, -len(half) % unit)).view(-1, unit) for half in halves], dim=1)


class PackedMatrix(Matrix):
    """One projection, or a gate and its values, which give `silu(gate(x)) * values(x)`."""

    def __init__(self, kernels: ctypes.CDLL, arena: Arena, dtype: torch.dtype | None, *projections: Projection) -> None:
        super().__init__()
        self._kernels = kernels
        self._lanes = lanes = kernels.qt_panel_width() // 2
        self.outputs, self.inputs = shape = projections[0].weight.shape
        if any(projection.weight.shape != shape for projection in projections):
            raise ValueError("A gate and its values differ in shape.")
        weights = narrowest([it.weight.to(dtype or it.weight.dtype) for it in projections])
        weights = [weight if weight.stride(1) == 1 else weight.contiguous() for weight in weights]
        self._paired = weights[0].dtype == torch.bfloat16  # see `Bfloat16` in simd.h
        panels = math.ceil(self.outputs * len(weights) / (2 * lanes))
        columns = (lanes, 2) if self._paired else (2, lanes)
        self.panels = torch.nn.Buffer(arena.zeros((panels, self.inputs, *columns), weights[0].dtype))
        biases = [projection.bias for projection in projections if projection.bias is not None]
        if biases and [bias.shape for bias in biases] != [(self.outputs,)] * len(projections):
            raise ValueError(f"A bias does not fit its {self.outputs} outputs.")
        self.bias = torch.nn.Buffer(_in_panels(biases, self._lanes).float()) if biases else None
        self.struct = library.Matrix(
            self.panels.data_ptr(),
            None if self.bias is None else self.bias.data_ptr(),
            self.inputs,
            self.outputs,
            library.DTYPES[self.panels.dtype],
            len(projections) == 2,
        )
        kernels.qt_pack(self.struct, (library.Rows * 2)(*(library.Rows(it.data_ptr(), it.stride(0)) for it in weights)))

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        output = torch.empty(*inputs.shape[:-1], self.outputs, dtype=torch.float32)
        self._kernels.qt_linear(self.struct, address(flat, len(flat), self.inputs), len(flat), output.data_ptr())
        return output

    def rows(self, ids: Tensor) -> Tensor:
        panel, half, lane = ids // (2 * self._lanes), ids // self._lanes % 2, ids % self._lanes
        return (self.panels[panel, :, lane, half] if self._paired else self.panels[panel, :, half, lane]).float()
