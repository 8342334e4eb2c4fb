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
from quartet_server.kernels.graphs import bucket, padded
from quartet_server.kernels.reference import TorchBackend, TorchPool

MOST_REPLAYED_VALUES = 8 << 20  # in an encoder's hidden states. A larger pass hides the time to launch its kernels.


class CudaBackend(TorchBackend):
    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return CudaInt8Matrix(weight, bias, self.device, self.dtype)

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        return _LlamaLayers([_LlamaLayer(self, read(index)) for index in range(count)])

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> KvPool:
        return _Pool(shape, pages, self.page_size, dtype, self.device)

    def each_item(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if self.graphs is None or hidden.numel() > MOST_REPLAYED_VALUES:
            return blocks(hidden)
        items = padded(hidden.contiguous(), bucket(len(hidden), step=2))
        return self.graphs.run(blocks, lambda fixed: blocks(fixed.clone()), items)[: len(hidden)]


class _Pool(TorchPool):
    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        elementwise.store(keys, values, self._paged[0, layer], self._paged[1, layer], batch.on(keys.device).slots)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        stored = self._paged[0, layer], self._paged[1, layer]
        return attend(queries, *stored, batch.on(queries.device), batch.most_rows, attention)


class _LlamaLayer:
    def __init__(self, backend: CudaBackend, weights: LlamaWeights) -> None:
        self._heads, self._epsilon, self._attention = weights.heads, weights.epsilon, weights.attention
        self.norms = [
            Norm(backend.place(it), weights.epsilon) for it in (weights.attention_norm, weights.feed_forward_norm)
        ]
        self._head_norms = [None if it is None else backend.place(it) for it in (weights.query_norm, weights.key_norm)]
        projections = weights.qkv, weights.out, joined([weights.gate, weights.up]), weights.down
        self._qkv, self._out, self._gate_up, self._down = matrices = [backend.matrix(it) for it in projections]
        self.nbytes = tensor_bytes(*matrices, *(norm.weight for norm in self.norms), *self._head_norms)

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


class _LlamaLayers:
    def __init__(self, layers: list[_LlamaLayer]) -> None:
        self._layers = layers
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        """Each half's result is added by the next one's norm."""
        total, rotary = run.total or (lambda part: part), (run.rotary[0].contiguous(), run.rotary[1].contiguous())
        hidden, result = hidden.contiguous(), None
        for index, layer in enumerate(self._layers):
            normed = elementwise.add_and_norm(hidden, result, layer.norms[0])
            result = total(layer.attention(normed, rotary, run.pool, index, run.batch))
            result = total(layer.feed_forward(elementwise.add_and_norm(hidden, result, layer.norms[1])))
            if index < len(run.additions):
                result.index_add_(0, *run.additions[index])
        return (hidden if result is None else hidden.add_(result))[run.keep]
