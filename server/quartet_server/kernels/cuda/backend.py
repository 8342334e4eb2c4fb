"""The backend that runs the Triton kernels. Matrix products in 16 bits and encoders' attention stay torch's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quartet_server.kernels.backend import (
    Attention,
    KvPool,
    KvShape,
    Matrix,
    MatrixGroup,
    Norm,
)
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cuda import elementwise
from quartet_server.kernels.cuda.adapters import CudaAdapters
from quartet_server.kernels.cuda.attention import attend
from quartet_server.kernels.cuda.groups import CudaMatrixGroup, can_stack
from quartet_server.kernels.cuda.quantized import CudaQuantizedMatrix
from quartet_server.kernels.fp8 import FP8
from quartet_server.kernels.graphs import bucket, padded
from quartet_server.kernels.int8 import in_int8
from quartet_server.kernels.quantized import QuantizedWeight
from quartet_server.kernels.reference import TorchBackend
from quartet_server.kernels.torch_pool import TorchPool

MOST_REPLAYED_VALUES = 8 << 20
"""The largest hidden states of an encoder to run as a graph. A larger pass hides the time to launch its kernels."""


@dataclass
class CudaBackend(TorchBackend):
    """The torch backend, with Triton kernels for the decoder layers, paged attention and quantised products."""

    has_triton: bool = True

    @cached_property
    def adapters(self) -> CudaAdapters:
        return CudaAdapters(self.device, self.dtype)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return self.quantized_matrix(in_int8(weight, self.device), bias)

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix:
        return CudaQuantizedMatrix(weight, bias, self.device, self.dtype)

    def group_of(self, matrices: list[Matrix], outputs: int) -> MatrixGroup:
        return CudaMatrixGroup(matrices) if can_stack(matrices) else super().group_of(matrices, outputs)

    def to_fp8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return elementwise.round_rows(rows)

    def add_and_norm(self, hidden: Tensor, addition: Tensor | None, norm: Norm) -> Tensor:
        return elementwise.add_and_norm(hidden, addition, norm)

    def rotate(self, qkv: Tensor, heads: int, rotary: tuple[Tensor, Tensor], norms: Sequence[Norm]) -> None:
        weights: list[Tensor | None] = [norm.weight for norm in norms] if norms else [None, None]
        epsilon = norms[0].epsilon if norms else 0.0
        elementwise.rotate(qkv, heads, rotary, weights, epsilon)

    def gate(self, gates_and_values: Tensor) -> Tensor:
        return elementwise.gate(gates_and_values)

    def pool_in(self, memory: Tensor, shape: KvShape, dtype: torch.dtype) -> KvPool:
        if shape.needs_torch:
            return TorchPool(shape, self.page_size, dtype, memory)
        return _CudaPool(shape, self.page_size, dtype, memory)

    def run_encoder_blocks(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Replays a small pass as a graph, with its items padded to one of a few counts."""
        if self.graphs is None or hidden.numel() > MOST_REPLAYED_VALUES:
            return blocks(hidden)
        items = padded(hidden.contiguous(), bucket(len(hidden), step=2))
        # The blocks work in place, and a graph must not change its inputs.
        output = self.graphs.run(blocks, lambda fixed: blocks(fixed.clone()), items)
        return output[: len(hidden)]


class _CudaPool(TorchPool):
    """The torch pool's memory, which Triton kernels write and attend over in place."""

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        slots = batch.on(keys.device).slots
        elementwise.store(keys, values, *self._layer(layer), slots)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        return attend(queries, *self._layer(layer), batch, attention)

    def _layer(self, layer: int) -> tuple[Tensor, Tensor]:
        """The kernels take FP8 as bytes."""
        dtype = torch.uint8 if self.dtype == FP8 else self.dtype
        return self._keys[layer].view(dtype), self._values[layer].view(dtype)
