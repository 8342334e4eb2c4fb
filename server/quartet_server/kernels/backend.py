"""What a model asks of a device. `reference` answers in plain torch, `cpu` with the native kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quartet_server.kernels.batch import Batch


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Attention:
    scale: float
    causal: bool = True
    window: int | None = None
    """How many tokens a row sees, its own included."""
    softcap: float | None = None


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None


@dataclass(frozen=True)
class LlamaWeights:
    attention_norm: Tensor
    qkv: Projection
    query_norm: Tensor | None
    key_norm: Tensor | None
    out: Projection
    feed_forward_norm: Tensor
    gate: Projection
    up: Projection
    down: Projection
    heads: int
    epsilon: float
    attention: Attention


class Matrix(torch.nn.Module):
    """A linear layer, stored as its backend likes. It can take the place of a `torch.nn.Linear`."""

    def rows(self, ids: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding needs no copy of its own."""
        raise NotImplementedError


class KvPool(Protocol):
    shape: KvShape
    dtype: torch.dtype
    pages: int
    page_size: int

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        """Store [rows, heads, head size] in the batch's slots."""

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        """[rows, query heads, head size], each row over its own sequence."""

    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The keys and values in the batch's slots, as [layers, rows, heads, head size] on the CPU."""

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        """Store what a pool of any backend, page size or dtype exported."""


@dataclass(frozen=True)
class LlamaPass:
    rotary: tuple[Tensor, Tensor]
    """cos and sin, [rows, head size]."""
    pool: KvPool
    batch: Batch
    keep: Tensor
    additions: Sequence[tuple[Tensor, Tensor]] = ()
    """For each of the first layers, but never the last: rows, and what is added to them after it."""
    total: Callable[[Tensor], Tensor] | None = None
    """Sums a half layer's result over the ranks, where each has a part of the weights."""


class LlamaLayers(Protocol):
    nbytes: int

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        """The rows to keep of the last layer's output. Spoils `hidden`."""


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype
    """Of the activations."""
    kv_dtype: torch.dtype
    """For a pool whose dtype nobody chose."""
    page_size: int
    step_tokens: int
    """The rows to put in one step: enough to keep the device busy, and no more, since streams wait for it."""

    @property
    def score_tokens(self) -> int:
        """The same, for a model that answers in one pass."""

    def weight_size(self, stored: torch.dtype) -> int:
        """The most bytes that a matrix keeps for a weight of this type."""

    def matrix(self, projection: Projection, /) -> Matrix: ...

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        """Each layer is read only when its turn comes, so that no more than one is in memory twice."""

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> KvPool: ...

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Unmasked attention within each item of [items, tokens, heads, head size]."""


def tensor_bytes(*holders: torch.nn.Module | Tensor | None) -> int:
    """The size of these tensors and of those in these modules, each counted once."""
    tensors: set[Tensor] = set()
    for holder in holders:
        if isinstance(holder, torch.nn.Module):
            tensors.update(holder.parameters(), holder.buffers())
        elif holder is not None:
            tensors.add(holder)
    return sum(tensor.nbytes for tensor in tensors)
