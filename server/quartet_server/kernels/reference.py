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
from quartet_server.kernels.int8 import Int8, dequantise, quantise
from quartet_server.kernels.transfer import upload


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
    int8: Int8 | None = None
    fused_step_tokens: int = 4096
    mixed_prefill_tokens: int = 1024
    memory_bound_rows: int = 4
    asynchronous: bool = False
    graphs: Graphs | None = None

    @property
    def pooling_tokens(self) -> int:
        return 4 * self.step_tokens

    def weight_size(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def place(self, tensor: Tensor) -> Tensor:
        """A copy of a weight on the device, in the type of the activations."""
        return tensor.to(self.device, self.dtype, copy=True)

    def matrix(self, projection: Projection) -> Matrix:
        bias = None if projection.bias is None else self.place(projection.bias)
        if self.int8 and self.int8.covers(projection.names):
            return self.int8_matrix(projection.weight, bias)
        rounded = projection.weight.to(self.weight_dtype or projection.weight.dtype)
        return _FloatMatrix(self.place(rounded), bias)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return Int8Matrix(weight, bias, self.device, self.dtype)

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        return _TorchLlamaLayers([_TorchLlamaLayer(self, read(index)) for index in range(count)])

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> KvPool:
        return TorchPool(shape, pages, self.page_size, dtype, self.device)

    def run_encoder_blocks(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return blocks(hidden)

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        output = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), scale=scale
        )
        return output.transpose(1, 2)


class _FloatMatrix(Matrix):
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


class TorchPool:
    """A `KvPool` in one tensor, whose first dimension is keys and then values. It is viewed by page and by slot."""

    def __init__(self, shape: KvShape, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.pages = pages
        self.page_size = page_size
        self.dtype = dtype
        size = (2, shape.layers, pages, page_size, shape.heads, shape.head_size)
        self._by_page = torch.empty(size, dtype=dtype, device=device)
        self._by_slot = self._by_page.flatten(2, 3)

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        slots = batch.on(self._by_slot.device).slots
        self._by_slot[0, layer, slots] = keys.to(self.dtype)
        self._by_slot[1, layer, slots] = values.to(self.dtype)

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        tables = batch.on(self._by_slot.device).tables
        output = torch.empty_like(queries)
        for span, start, table in zip(batch.spans, batch.starts.tolist(), tables, strict=False):
            stored = self._by_page[:, layer, table[: len(span.pages)]].flatten(1, 2)[:, : span.length]
            keys, values = stored.to(queries.dtype).transpose(1, 2)
            rows = slice(start, start + span.rows)
            output[rows] = _attend(queries[rows].transpose(0, 1), keys, values, attention).transpose(0, 1)
        return output

    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slots = batch.on(self._by_slot.device).slots
        return self._by_slot[0][:, slots], self._by_slot[1][:, slots]

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        slots = batch.on(self._by_slot.device).slots
        self._by_slot[0][:, slots] = upload(keys, slots.device).to(self.dtype)
        self._by_slot[1][:, slots] = upload(values, slots.device).to(self.dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    """Attends within one sequence, given as [heads, tokens, head size]. The queries are its last tokens."""
    rows = queries.shape[1]
    length = keys.shape[1]
    visible = None
    if attention.causal and (rows > 1 or attention.window):
        visible = torch.ones(rows, length, dtype=torch.bool, device=queries.device).tril(length - rows)
        if attention.window:
            visible = visible.triu(length - rows - attention.window + 1)
    if attention.softcap is None:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
        )[0]
    # torch's fused attention has no softcap.
    group = len(queries) // len(keys)  # the query heads that share a KV head
    scores = queries @ keys.repeat_interleave(group, 0).mT * attention.scale
    scores = torch.tanh(scores / attention.softcap) * attention.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values.repeat_interleave(group, 0)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to [rows, heads, head size]."""
    low, high = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]


class _TorchLlamaLayer:
    """One decoder layer. Each half returns what is to be added to the hidden states."""

    def __init__(self, backend: TorchBackend, weights: LlamaWeights) -> None:
        def norm(weight: Tensor) -> Norm:
            return Norm(backend.place(weight), weights.epsilon)

        self._heads = weights.heads
        self._attention = weights.attention
        self._attention_norm = norm(weights.attention_norm)
        self._feed_forward_norm = norm(weights.feed_forward_norm)
        self._head_norms = [norm(weight) for weight in (weights.query_norm, weights.key_norm) if weight is not None]
        self._qkv = backend.matrix(weights.qkv)
        self._out = backend.matrix(weights.out)
        self._gate = backend.matrix(weights.gate)
        self._up = backend.matrix(weights.up)
        self._down = backend.matrix(weights.down)
        matrices = (self._qkv, self._out, self._gate, self._up, self._down)
        norms = (self._attention_norm, self._feed_forward_norm, *self._head_norms)
        self.nbytes = tensor_bytes(*matrices, *(placed.weight for placed in norms))

    def attention(
        self, hidden: Tensor, rotary: tuple[Tensor, Tensor], pool: KvPool, layer: int, batch: Batch
    ) -> Tensor:
        qkv = self._qkv(self._attention_norm(hidden)).unflatten(1, (-1, pool.shape.head_size))
        queries, keys, values = qkv.split([self._heads, pool.shape.heads, pool.shape.heads], dim=1)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            queries = query_norm(queries)
            keys = key_norm(keys)
        pool.write(layer, batch, _rotate(keys, *rotary), values)
        attended = pool.attend(layer, batch, _rotate(queries, *rotary), self._attention)
        output: Tensor = self._out(attended.flatten(1))
        return output

    def feed_forward(self, hidden: Tensor) -> Tensor:
        normed = self._feed_forward_norm(hidden)
        output: Tensor = self._down(functional.silu(self._gate(normed)) * self._up(normed))
        return output


class _TorchLlamaLayers:
    def __init__(self, layers: list[_TorchLlamaLayer]) -> None:
        self._layers = layers
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        all_reduce = run.all_reduce or (lambda part: part)
        for index, layer in enumerate(self._layers):
            hidden += all_reduce(layer.attention(hidden, run.rotary, run.pool, index, run.batch))
            hidden += all_reduce(layer.feed_forward(hidden))
            if index < len(run.additions):
                hidden.index_add_(0, *run.additions[index])
        return hidden[run.keep]
