"""The backend that runs the native kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvPool, KvShape, LlamaWeights, Projection, unjoined
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.adapters import NativeAdapters
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.llama import NativeLlamaLayer, NativeLlamaLayers
from quartet_server.kernels.cpu.matrix import PackedMatrices, PackedMatrix
from quartet_server.kernels.cpu.pool import PanelPool, lazy_pages, panel_page_bytes
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.int4 import Int4, in_int4
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing
from quartet_server.kernels.quantized import JoinedWeight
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
    has_triton = False
    graphs: Graphs | None = None

    def __init__(
        self,
        instruction_set: str,
        weight_dtype: torch.dtype | None = None,
        rounding: Rounding | None = None,
        narrowing: Narrowing = Narrowing.NONE,
    ) -> None:
        self.kernels = library.load(instruction_set)
        self.kernels.api.qt_set_threads(torch.get_num_threads())
        self._weight_dtype = weight_dtype
        self._rounding = rounding
        self.narrowing = narrowing if self.kernels.api.qt_multiplies_bytes() else narrowing & ~Narrowing.INT8
        self._arena = Arena()
        self.adapters = NativeAdapters(self.kernels)
        self._encoder_pool: KvPool | None = None
        self.page_size = self.panel_width = self.kernels.panel_width

    def weight_size(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, (self._weight_dtype or stored).itemsize)

    def matrix(self, *projections: Projection) -> PackedMatrix:
        """Packs one projection, or a gate and its values."""
        if len(projections) == 1 and isinstance(projections[0].weight, JoinedWeight):
            first, *others = map(self.matrix, unjoined(projections[0]))
            first.extend(others)
            return first
        names = [name for projection in projections for name in projection.names]
        rounding = self._rounding and self._rounding.of_matrix(names)
        if isinstance(rounding, Int4):
            projections = tuple(in_int4(projection, self.device) for projection in projections)
        dtype = torch.int8 if isinstance(rounding, Int8) else self._weight_dtype
        matrix = PackedMatrix(self.kernels, self._arena, dtype, self.narrowing, *projections)
        parts = tuple(part for projection in projections for part in projection.parts)
        if parts:
            matrix.struct.site = self.adapters.add_site(parts, is_gated=len(projections) == 2)
        return matrix

    def matrix_group(self, count: int, read: Callable[[int], Projection]) -> PackedMatrices:
        return PackedMatrices(self.kernels, [self.matrix(read(index)) for index in range(count)])

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> NativeLlamaLayers:
        layers = [NativeLlamaLayer(self.kernels, self.matrix, read(index)) for index in range(count)]
        return NativeLlamaLayers(self.kernels, layers)

    def page_bytes(self, shape: KvShape, dtype: torch.dtype) -> int:
        if shape.needs_torch:
            return self.page_size * shape.size * dtype.itemsize
        return panel_page_bytes(self.kernels, shape, dtype)

    def page_memory(self, pages: int, page_bytes: int) -> Tensor:
        return lazy_pages(pages, page_bytes)

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype, memory: Tensor | None = None) -> KvPool:
        if memory is None:
            memory = self.page_memory(pages, self.page_bytes(shape, dtype))
        if shape.needs_torch:
            return TorchPool(shape, self.page_size, dtype, memory)
        return PanelPool(self.kernels, shape, dtype, memory)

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
