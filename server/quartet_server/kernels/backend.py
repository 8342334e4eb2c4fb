"""What a model asks of a device. `reference` answers in plain torch, `cpu` and `cuda` with our kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.batch import Batch
from quartet_server.kernels.graphs import Graphs

Activation = Literal["gelu", "gelu_pytorch_tanh"]
ACTIVATIONS = get_args(Activation)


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
    names: tuple[str, ...] = ()
    """Of the layers that it is made of."""


def joined(projections: list[Projection]) -> Projection:
    biases = [projection.bias for projection in projections if projection.bias is not None]
    names = tuple(name for projection in projections for name in projection.names)
    return Projection(torch.cat([it.weight for it in projections]), torch.cat(biases) if biases else None, names)


class Norm(NamedTuple):
    """A layer norm if it has a bias, and otherwise an RMS norm."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        if self.bias is not None:
            return functional.layer_norm(rows, rows.shape[-1:], self.weight, self.bias, self.epsilon)
        return self.weight * functional.rms_norm(rows.float(), rows.shape[-1:], eps=self.epsilon).to(rows.dtype)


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

    def fused(
        self, inputs: Tensor, norm: Norm | None = None, activation: Activation | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """The product, with what comes before and after it. It is added to `onto` in place."""
        output: Tensor = self(norm(inputs) if norm else inputs)
        if activation:
            output = functional.gelu(output, approximate="none" if activation == "gelu" else "tanh")
        return output if onto is None else onto.add_(output)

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
        """The keys and values in the batch's slots, as [layers, rows, heads, head size] on its device."""

    def restore(self, batch: Batch, keys: Tensor, values: Tensor) -> None:
        """Store what a pool of any backend, page size or dtype exported."""


@dataclass(frozen=True)
class LlamaPass:
    rotary: tuple[Tensor, Tensor]
    """cos and sin, [rows, head size]."""
    pool: KvPool
    batch: Batch
    keep: Tensor
    """In rising order."""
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
    """The rows to put in one step: enough to keep the device busy, and no more, since others wait for it."""

    shared_tokens: int
    """The most rows of prompts to put in a step that has streams in it."""

    free_rows: int
    """A step of up to this many rows takes little longer than one of a single row, since it waits for memory."""

    asynchronous: bool
    """Calls return before their work is done."""

    graphs: Graphs | None

    @property
    def score_tokens(self) -> int:
        """The same, for a model that answers in one pass."""

    def weight_size(self, stored: torch.dtype) -> int:
        """The most bytes that a matrix keeps for a weight of this type."""

    def matrix(self, projection: Projection, /) -> Matrix: ...

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        """Each layer is read only when its turn comes, so that no more than one is in memory twice."""

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype) -> KvPool: ...

    def each_item(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Runs blocks, which work in place and treat items apart, over [items, tokens, width]. Spoils `hidden`."""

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
