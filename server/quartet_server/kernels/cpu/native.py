"""The backend that runs the native kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import (
    Attention,
    KvPool,
    KvShape,
    LlamaPass,
    LlamaWeights,
    Projection,
    joined,
    tensor_bytes,
    unjoined,
)
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.cpu.matrix import PackedMatrices, PackedMatrix
from quartet_server.kernels.cpu.pool import PanelPool, attention_struct, lazy_pages, panel_page_bytes
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int4 import Int4, in_int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.quantized import JoinedWeight, Weight, alike_quantized
from quartet_server.kernels.rounding import Rounding
from quartet_server.kernels.torch_pool import TorchPool
from quartet_server.runtime import heap


class NativeBackend:
    """The `Backend` for a CPU. That protocol explains the attributes."""

    device = torch.device("cpu")
    dtype = torch.float32
    kv_dtype = torch.float16
    step_tokens = 288  # a whole number of tiles for every instruction set
    pooling_tokens = 4 * step_tokens
    fused_step_tokens = 96
    mixed_prefill_tokens = 72
    memory_bound_rows = 6
    asynchronous = False
    graphs: Graphs | None = None

    def __init__(
        self, instruction_set: str, weight_dtype: torch.dtype | None = None, rounding: Rounding | None = None
    ) -> None:
        self._kernels = library.load(instruction_set)
        self._kernels.api.qt_set_threads(torch.get_num_threads())
        self._weight_dtype = weight_dtype
        self._rounding = rounding
        self._arena = Arena()
        self._encoder_pool: KvPool | None = None
        self.page_size = self.panel_width = self._kernels.panel_width

    def weight_size(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, (self._weight_dtype or stored).itemsize)

    def matrix(self, *projections: Projection) -> PackedMatrix:
        """Packs one projection, or a gate and its values."""
        if len(projections) == 1 and isinstance(projections[0].weight, JoinedWeight):
            first, *others = map(self.matrix, unjoined(projections[0]))
            first.extend(others)
            return first
        names = (name for projection in projections for name in projection.names)
        rounding = self._rounding if self._rounding and self._rounding.covers(names) else None
        if isinstance(rounding, Int4):
            projections = tuple(in_int4(projection, self.device) for projection in projections)
        dtype = torch.int8 if isinstance(rounding, Int8) else self._weight_dtype
        return PackedMatrix(self._kernels, self._arena, dtype, *projections)

    def matrix_group(self, count: int, read: Callable[[int], Projection]) -> PackedMatrices:
        return PackedMatrices(self._kernels, [self.matrix(read(index)) for index in range(count)])

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> "_NativeLlamaLayers":
        layers = [_NativeLlamaLayer(self, self._kernels, read(index)) for index in range(count)]
        return _NativeLlamaLayers(self._kernels, layers)

    def page_bytes(self, shape: KvShape, dtype: torch.dtype) -> int:
        if shape.needs_torch:
            return self.page_size * shape.size * dtype.itemsize
        return panel_page_bytes(self._kernels, shape, dtype)

    def page_memory(self, pages: int, page_bytes: int) -> Tensor:
        return lazy_pages(pages, page_bytes)

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype, memory: Tensor | None = None) -> KvPool:
        if memory is None:
            memory = self.page_memory(pages, self.page_bytes(shape, dtype))
        if shape.needs_torch:
            return TorchPool(shape, self.page_size, dtype, memory)
        return PanelPool(self._kernels, shape, dtype, memory)

    def run_encoder_blocks(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Runs the items one by one. One fills the cores, and its activations are likelier to stay in the cache."""
        with heap.reusing():
            hidden = hidden.contiguous()
            for item in hidden.split(1):
                blocks(item)
        return hidden

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """The kernel attends only over pages, so each item's keys and values pass through a pool of one layer."""
        _, tokens, heads, head_size = keys.shape
        shape = KvShape(1, heads, head_size)
        pages = math.ceil(tokens / self.page_size)
        pool = self._encoder_pool
        if pool is None or pool.shape != shape or pool.pages < pages:
            pool = self.pool(shape, pages, torch.float32)
            self._encoder_pool = pool
        batch = Batch([Span(range(pages), tokens, tokens)], self.page_size)
        outputs = []
        for item in range(len(queries)):
            pool.write(0, batch, keys[item], values[item])
            outputs.append(pool.attend(0, batch, queries[item], Attention(scale, causal=False)))
        return torch.stack(outputs) if len(outputs) > 1 else outputs[0][None]


