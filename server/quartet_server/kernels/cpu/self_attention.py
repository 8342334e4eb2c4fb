"""The attention block, in one call to C++. `blocks` says what a block is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from quartet_server.kernels.backend import Attention, KvPool, Norm
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.cpu.binding import Kernels, Pointer, Struct
from quartet_server.kernels.cpu.blocks import Residual, norm_struct, require
from quartet_server.kernels.cpu.matrix import Chain, PackedMatrix
from quartet_server.kernels.cpu.pool import PanelPool, attention_struct

RotaryPairs = Literal["neither", "halves_of_head", "halves_on_half_tables", "neighbours"]
Rotary = tuple[Tensor, Tensor]
"""The rotary embedding's cos and sin, each with a row for each of a step's rows."""


@dataclass(frozen=True)
class Heads:
    """What is done to the heads between their product and attention. `Heads` in `src/api.h` explains the fields."""

    query_heads: int
    kv_heads: int
    size: int
    pairs: RotaryPairs
    rotated: int
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False

    @property
    def width(self) -> int:
        """The outputs of the first product."""
        return ((1 + self.gated) * self.query_heads + 2 * self.kv_heads) * self.size

    def struct(self, kernels: Kernels) -> Struct:
        require(min(self.query_heads, self.kv_heads, self.size) > 0, "the heads")
        require(self.query_heads % self.kv_heads == 0 and 0 <= self.rotated <= self.size, "the heads")
        return kernels.struct(
            "Heads",
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            size=self.size,
            gated=self.gated,
            query_norm=norm_struct(kernels, self.query_norm, self.size, self.query_heads * self.size)[0],
            key_norm=norm_struct(kernels, self.key_norm, self.size, self.kv_heads * self.size)[0],
            pairs=kernels.rotary_pairs[self.pairs],
            rotated=self.rotated,
        )

    def tables(self, kernels: Kernels, rotary: Rotary | None, rows: int) -> list[Pointer]:
        if self.pairs == "neither":
            return [kernels.null, kernels.null]
        width = self.rotated // 2 if self.pairs == "halves_on_half_tables" else self.rotated
        if rotary is None or any(table.numel() != rows * width for table in rotary):
            raise ValueError(f"The heads need rotary tables of {rows} rows of {width}.")
        return [kernels.pointer(table, table.shape) for table in rotary]

    def place(self, kernels: Kernels, qkv: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values that attention would be given, each as [rows, all heads' numbers]."""
        rows = len(qkv)
        qkv = qkv.clone()
        queries = torch.empty(rows, self.query_heads * self.size)
        kernels.api.qt_place_heads(
            self.struct(kernels),
            *self.tables(kernels, rotary, rows),
            rows,
            kernels.pointer(qkv, (rows, self.width)),
            kernels.unchecked_pointer(queries),
        )
        keys, values = qkv[:, -2 * self.kv_heads * self.size :].chunk(2, dim=1)
        return queries, keys, values


class SelfAttention:
    """Stores the rows' keys and values in a pool, and attends to it."""

    def __init__(
        self, kernels: Kernels, qkv: Sequence[PackedMatrix], heads: Heads, attention: Attention, out: PackedMatrix
    ) -> None:
        self._kernels = kernels
        chain = Chain(kernels, qkv)
        self._parts = (chain, attention, out)
        self.heads = heads
        self.width = chain.inputs
        require(chain.outputs == heads.width, "an attention block")
        require((out.outputs, out.inputs) == (self.width, heads.query_heads * heads.size), "an attention block")
        self.struct = kernels.struct(
            "SelfAttention",
            qkv=chain.struct[0],
            out=out.struct[0],
            heads=heads.struct(kernels)[0],
            attention=attention_struct(kernels, attention, heads.query_heads)[0],
        )

    def __call__(
        self,
        residual: Residual,
        hidden: Tensor,
        output: Tensor,
        place: tuple[KvPool, int, Batch],
        rotary: Rotary | None,
    ) -> None:
        """`place` is the pool, the layer's index in it, and the rows' pages."""
        pool, layer, batch = place
        if not isinstance(pool, PanelPool):
            raise TypeError("A native block needs a native pool.")
        rows, source, target = residual.pointers(self.width, hidden, output)
        shape = pool.shape
        require((shape.heads, shape.head_size) == (self.heads.kv_heads, self.heads.size), "a block and its pool")
        require(0 <= layer < shape.layers and rows == len(batch.slots), "a block and its batch")
        kernels = self._kernels
        batch_struct = pool.batch_struct(batch, with_slots=True)
        cos, sin = self.heads.tables(kernels, rotary, rows)
        kernels.api.qt_self_attention(
            self.struct, residual.struct, pool.struct, layer, batch_struct, cos, sin, source, target
        )
