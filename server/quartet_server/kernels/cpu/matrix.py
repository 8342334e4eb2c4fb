"""Weights packed into panels: at the narrowest width that loses nothing, or in int8. `src/api.h` explains panels."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from quartet_server.kernels.backend import Activation, Matrix, MatrixGroup, Norm, Projection
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels, Struct
from quartet_server.kernels.cpu.quantized import QuantizedPanels, in_panels, int8_outline
from quartet_server.kernels.int8 import BYTES_PER_WEIGHT
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.quantized import alike_quantized, dense


def narrowest(weights: list[Tensor]) -> list[Tensor]:
    """The weights in one 16-bit type if that changes no value, and otherwise in float32."""
    if all(weight.dtype == weights[0].dtype and weight.itemsize == 2 for weight in weights):
        return weights
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(weight[0].to(dtype), weight[0]) for weight in weights):  # one row nearly always settles it
            narrow = [weight.to(dtype) for weight in weights]
            if all(map(torch.equal, narrow, weights)):
                return narrow
    return [weight.float() for weight in weights]


def _weights_to_pack(projections: tuple[Projection, ...], dtype: torch.dtype | None) -> list[Tensor]:
    """The weights in one type and with dense rows, as `qt_pack` reads them. It does any quantising itself."""
    weights = [dense(projection.weight) for projection in projections]
    if dtype not in (None, torch.int8):
        weights = [weight.to(dtype) for weight in weights]
    return [_readable(weight) for weight in narrowest(weights)]


def _readable(weight: Tensor) -> Tensor:
    """A view of a checkpoint may be transposed, or lie at an address that is not aligned for its type."""
    if weight.stride(1) == 1 and weight.data_ptr() % weight.itemsize == 0:
        return weight
    return weight.clone(memory_format=torch.contiguous_format)


class PackedMatrix(Matrix):
    """One projection, or a gate and its values, which give `silu(gate(x)) * values(x)`.

    `dtype` is the type to round the weights to. With None they keep their values, as quantised ones always do.
    """

    def __init__(
        self, kernels: Kernels, arena: Arena, dtype: torch.dtype | None, narrowing: Narrowing, *projections: Projection
    ) -> None:
        super().__init__()
        self.others = torch.nn.ModuleList()
        self._kernels = kernels
        self._new_fused = kernels.allocator("Fused")
        self._linear = kernels.api.qt_linear
        shape = projections[0].weight.shape
        self.outputs, self.inputs = shape
        if any(projection.weight.shape != shape for projection in projections):
            raise ValueError("A gate and its values differ in shape.")
        if 0 in shape:
            raise ValueError(f"A weight of {tuple(shape)} is empty.")

        biases = [projection.bias for projection in projections if projection.bias is not None]
        if biases and [bias.shape for bias in biases] != [(self.outputs,)] * len(projections):
            raise ValueError(f"A bias does not fit its {self.outputs} outputs.")
        columns = [bias[:, None].float() for bias in biases]
        self.bias = torch.nn.Buffer(in_panels(columns, kernels.panel_width)) if biases else None

        narrow = Narrowing.INT8 in narrowing
        quantized = alike_quantized([projection.weight for projection in projections])
        if quantized:
            self.quantized = QuantizedPanels(kernels, arena, quantized, narrow=narrow)
            self.struct = self._struct(self.quantized.codes, torch.float32, len(projections), self.quantized.struct)
            return
        weights = _weights_to_pack(projections, dtype)
        if dtype == torch.int8 and narrow:
            outlines = [int8_outline(*shape)] * len(weights)
            self.quantized = QuantizedPanels(kernels, arena, outlines, narrow=True, fill=False)
            self.struct = self._struct(self.quantized.codes, torch.float32, len(projections), self.quantized.struct)
            self._pack(weights)
            return
        paired = Narrowing.BFLOAT16 in narrowing and weights[0].dtype == torch.bfloat16 and dtype != torch.int8
        if dtype == torch.int8:
            panel_dtype = dtype
            group = kernels.api.kGroup
            panel_rows = math.ceil(self.inputs / group) * round(group * BYTES_PER_WEIGHT)  # the scales take rows too
        else:
            panel_dtype = weights[0].dtype
            panel_rows = self.inputs + (self.inputs % 2 if paired else 0)
        panel_count = math.ceil(self.outputs * len(weights) / kernels.panel_width)
        self.panels = torch.nn.Buffer(arena.zeros((panel_count, panel_rows, kernels.panel_width), panel_dtype))
        self.struct = self._struct(self.panels, panel_dtype, len(projections), kernels.null)
        self.struct.paired = paired
        self._pack(weights)

    def _struct(self, panels: Tensor, dtype: torch.dtype, projections: int, quantization: Struct) -> Struct:
        kernels = self._kernels
        return kernels.struct(
            "Matrix",
            panels=kernels.unchecked_pointer(panels),
            bias=kernels.unchecked_pointer(self.bias),
            inputs=self.inputs,
            outputs=self.outputs,
            dtype=kernels.dtypes[dtype],
            paired=False,
            gated=projections == 2,
            quantization=quantization,
            row_width=self.outputs,
            next=kernels.null,
            site=-1,
        )

    def extend(self, others: list["PackedMatrix"]) -> None:
        """Has the outputs of other matrices, which may be of other types, follow this one's."""
        parts = [self, *others]
        if any(part.inputs != self.inputs for part in others):
            raise ValueError("Matrices that stand side by side must have the same inputs.")
        self.others = torch.nn.ModuleList(others)
        self.outputs = sum(part.outputs for part in parts)
        for part in parts:
            part.struct.row_width = self.outputs
        for part, following in pairwise(parts):
            part.struct.next = following.struct

    def _pack(self, weights: list[Tensor]) -> None:
        kernels = self._kernels
        structs = [
            kernels.struct("WeightRows", data=kernels.unchecked_pointer(weight), stride=weight.stride(0))
            for weight in weights
        ]
        sources = kernels.struct_array("WeightRows", [struct[0] for struct in structs])
        kernels.api.qt_pack(self.struct, sources, kernels.dtypes[weights[0].dtype])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.fused(inputs)

    def fused(
        self, inputs: Tensor, norm: Norm | None = None, activation: Activation | None = None, onto: Tensor | None = None
    ) -> Tensor:
        kernels = self._kernels
        inputs = inputs.contiguous()
        *leading, _ = inputs.shape
        fused = self._new_fused()  # its zeros ask for nothing but the product
        if norm:
            fused.norm = kernels.pointer(norm.weight, (self.inputs,))
            fused.epsilon = norm.epsilon
            if norm.bias is not None:
                fused.norm_bias = kernels.pointer(norm.bias, (self.inputs,))
        if activation:
            fused.activation = kernels.activations[activation]
        source = kernels.pointer(inputs, (*leading, self.inputs))
        if onto is None:
            output = inputs.new_empty(*leading, self.outputs)
            target = kernels.unchecked_pointer(output)
        else:
            output = onto
            target = kernels.pointer(onto, (*leading, self.outputs))
            fused.add = True
        self._linear(self.struct, fused, source, math.prod(leading), target)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        if not all(0 <= row < self.struct.outputs for row in ids.tolist()):
            raise IndexError(f"The table has {self.struct.outputs} rows.")
        kernels = self._kernels
        count = len(ids)
        output = torch.empty(count, self.inputs, dtype=torch.float32)
        kernels.api.qt_rows(
            self.struct, kernels.pointer(ids, (count,), torch.int64), count, kernels.unchecked_pointer(output)
        )
        return output


