"""The backend that runs the native kernels."""

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvShape, LlamaPass, LlamaWeights, Projection, tensor_bytes
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.library import address
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.kernels.cpu.pool import PanelPool, attention_struct
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int8 import Int8
from quartet_server.runtime import heap


class NativeBackend:
    device = torch.device("cpu")
    dtype = torch.float32
    kv_dtype = torch.float16
    step_tokens = 288  # a whole number of tiles for every instruction set
    score_tokens = 4 * step_tokens
    shared_tokens = 72
    free_rows = 6
    asynchronous = False
    graphs: Graphs | None = None

    def __init__(self, instruction_set: str, weight_dtype: torch.dtype | None = None, int8: Int8 | None = None) -> None:
        self._kernels = library.load(instruction_set)
        self._kernels.qt_set_threads(torch.get_num_threads())
        self._weight_dtype = weight_dtype
        self._int8 = int8
        self._arena = Arena()
        self._encoder_pool: PanelPool | None = None
        self.page_size: int = self._kernels.qt_panel_width()

    def weight_size(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, (self._weight_dtype or stored).itemsize)

    def matrix(self, *projections: Projection) -> PackedMatrix:
        int8 = self._int8 and self._int8.covers(name for it in projections for name in it.names)
        return PackedMatrix(self._kernels, self._arena, torch.int8 if int8 else self._weight_dtype, *projections)

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> "_LlamaLayers":
        layers = [_LlamaLayer(self, read(index)) for index in range(count)]
        return _LlamaLayers(self._kernels, layers)

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> PanelPool:
        return PanelPool(self._kernels, shape, pages, dtype)

    def each_item(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """One item fills the cores, and its activations are likelier to stay in the cache."""
        with heap.reusing():
            for item in (hidden := hidden.contiguous()).split(1):
                blocks(item)
        return hidden

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        _, tokens, heads, head_size = keys.shape
        shape, pages = KvShape(1, heads, head_size), math.ceil(tokens / self.page_size)
        pool = self._encoder_pool
        if pool is None or pool.shape != shape or pool.pages < pages:
            pool = self._encoder_pool = self.pool(shape, pages, torch.float32)
        batch = Batch([Span(range(pages), tokens, tokens)], self.page_size)
        outputs = []
        for item in range(len(queries)):
            pool.write(0, batch, keys[item], values[item])
            outputs.append(pool.attend(0, batch, queries[item], Attention(scale, causal=False)))
        return torch.stack(outputs) if len(outputs) > 1 else outputs[0][None]


class _LlamaLayer:
    """Owns the memory that `struct` points into."""

    def __init__(self, backend: NativeBackend, weights: LlamaWeights) -> None:
        groups = ([weights.qkv], [weights.out], [weights.gate, weights.up], [weights.down])
        self._matrices = [backend.matrix(*group) for group in groups]
        self._norms = [
            None if norm is None else norm.to(torch.float32, copy=True)
            for norm in (weights.attention_norm, weights.feed_forward_norm, weights.query_norm, weights.key_norm)
        ]
        self.nbytes = tensor_bytes(*self._matrices, *self._norms)
        self.struct = library.LlamaLayer(
            *(matrix.struct for matrix in self._matrices),
            *(None if norm is None else norm.data_ptr() for norm in self._norms),
            weights.epsilon,
            attention_struct(weights.attention, weights.heads),
        )


class _LlamaLayers:
    def __init__(self, kernels: ctypes.CDLL, layers: list[_LlamaLayer]) -> None:
        self._kernels = kernels
        self._layers = layers
        self._structs = (library.LlamaLayer * len(layers))(*(layer.struct for layer in layers))
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        if not isinstance(pool := run.pool, PanelPool):
            raise TypeError("The native layers need a native pool.")
        attention, feed_forward = self._kernels.qt_llama_attention, self._kernels.qt_llama_feed_forward
        last = self._layers[-1]
        rows, described = len(run.batch.slots), pool.describe(run.batch, slots=True)
        address(hidden, rows, last.struct.qkv.inputs)
        cos, sin = (address(table, rows, pool.shape.head_size) for table in run.rotary)

        def add(half: Callable[..., None], *arguments: object) -> None:
            output = torch.zeros_like(hidden) if run.total else hidden
            half(*arguments, hidden.data_ptr(), output.data_ptr())
            if run.total:
                hidden.add_(run.total(output))

        done = 0 if run.total or run.additions else len(self._layers) - 1
        self._kernels.qt_llama_layers(self._structs, done, pool.struct, described, cos, sin, hidden.data_ptr())
        for index, layer in enumerate(self._layers[done:], done):
            add(attention, layer.struct, pool.struct, index, described, cos, sin)
            if layer is last and len(run.keep) < rows:
                hidden = hidden[run.keep]  # the other rows were needed only for their keys and values
                rows = len(hidden)
            add(feed_forward, layer.struct, rows)
            if index < len(run.additions):
                hidden.index_add_(0, *run.additions[index])
        return hidden
