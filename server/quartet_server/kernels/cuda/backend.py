"""The backend that runs the Triton kernels. Matrix products in 16 bits and encoders' attention stay torch's own."""

from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import (
    Attention,
    KvPool,
    KvShape,
    LlamaLayers,
    LlamaPass,
    LlamaWeights,
    Matrix,
    Norm,
    joined,
    tensor_bytes,
)
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cuda import elementwise
from quartet_server.kernels.cuda.attention import attend
from quartet_server.kernels.cuda.int8 import CudaInt8Matrix
from quartet_server.kernels.cuda.quantized import CudaQuantizedMatrix
from quartet_server.kernels.graphs import bucket, padded
from quartet_server.kernels.quantized import QuantizedWeight
from quartet_server.kernels.reference import TorchBackend
from quartet_server.kernels.torch_pool import TorchPool

MOST_REPLAYED_VALUES = 8 << 20
"""The largest hidden states of an encoder to run as a graph. A larger pass hides the time to launch its kernels."""


class CudaBackend(TorchBackend):
    """The torch backend, with Triton kernels for the decoder layers, paged attention and quantised products."""

    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return CudaInt8Matrix(weight, bias, self.device, self.dtype)

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix:
        return CudaQuantizedMatrix(weight, bias, self.device, self.dtype)

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        return _CudaLlamaLayers([_CudaLlamaLayer(self, read(index)) for index in range(count)])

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
        elementwise.store(keys, values, self._keys[layer], self._values[layer], slots)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        indices = batch.on(queries.device)
        return attend(queries, self._keys[layer], self._values[layer], indices, batch.most_rows, attention)


class _CudaLlamaLayer:
    """One decoder layer. Each half takes rows that are already normed, and returns its part of the residual sum."""

    def __init__(self, backend: CudaBackend, weights: LlamaWeights) -> None:
        self._heads = weights.heads
        self._epsilon = weights.epsilon
        self._attention = weights.attention
        self.attention_norm = Norm(backend.place(weights.attention_norm), weights.epsilon)
        self.feed_forward_norm = Norm(backend.place(weights.feed_forward_norm), weights.epsilon)
        self._head_norms = [
            None if weight is None else backend.place(weight) for weight in (weights.query_norm, weights.key_norm)
        ]
        self._qkv = backend.matrix(weights.qkv)
        self._out = backend.matrix(weights.out)
        self._gate_up = backend.matrix(joined([weights.gate, weights.up]))
        self._down = backend.matrix(weights.down)
        matrices = (self._qkv, self._out, self._gate_up, self._down)
        norms = (self.attention_norm.weight, self.feed_forward_norm.weight, *self._head_norms)
        self.nbytes = tensor_bytes(*matrices, *norms)

    def attention(
        self, normed: Tensor, rotary: tuple[Tensor, Tensor], pool: KvPool, layer: int, batch: Batch
    ) -> Tensor:
        qkv = self._qkv(normed).unflatten(1, (-1, pool.shape.head_size))
        elementwise.rotate(qkv, self._heads, rotary, self._head_norms, self._epsilon)
        queries, keys, values = qkv.split([self._heads, pool.shape.heads, pool.shape.heads], dim=1)
        pool.write(layer, batch, keys, values)
        output: Tensor = self._out(pool.attend(layer, batch, queries, self._attention).flatten(1))
        return output

    def feed_forward(self, normed: Tensor) -> Tensor:
        output: Tensor = self._down(elementwise.gate(self._gate_up(normed)))
        return output


class _CudaLlamaLayers:
    def __init__(self, layers: list[_CudaLlamaLayer]) -> None:
        self._layers = layers
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        all_reduce = run.all_reduce or (lambda part: part)
        cos, sin = run.rotary
        rotary = (cos.contiguous(), sin.contiguous())
        hidden = hidden.contiguous()
        pending = None  # A half's result is added to `hidden` by the kernel of the next half's norm.
        for index, layer in enumerate(self._layers):
            normed = elementwise.add_and_norm(hidden, pending, layer.attention_norm)
            pending = all_reduce(layer.attention(normed, rotary, run.pool, index, run.batch))
            normed = elementwise.add_and_norm(hidden, pending, layer.feed_forward_norm)
            pending = all_reduce(layer.feed_forward(normed))
            if index < len(run.additions):
                pending.index_add_(0, *run.additions[index])
        if pending is not None:
            hidden.add_(pending)
        return hidden[run.keep]