class Chain:
    """Matrices with the same inputs, whose outputs stand side by side. The matrices themselves stay as they are."""

    def __init__(self, kernels: Kernels, matrices: Sequence[PackedMatrix]) -> None:
        if len({matrix.inputs for matrix in matrices}) != 1:
            raise ValueError("Matrices that stand side by side must have the same inputs.")
        self._parts: list[Any] = [part for matrix in matrices for part in (matrix, *matrix.others)]
        self.inputs = matrices[0].inputs
        self.outputs = sum(matrix.outputs for matrix in matrices)
        self.struct = kernels.struct_array("Matrix", [part.struct[0] for part in self._parts])
        for index in range(len(self._parts)):
            self.struct[index].row_width = self.outputs
            self.struct[index].next = self.struct + index + 1 if index + 1 < len(self._parts) else kernels.null


class PackedMatrices(MatrixGroup):
    """Packed matrices of one shape, which one call to C++ runs."""

    def __init__(self, kernels: Kernels, matrices: list[PackedMatrix]) -> None:
        super().__init__()
        shapes = {(matrix.outputs, matrix.inputs) for matrix in matrices}
        if len(shapes) != 1:
            raise ValueError("The matrices of a group must have one shape.")
        self.outputs, self.inputs = shapes.pop()
        self._kernels = kernels
        self.matrices = torch.nn.ModuleList(matrices)
        self.structs = kernels.struct_array("Matrix", [matrix.struct[0] for matrix in matrices])

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        kernels = self._kernels
        count = len(self.matrices)
        rows = len(inputs)
        bounds = [0, *ends.tolist(), rows]
        if bounds != sorted(bounds):
            raise ValueError(f"The runs' ends must rise from 0 to at most {rows}.")
        inputs = inputs.contiguous()
        output = inputs.new_empty(rows, self.outputs)
        kernels.api.qt_grouped_linear(
            self.structs,
            count,
            kernels.pointer(ends, (count,), torch.int32),
            kernels.pointer(inputs, (rows, self.inputs)),
            kernels.unchecked_pointer(output),
        )
        return output
