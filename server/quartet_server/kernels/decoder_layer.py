"""The fused path's decoder layer, over a backend's operations. The native one runs the whole stack in C++."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from torch import Tensor

from quartet_server.kernels.backend import LlamaPass, LlamaWeights, Matrix, Norm, Projection, joined, tensor_bytes


class LayerOperations(Protocol):
    """What a backend gives a decoder layer."""

    def place(self, tensor: Tensor) -> Tensor: ...

    def matrix(self, projection: Projection, /) -> Matrix: ...

    def add_and_norm(self, hidden: Tensor, addition: Tensor | None, norm: Norm) -> Tensor:
        """Adds `addition` to `hidden` in place, and returns the sum's norm."""

    def rotate(self, qkv: Tensor, heads: int, rotary: tuple[Tensor, Tensor], norms: Sequence[Norm]) -> None:
        """Applies the rotary embedding, in place, to the queries and keys of [rows, all heads, head size].

        They first go through the two `norms`, if there are any.
        """

    def gate(self, gates_and_values: Tensor) -> Tensor:
        """Multiplies the SiLU of each row's first half by its second half."""


class Sublayer(Protocol):
    """A mixer or a feed-forward. It takes normed rows, and returns this rank's part of what is added to them."""

    nbytes: int

    def __call__(self, normed: Tensor, run: LlamaPass, layer: int) -> Tensor: ...


class DecoderLayer(NamedTuple):
    mixer_norm: Norm
    mixer: Sublayer
    feed_forward_norm: Norm
    feed_forward: Sublayer

    @property
    def nbytes(self) -> int:
        norm_bytes = tensor_bytes(self.mixer_norm.weight, self.feed_forward_norm.weight)
        return norm_bytes + self.mixer.nbytes + self.feed_forward.nbytes


class DecoderLayers:
    """All the layers of a model, in order."""

    def __init__(self, operations: LayerOperations, layers: list[DecoderLayer]) -> None:
        self._add_and_norm = operations.add_and_norm
        self._layers = layers
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        all_reduce = run.all_reduce or (lambda part: part)
        cos, sin = run.rotary
        run = replace(run, rotary=(cos.contiguous(), sin.contiguous()))
        hidden = hidden.contiguous()
        pending = None  # A sublayer's result is added to `hidden` with the next one's norm, which saves a kernel.
        for index, layer in enumerate(self._layers):
            normed = self._add_and_norm(hidden, pending, layer.mixer_norm)
            pending = all_reduce(layer.mixer(normed, run, index))
            normed = self._add_and_norm(hidden, pending, layer.feed_forward_norm)
            pending = all_reduce(layer.feed_forward(normed, run, index))
            if index < len(run.additions):
                pending.index_add_(0, *run.additions[index])
        if pending is not None:
            hidden.add_(pending)
        return hidden[run.keep]


def llama_layer(operations: LayerOperations, weights: LlamaWeights) -> DecoderLayer:
    def norm(weight: Tensor) -> Norm:
        return Norm(operations.place(weight), weights.epsilon)

    head_norms = [norm(weight) for weight in (weights.query_norm, weights.key_norm) if weight is not None]
    attention = _Attention(operations, weights, head_norms)
    feed_forward = _GatedFeedForward(operations, weights)
    return DecoderLayer(norm(weights.attention_norm), attention, norm(weights.feed_forward_norm), feed_forward)


class _Attention:
    def __init__(self, operations: LayerOperations, weights: LlamaWeights, head_norms: list[Norm]) -> None:
        self._rotate = operations.rotate
        self._heads = weights.heads
        self._attention = weights.attention
        self._head_norms = head_norms
        self._qkv = operations.matrix(weights.qkv)
        self._out = operations.matrix(weights.out)
        self.nbytes = tensor_bytes(self._qkv, self._out, *(norm.weight for norm in head_norms))

    def __call__(self, normed: Tensor, run: LlamaPass, layer: int) -> Tensor:
        pool = run.pool
        qkv = self._qkv(normed).unflatten(1, (-1, pool.shape.head_size))
        self._rotate(qkv, self._heads, run.rotary, self._head_norms)
        queries, keys, values = qkv.split([self._heads, pool.shape.heads, pool.shape.heads], dim=1)
        pool.write(layer, run.batch, keys, values)
        output: Tensor = self._out(pool.attend(layer, run.batch, queries, self._attention).flatten(1))
        return output


class _GatedFeedForward:
    def __init__(self, operations: LayerOperations, weights: LlamaWeights) -> None:
        self._gate = operations.gate
        self._gate_up = operations.matrix(joined([weights.gate, weights.up]))
        self._down = operations.matrix(weights.down)
        self.nbytes = tensor_bytes(self._gate_up, self._down)

    def __call__(self, normed: Tensor, run: LlamaPass, layer: int) -> Tensor:
        output: Tensor = self._down(self._gate(self._gate_up(normed)))
        return output
