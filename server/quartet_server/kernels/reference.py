"""Every kernel in plain torch. It runs on any device, and is what the native kernels are tested against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import (
    KvPool,
    KvShape,
    LlamaLayers,
    LlamaWeights,
    Matrix,
    MatrixGroup,
    Norm,
    Projection,
    unjoined,
)
from quartet_server.kernels.bit_fields import pack_planes, plane_bits, split_fields
from quartet_server.kernels.decoder_layer import DecoderLayers, llama_layer
from quartet_server.kernels.fp8 import FP8, LARGEST, LEAST_SCALE, saturated
from quartet_server.kernels.fp8_matrix import Fp8Matrix
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int4 import Int4, in_int4
from quartet_server.kernels.int8 import Int8, dequantise, quantise
from quartet_server.kernels.quantized import JoinedWeight, QuantizedWeight, code_bits, code_values, dense
from quartet_server.kernels.rounding import Rounding
from quartet_server.kernels.torch_adapters import AdaptedMatrix, AddedAdapters, TorchAdapters
from quartet_server.kernels.torch_pool import TorchPool
from quartet_server.kernels.transfer import upload_weight


@dataclass
class TorchBackend:
    """The `Backend` in plain torch. That protocol explains the fields that it shares."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int
    step_tokens: int
    weight_dtype: torch.dtype | None = None
    """The type that weights are rounded to, before they are kept in `dtype`."""
    rounding: Rounding | None = None
    fused_step_tokens: int = 4096
    mixed_prefill_tokens: int = 1024
    memory_bound_rows: int = 4
    panel_width: int = 1
    asynchronous: bool = False
    has_triton: bool = False
    graphs: Graphs | None = None
    multiplies_fp8: bool = False
    """Whether FP8 weights are multiplied as they are, by activations that are rounded to FP8 too."""

    @cached_property
    def adapters(self) -> AddedAdapters[Any]:
        return TorchAdapters(self.device, self.dtype)

    @property
    def pooling_tokens(self) -> int:
        return 4 * self.step_tokens

    def weight_size(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of a weight on the device, in the type of the activations."""
        return upload_weight(tensor, self.device, self.dtype)

    def matrix(self, projection: Projection) -> Matrix:
        if projection.parts:
            base = self.matrix(replace(projection, parts=()))
            return AdaptedMatrix(base, self.adapters, self.adapters.add_site(projection.parts))
        rounding = self._rounding_of(projection)
        if isinstance(rounding, Int4):
            projection = in_int4(projection, self.device)
        if isinstance(projection.weight, JoinedWeight):
            return _JoinedMatrix([self.matrix(part) for part in unjoined(projection)])
        bias = None if projection.bias is None else self.place(projection.bias)
        if isinstance(projection.weight, QuantizedWeight):
            if self.multiplies_fp8 and Fp8Matrix.takes(projection.weight):
                return Fp8Matrix(projection.weight, bias, self.device, self.dtype, self.to_fp8)
            return self.quantized_matrix(projection.weight, bias)
        if isinstance(rounding, Int8):
            return self.int8_matrix(projection.weight, bias)
        rounded = projection.weight.to(self.weight_dtype or projection.weight.dtype)
        return FloatMatrix(self.place(rounded), bias)

    def _rounding_of(self, projection: Projection) -> Rounding | None:
        return self.rounding and self.rounding.of_matrix(projection.names)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return Int8Matrix(weight, bias, self.device, self.dtype)

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix:
        return QuantizedMatrix(weight, bias, self.device, self.dtype)

    def matrix_group(self, count: int, read: Callable[[int], Projection]) -> MatrixGroup:
        first = read(0)
        is_quantized = not isinstance(first.weight, Tensor) or self._rounding_of(first)
        if not is_quantized and self.has_grouped_mm(first.weight.shape):
            return StackedMatrices(self, count, read)
        wide = replace(self, multiplies_fp8=False)  # that product has no grouped form on most GPUs
        return self.group_of([wide.matrix(read(index)) for index in range(count)], len(first.weight))

    def has_grouped_mm(self, shape: torch.Size) -> bool:
        """torch's grouped product takes bfloat16 in multiples of 16 bytes, and waits for most GPUs but Hopper's."""
        if self.device.type != "cuda" or self.dtype != torch.bfloat16 or any(side % 8 for side in shape):
            return False
        return torch.cuda.get_device_capability(self.device)[0] in (9, 10)

    def group_of(self, matrices: list[Matrix], outputs: int) -> MatrixGroup:
        return _SeparateMatrices(matrices, outputs)

    def to_fp8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds each row to FP8 under a scale of its own. The scales are [rows, 1], in float32."""
        scales = (rows.abs().amax(1, keepdim=True).float() / LARGEST).clamp(min=LEAST_SCALE)
        return saturated(rows / scales, FP8), scales

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        return DecoderLayers(self, [llama_layer(self, read(index)) for index in range(count)])

    def add_and_norm(self, hidden: Tensor, addition: Tensor | None, norm: Norm) -> Tensor:
        return norm(hidden if addition is None else hidden.add_(addition))

    def rotate(self, qkv: Tensor, heads: int, rotary: tuple[Tensor, Tensor], norms: Sequence[Norm]) -> None:
        cos, sin = (factors[:, None] for factors in rotary)
        kv_heads = (qkv.shape[1] - heads) // 2
        for index, part in enumerate(qkv.split([heads, kv_heads, kv_heads], dim=1)[:2]):
            normed = norms[index](part) if norms else part
            low, high = normed.chunk(2, dim=-1)
            part.copy_(normed * cos + torch.cat([-high, low], dim=-1) * sin)

    def gate(self, gates_and_values: Tensor) -> Tensor:
        gates, values = gates_and_values.chunk(2, dim=1)
        return functional.silu(gates) * values

    def page_bytes(self, shape: KvShape, dtype: torch.dtype) -> int:
        return self.page_size * shape.size * dtype.itemsize

    def page_memory(self, pages: int, page_bytes: int) -> Tensor:
        return torch.empty(pages, page_bytes, dtype=torch.uint8, device=self.device)

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype, memory: Tensor | None = None) -> KvPool:
        if memory is None:
            memory = self.page_memory(pages, self.page_bytes(shape, dtype))
        return self.pool_in(memory, shape, dtype)

    def pool_in(self, memory: Tensor, shape: KvShape, dtype: torch.dtype) -> KvPool:
        return TorchPool(shape, self.page_size, dtype, memory)

    def run_encoder_blocks(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return blocks(hidden)

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        output = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), scale=scale
        )
        return output.transpose(1, 2)


class FloatMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(weight)
        self.bias = None if bias is None else torch.nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class Int8Matrix(Matrix):
    """A matrix that is kept in int8, and dequantised for each product."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs = weight.shape[1]
        self._dtype = dtype
        levels, scales = quantise(weight, device)
        self.levels = torch.nn.Buffer(levels)
        self.scales = torch.nn.Buffer(scales)
        self.bias = None if bias is None else torch.nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, dequantise(self.levels, self.scales, self.inputs, self._dtype), self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return dequantise(self.levels[ids], self.scales[ids], self.inputs, self._dtype)


class QuantizedMatrix(Matrix):
    """A matrix that is kept as it is quantised, and dequantised for each product."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()

        def kept(tensor: Tensor) -> Tensor:
            return torch.nn.Buffer(upload_weight(tensor, device, tensor.dtype))

        self.encoding = weight.encoding
        self.shared_zero = weight.shared_zero
        self._dtype = dtype
        low_plane, *high_plane = pack_planes(weight.codes, code_bits(self.encoding))
        self.codes = kept(low_plane)
        """[outputs, bytes]. The earlier inputs' codes lie in a byte's lower bits."""
        self.high_codes = kept(high_plane[0]) if high_plane else None
        self.levels = kept(code_values(self.encoding))
        """The codes' values. They are copied to the device here, since a CUDA graph can hold no copy from the host."""
        self.groups = kept(weight.groups)
        self.blocks = None if weight.blocks is None else kept(weight.blocks)
        self.factors = kept(weight.factors)
        self.tables = {name: kept(table) for name, table in weight.tables.items()}
        for name, table in self.tables.items():
            self.register_buffer(name, table)
        self.bias = None if bias is None else torch.nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self._dequantized(slice(None)), self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self._dequantized(ids)

    def _dequantized(self, outputs: Tensor | slice) -> Tensor:
        inputs = len(self.groups)
        low_bits, high_bits = plane_bits(code_bits(self.encoding))
        codes = split_fields(self.codes[outputs], low_bits)[:, :inputs]
        if self.high_codes is not None:
            codes = codes | split_fields(self.high_codes[outputs], high_bits)[:, :inputs] << low_bits
        fields: dict[str, Any] = {"zeros": self.shared_zero, "factors": self.factors[outputs], "blocks": self.blocks}
        fields |= {name: table[outputs] for name, table in self.tables.items()}
        return QuantizedWeight(self.encoding, codes, self.groups, **fields).dequantized(self._dtype, self.levels)


class _JoinedMatrix(Matrix):
    def __init__(self, parts: list[Matrix]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([part(inputs) for part in self.parts], dim=-1)


class StackedMatrices(MatrixGroup):
    """Matrices in one tensor, which one call multiplies without the host learning how many rows each has."""

    def __init__(self, backend: TorchBackend, count: int, read: Callable[[int], Projection]) -> None:
        super().__init__()
        first = read(0)
        self.weights = torch.nn.Buffer(
            torch.empty(count, *first.weight.shape, dtype=backend.dtype, device=backend.device)
        )
        self.biases = None if first.bias is None else torch.nn.Buffer(self.weights.new_empty(count, len(first.bias)))
        for index in range(count):
            projection = read(index)
            self.weights[index] = backend.place(dense(projection.weight))
            if self.biases is not None and projection.bias is not None:
                self.biases[index] = projection.bias

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        output = functional.grouped_mm(inputs.contiguous(), self.weights.mT, offs=ends)
        if self.biases is not None:
            rows = torch.arange(len(inputs), device=ends.device)
            output += self.biases[torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)]
        return output


class _SeparateMatrices(MatrixGroup):
    def __init__(self, matrices: list[Matrix], outputs: int) -> None:
        super().__init__()
        self.matrices = torch.nn.ModuleList(matrices)
        self._outputs = outputs

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        output = inputs.new_empty(len(inputs), self._outputs)
        start = 0
        for matrix, end in zip(self.matrices, ends.tolist(), strict=True):
            if end > start:
                output[start:end] = matrix(inputs[start:end])
            start = end
        return output
