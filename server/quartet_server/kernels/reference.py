"""Every kernel in plain torch. It runs on any device, and is what the native kernels are tested against."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import (
    Attention,
    KvPool,
    KvShape,
    LlamaLayers,
    LlamaPass,
    LlamaWeights,
    Matrix,
    Norm,
    Projection,
    tensor_bytes,
)
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int8 import Int8, quantise, restored
from quartet_server.kernels.transfer import upload


@dataclass
class TorchBackend:
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int
    step_tokens: int
    weight_dtype: torch.dtype | None = None
    """Weights are rounded to it, and then kept in `dtype`."""
    int8: Int8 | None = None
    shared_tokens: int = 1024
    free_rows: int = 4
    asynchronous: bool = False
    graphs: Graphs | None = None

    @property
    def score_tokens(self) -> int:
        return 4 * self.step_tokens

    def weight_size(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def matrix(self, projection: Projection) -> Matrix:
        bias = None if projection.bias is None else self.place(projection.bias)
        if self.int8 and self.int8.covers(projection.names):
            return self.int8_matrix(projection.weight, bias)
        return _Matrix(self.place(projection.weight.to(self.weight_dtype or projection.weight.dtype)), bias)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return Int8Matrix(weight, bias, self.device, self.dtype)

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        return _LlamaLayers([_LlamaLayer(self, read(index)) for index in range(count)])

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> KvPool:
        return TorchPool(shape, pages, self.page_size, dtype, self.device)

    def each_item(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return blocks(hidden)

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
        return functional.scaled_dot_product_attention(queries, keys, values, scale=scale).transpose(1, 2)


class _Matrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(weight)
        self.bias = None if bias is None else torch.nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class Int8Matrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs, self._dtype = weight.shape[1], dtype
        self.levels, self.scales = map(torch.nn.Buffer, quantise(weight, device))
        self.bias = None if bias is None else torch.nn.Buffer(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, restored(self.levels, self.scales, self.inputs, self._dtype), self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return restored(self.levels[ids], self.scales[ids], self.inputs, self._dtype)


class TorchPool:
    def __init__(self, shape: KvShape, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.pages, self.page_size, self.dtype = shape, pages, page_size, dtype
        size = (2, shape.layers, pages, page_size, shape.heads, shape.head_size)
        self._paged = torch.empty(size, dtype=dtype, device=device)
        self._flat = self._paged.flatten(2, 3)

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        slots = batch.on(self._flat.device).slots
        self._flat[0, layer, slots] = keys.to(self.dtype)
        self._flat[1, layer, slots] = values.to(self.dtype)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        tables = batch.on(self._flat.device).tables
        output = torch.empty_like(queries)
        for span, start, table in zip(batch.spans, batch.starts.tolist(), tables, strict=False):
            stored = self._paged[:, layer, table[: len(span.pages)]].flatten(1, 2)[:, : span.length]
            keys, values = stored.to(queries.dtype).transpose(1, 2)
            rows = slice(start, start + span.rows)
            output[rows] = _attend(queries[rows].transpose(0, 1), keys, values, attention).transpose(0, 1)
        return output

    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slots = batch.on(self._flat.device).slots
        return self._flat[0][:, slots], self._flat[1][:, slots]

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        slots = batch.on(self._flat.device).slots
        self._flat[0][:, slots] = upload(keys, slots.device).to(self.dtype)
        self._flat[1][:, slots] = upload(values, slots.device).to(self.dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """One sequence, as [heads, tokens, head size]. The queries are its last tokens."""
    rows, length = queries.shape[1], keys.shape[1]
    visible = None
    if attention.causal and (rows > 1 or attention.window):
        visible = torch.ones(rows, length, dtype=torch.bool, device=queries.device).tril(length - rows)
        if attention.window:
            visible = visible.triu(length - rows - attention.window + 1)
    if attention.softcap is None:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
        )[0]
    group = len(queries) // len(keys)
    scores = queries @ keys.repeat_interleave(group, 0).mT * attention.scale
    scores = torch.tanh(scores / attention.softcap) * attention.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values.repeat_interleave(group, 0)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]


class _LlamaLayer:
    def __init__(self, backend: TorchBackend, weights: LlamaWeights) -> None:
        self._heads, self._epsilon, self._attention = weights.heads, weights.epsilon, weights.attention
        self._norms = [backend.place(norm) for norm in (weights.attention_norm, weights.feed_forward_norm)]
        self._head_norms = [backend.place(norm) for norm in (weights.query_norm, weights.key_norm) if norm is not None]
        matrices = [backend.matrix(p) for p in (weights.qkv, weights.out, weights.gate, weights.up, weights.down)]
        self._qkv, self._out, self._gate, self._up, self._down = matrices
        self.nbytes = tensor_bytes(*matrices, *self._norms, *self._head_norms)

    def attention(
        self, hidden: Tensor, rotary: tuple[Tensor, Tensor], pool: KvPool, layer: int, batch: Batch
    ) -> Tensor:
        qkv = self._qkv(Norm(self._norms[0], self._epsilon)(hidden)).unflatten(1, (-1, pool.shape.head_size))
        queries, keys, values = qkv.split([self._heads, pool.shape.heads, pool.shape.heads], dim=1)
        if self._head_norms:
            queries = Norm(self._head_norms[0], self._epsilon)(queries)
            keys = Norm(self._head_norms[1], self._epsilon)(keys)
        pool.write(layer, batch, _rotate(keys, *rotary), values)
        output: Tensor = self._out(pool.attend(layer, batch, _rotate(queries, *rotary), self._attention).flatten(1))
        return output

    def feed_forward(self, hidden: Tensor) -> Tensor:
        normed = Norm(self._norms[1], self._epsilon)(hidden)
        output: Tensor = self._down(functional.silu(self._gate(normed)) * self._up(normed))
        return output


class _LlamaLayers:
    def __init__(self, layers: list[_LlamaLayer]) -> None:
        self._layers = layers
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        total = run.total or (lambda part: part)
        for index, layer in enumerate(self._layers):
            hidden += total(layer.attention(hidden, run.rotary, run.pool, index, run.batch))
            hidden += total(layer.feed_forward(hidden))
            if index < len(run.additions):
                hidden.index_add_(0, *run.additions[index])
        return hidden[run.keep]
