"""The layers of a Llama-shaped model, of which one call to C++ runs as many as it can."""

from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import KvShape, LlamaPass, LlamaWeights, Norm, Projection, joined, tensor_bytes
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.blocks import FeedForward, Gate, Residual
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.kernels.cpu.pool import PanelPool
from quartet_server.kernels.cpu.self_attention import Heads, SelfAttention
from quartet_server.kernels.quantized import Weight, alike_quantized


class NativeLlamaLayer:
    """One layer's weights. The layer owns the memory that its `struct` points into."""

    def __init__(self, kernels: Kernels, matrix: Callable[..., PackedMatrix], weights: LlamaWeights) -> None:
        kv_heads, head_size = _kv_head_shape(weights)
        norm_weights = (weights.attention_norm, weights.feed_forward_norm, weights.query_norm, weights.key_norm)
        norms = [_float32_norm(weight, weights.epsilon) for weight in norm_weights]
        attention_norm, feed_forward_norm, query_norm, key_norm = norms
        qkv = matrix(weights.qkv)
        out = matrix(weights.out)
        gate_up = matrix(*_gate_and_up(weights))
        down = matrix(weights.down)
        heads = Heads(weights.heads, kv_heads, head_size, "halves_of_head", head_size, query_norm, key_norm)
        self.width = qkv.inputs
        self.attention = SelfAttention(kernels, [qkv], heads, weights.attention, out)
        self.feed_forward = FeedForward(kernels, [gate_up], Gate(), down)
        self.around_attention = Residual(kernels, self.width, attention_norm)
        self.around_feed_forward = Residual(kernels, self.width, feed_forward_norm)
        self.nbytes = tensor_bytes(qkv, out, gate_up, down, *(norm.weight for norm in norms if norm))
        self.struct = kernels.struct(
            "LlamaLayer",
            around_attention=self.around_attention.struct[0],
            attention=self.attention.struct[0],
            around_feed_forward=self.around_feed_forward.struct[0],
            feed_forward=self.feed_forward.struct[0],
        )


def _gate_and_up(weights: LlamaWeights) -> list[Projection]:
    """The two share their panels, unless they are quantised in different ways."""
    both = [weights.gate, weights.up]
    if all(isinstance(each.weight, Tensor) for each in both) or alike_quantized([each.weight for each in both]):
        return both
    return [joined(both)]


def _kv_head_shape(weights: LlamaWeights) -> tuple[int, int]:
    """Returns the number and the size of a layer's KV heads, once all of its weights are known to fit together."""
    qkv_width, width = weights.qkv.weight.shape
    head_size = weights.out.weight.shape[1] // max(weights.heads, 1)
    kv_heads = (qkv_width // max(head_size, 1) - weights.heads) // 2
    inner = len(weights.gate.weight)
    expected: list[tuple[Weight | None, tuple[int, ...]]] = [
        (weights.attention_norm, (width,)),
        (weights.qkv.weight, ((weights.heads + 2 * kv_heads) * head_size, width)),
        (weights.out.weight, (width, weights.heads * head_size)),
        (weights.feed_forward_norm, (width,)),
        (weights.gate.weight, (inner, width)),
        (weights.up.weight, (inner, width)),
        (weights.down.weight, (width, inner)),
    ]
    if weights.query_norm is not None or weights.key_norm is not None:
        expected += [(weights.query_norm, (head_size,)), (weights.key_norm, (head_size,))]
    if kv_heads < 1 or weights.heads % kv_heads or any(got is None or got.shape != shape for got, shape in expected):
        raise ValueError(f"The weights of a layer with {weights.heads} heads do not fit together.")
    return kv_heads, head_size


def _float32_norm(weight: Tensor | None, epsilon: float) -> Norm | None:
    return None if weight is None else Norm(weight.to(torch.float32, copy=True), epsilon)


class NativeLlamaLayers:
    """Runs as many layers as it can in one call to C++, and the rest half a layer at a time.

    Python has to step in to sum over ranks, to add to rows between layers, and to drop rows inside the last layer.
    """

    def __init__(self, kernels: Kernels, layers: list[NativeLlamaLayer]) -> None:
        shapes = {(layer.width, layer.attention.heads.kv_heads, layer.attention.heads.size) for layer in layers}
        if len(shapes) != 1:
            raise ValueError("The layers must all have one width and one shape of KV.")
        _, kv_heads, head_size = shapes.pop()
        self._kernels = kernels
        self._layers = layers
        self._kv_shape = KvShape(len(layers), kv_heads, head_size)
        self._structs = kernels.struct_array("LlamaLayer", [layer.struct[0] for layer in layers])
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        pool = run.pool
        if not isinstance(pool, PanelPool):
            raise TypeError("The native layers need a native pool.")
        if pool.shape != self._kv_shape:
            raise ValueError(f"The layers need a pool of {self._kv_shape}, not of {pool.shape}.")
        kernels = self._kernels
        last = self._layers[-1]
        rows = len(run.batch.slots)
        batch = pool.batch_struct(run.batch, with_slots=True)
        hidden_pointer = kernels.pointer(hidden, (rows, last.width))
        cos, sin = (kernels.pointer(table, (rows, pool.shape.head_size)) for table in run.rotary)

        def run_half(block: Callable[..., None], residual: Residual, *arguments: object) -> None:
            """Adds half a layer's result to `hidden`. If ranks share the weights, their parts are summed first."""
            output = torch.zeros_like(hidden) if run.all_reduce else hidden
            block(residual, hidden, output, *arguments)
            if run.all_reduce:
                hidden.add_(run.all_reduce(output))

        whole_layers = 0 if run.all_reduce or run.additions else len(self._layers) - 1
        kernels.api.qt_llama_layers(self._structs, whole_layers, pool.struct, batch, cos, sin, hidden_pointer)
        for index, layer in enumerate(self._layers[whole_layers:], whole_layers):
            run_half(layer.attention, layer.around_attention, (pool, index, run.batch), run.rotary)
            if layer is last and len(run.keep) < rows:
                hidden = hidden[run.keep]  # the other rows were needed only for their keys and values
            run_half(layer.feed_forward, layer.around_feed_forward)
            if index < len(run.additions):
                hidden.index_add_(0, *run.additions[index])
        return hidden