class _NativeLlamaLayer:
    """One layer's weights. The layer owns the memory that its `struct` points into."""

    def __init__(self, backend: NativeBackend, kernels: Kernels, weights: LlamaWeights) -> None:
        self._matrices = {
            "qkv": backend.matrix(weights.qkv),
            "out": backend.matrix(weights.out),
            "gate_up": backend.matrix(*_gate_and_up(weights)),
            "down": backend.matrix(weights.down),
        }
        self._norms = {
            "attention_norm": _float32_copy(weights.attention_norm),
            "feed_forward_norm": _float32_copy(weights.feed_forward_norm),
            "query_norm": _float32_copy(weights.query_norm),
            "key_norm": _float32_copy(weights.key_norm),
        }
        self.hidden_size = self._matrices["qkv"].inputs
        self.kv_heads, self.head_size = _kv_head_shape(weights)
        self.nbytes = tensor_bytes(*self._matrices.values(), *self._norms.values())
        self._attention = weights.attention
        attention = attention_struct(kernels, self._attention, weights.heads)
        self.struct = kernels.struct(
            "LlamaLayer",
            **{field: matrix.struct[0] for field, matrix in self._matrices.items()},
            **{field: kernels.unchecked_pointer(norm) for field, norm in self._norms.items()},
            epsilon=weights.epsilon,
            attention=attention[0],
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


def _float32_copy(norm: Tensor | None) -> Tensor | None:
    return None if norm is None else norm.to(torch.float32, copy=True)


class _NativeLlamaLayers:
    """Runs as many layers as it can in one call to C++, and the rest half a layer at a time.

    Python has to step in to sum over ranks, to add to rows between layers, and to drop rows inside the last layer.
    """

    def __init__(self, kernels: Kernels, layers: list[_NativeLlamaLayer]) -> None:
        if len({(layer.hidden_size, layer.kv_heads, layer.head_size) for layer in layers}) != 1:
            raise ValueError("The layers must all have one width and one shape of KV.")
        self._kernels = kernels
        self._layers = layers
        self._kv_shape = KvShape(len(layers), layers[0].kv_heads, layers[0].head_size)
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
        hidden_pointer = kernels.pointer(hidden, (rows, last.hidden_size))
        cos, sin = (kernels.pointer(table, (rows, pool.shape.head_size)) for table in run.rotary)

        def run_half(kernel: Callable[..., None], *arguments: object) -> None:
            """Adds half a layer's result to `hidden`. If ranks share the weights, their parts are summed first."""
            output = torch.zeros_like(hidden) if run.all_reduce else hidden
            kernel(*arguments, kernels.unchecked_pointer(hidden), kernels.unchecked_pointer(output))
            if run.all_reduce:
                hidden.add_(run.all_reduce(output))

        whole_layers = 0 if run.all_reduce or run.additions else len(self._layers) - 1
        kernels.api.qt_llama_layers(self._structs, whole_layers, pool.struct, batch, cos, sin, hidden_pointer)
        for index, layer in enumerate(self._layers[whole_layers:], whole_layers):
            run_half(kernels.api.qt_llama_attention, layer.struct, pool.struct, index, batch, cos, sin)
            if layer is last and len(run.keep) < rows:
                hidden = hidden[run.keep]  # the other rows were needed only for their keys and values
                rows = len(hidden)
            run_half(kernels.api.qt_llama_feed_forward, layer.struct, rows)
            if index < len(run.additions):
                hidden.index_add_(0, *run.additions[index])
        return hidden
