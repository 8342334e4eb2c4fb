"""Weights packed into panels, at the narrowest width that loses nothing."""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Matrix, Projection
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.library import address


def narrowest(weight: Tensor) -> Tensor:
    if weight.dtype in (torch.bfloat16, torch.float16):
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(narrow := weight.to(dtype), weight):
            return narrow
    return weight.float()


def _in_panels(halves: list[Tensor], lanes: int) -> Tensor:
    """[outputs, ...] as [panels, 2, lanes, ...]. With two tensors, each panel gets half of its columns from each."""
    unit = 2 * lanes // len(halves)
    padded = [functional.pad(t, (0, 0) * (t.ndim - 1) + (0, -len(t) % unit)) if len(t) % unit else t for t in halves]
    if len(padded) == 1:
        return torch.unflatten(padded[0], 0, (-1, 2, lanes))
    return torch.stack([tensor.unflatten(0, (-1, lanes)) for tensor in padded], dim=1)


class PackedMatrix(Matrix):
    """One projection, or a gate and its values, which give `silu(gate(x)) * values(x)`."""

    def __init__(self, kernels: ctypes.CDLL, dtype: torch.dtype | None, *projections: Projection) -> None:
        super().__init__()
        self._kernels = kernels
        self._lanes = kernels.qt_panel_width() // 2
        self.outputs, self.inputs = projections[0].weight.shape
        weight = _in_panels([projection.weight for projection in projections], self._lanes)
        weight = narrowest(weight.to(dtype or weight.dtype))
        self._paired = weight.dtype == torch.bfloat16  # see `Bfloat16` in simd.h
        order = (0, 3, 2, 1) if self._paired else (0, 3, 1, 2)
        self.panels = torch.nn.Buffer(weight.permute(order).clone(memory_format=torch.contiguous_format))
        biases = [projection.bias for projection in projections if projection.bias is not None]
        if biases and [bias.shape for bias in biases] != [(self.outputs,)] * len(projections):
            raise ValueError(f"A bias does not fit its {self.outputs} outputs.")
        self.bias = torch.nn.Buffer(_in_panels(biases, self._lanes).to(torch.float32, copy=True)) if biases else None
        self.struct = library.Matrix(
            self.panels.data_ptr(),
            None if self.bias is None else self.bias.data_ptr(),
            self.inputs,
            self.outputs,
            library.DTYPES[weight.dtype],
            len(projections) == 2,
        )

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        output = torch.empty(*inputs.shape[:-1], self.outputs, dtype=torch.float32)
        self._kernels.qt_linear(self.struct, address(flat, len(flat), self.inputs), len(flat), output.data_ptr())
        return output

    def rows(self, ids: Tensor) -> Tensor:
        panel, half, lane = ids // (2 * self._lanes), ids // self._lanes % 2, ids % self._lanes
        return (self.panels[panel, :, lane, half] if self._paired else self.panels[panel, :, half, lane]).float()
