"""What a model asks of a device. `reference` answers in plain torch, `cpu` and `cuda` with our kernels.

A row is one token of a step. A step packs the tokens of all its sequences into one run of rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.adapters import Adapters, LayerPart, cut_outputs
from quartet_server.kernels.batch import Batch, Slots
from quartet_server.kernels.graphs import Graphs
from quartet_server.kernels.quantized import JoinedWeight, Weight, concatenated

Activation = Literal["gelu", "gelu_pytorch_tanh"]
ACTIVATIONS = get_args(Activation)


@dataclass(frozen=True)
class KvShape:
    """What the KV cache holds for one token. `heads` counts the KV heads on this rank."""

    layers: int
    heads: int
    head_size: int
    latent: bool = False
    """Whether the keys serve as the values too, and so are stored once, as in multi-head latent attention."""
    sparse: bool = False
    """Whether each row attends only to some tokens that are selected for it."""

    @property
    def needs_torch(self) -> bool:
        """Whether only plain torch attends to it. Our kernels select no tokens, and would need a latent twice."""
        return self.latent or self.sparse

    @property
    def size(self) -> int:
        """How many numbers that is."""
        return math.prod(self.block(1))

    def block(self, rows: int) -> tuple[int, int, int, int, int]:
        """The shape in which KV passes between pools: [layers, keys and values, rows, heads, head size]."""
        return self.layers, 1 if self.latent else 2, rows, self.heads, self.head_size


@dataclass(frozen=True)
class Attention:
    """How a layer attends."""

    scale: float
    causal: bool = True
    window: int | None = None
    """How far back a row sees, its own token included."""
    softcap: float | None = None
    """A score becomes `softcap * tanh(score / softcap)`."""
    chunk: int | None = None
    """The sequence is cut into runs of this many tokens, and a row sees only its own run."""
    sinks: Tensor | None = None
    """One more score for each query head, in float32. It takes its share of the softmax, and has no value."""
    selected: Tensor | None = None
    """For a sparse shape, the tokens that each row sees, as [rows, count]. A negative entry stands for none."""

    def first_visible(self, position: int) -> int:
        """Returns the first token that the row at this position sees."""
        in_window = max(0, position + 1 - self.window) if self.window else 0
        return max(in_window, position - position % self.chunk if self.chunk else 0)


@dataclass(frozen=True)
class Projection:
    """A linear layer's weights as a checkpoint has them, before a backend makes a `Matrix` of them."""

    weight: Weight
    """[outputs, inputs]"""
    bias: Tensor | None = None
    names: tuple[str, ...] = ()
    """The names of the checkpoint's layers that the projection is made of."""
    parts: tuple[LayerPart, ...] = ()
    """If adapters may add to it, these are the model's layers that its outputs belong to, side by side."""

    def as_layer(self, name: str) -> "Projection":
        """Returns the projection as the whole of the layer that adapters know by this name."""
        outputs, inputs = self.weight.shape
        return replace(self, parts=(LayerPart(name, range(outputs), range(inputs)),))


def joined(projections: list[Projection]) -> Projection:
    """One projection that gives the outputs of all of these, side by side."""
    weights = [projection.weight for projection in projections]
    biases = [projection.bias for projection in projections if projection.bias is not None]
    names = tuple(name for projection in projections for name in projection.names)
    parts = tuple(part for projection in projections for part in projection.parts)
    return Projection(concatenated(weights), torch.cat(biases) if biases else None, names, parts)


def unjoined(projection: Projection) -> list[Projection]:
    """Returns a projection for each part of a `JoinedWeight`, or else just the projection."""
    if not isinstance(projection.weight, JoinedWeight):
        return [projection]
    parts = projection.weight.parts
    biases = [None] * len(parts) if projection.bias is None else projection.bias.split([len(part) for part in parts])
    bounds = pairwise(accumulate(map(len, parts), initial=0))
    return [
        Projection(part, bias, projection.names, cut_outputs(projection.parts, range(*outputs)))
        for part, bias, outputs in zip(parts, biases, bounds, strict=True)
    ]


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
    """One decoder layer of Llama's shape: attention and then a gated feed-forward, each after an RMS norm."""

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
    """The query heads on this rank."""
    epsilon: float
    attention: Attention


class Matrix(torch.nn.Module):
    """A linear layer, stored as its backend likes. It can take the place of a `torch.nn.Linear`."""

    def fused(
        self, inputs: Tensor, norm: Norm | None = None, activation: Activation | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """Applies the norm, this layer and the activation. If `onto` is given, the result is added to it in place."""
        output: Tensor = self(norm(inputs) if norm else inputs)
        if activation:
            output = functional.gelu(output, approximate="none" if activation == "gelu" else "tanh")
        return output if onto is None else onto.add_(output)

    def rows(self, ids: Tensor) -> Tensor:
        """Looks up rows of the weight, so that a tied embedding needs no copy of its own."""
        raise NotImplementedError


class MatrixGroup(torch.nn.Module):
    """Linear layers of one shape, such as a layer's experts have. Each takes its own run of the rows."""

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """Multiplies the rows up to `ends[0]` by the first matrix, and so on. Rows past the last end give anything."""
        raise NotImplementedError


class KvPool(Protocol):
    """The memory of a paged KV cache. A batch says which pages to use; the engine allocates them."""

    shape: KvShape
    dtype: torch.dtype
    pages: int
    page_size: int

    def write(self, layer: int, batch: Batch, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values of [rows, heads, head size] in the batch's slots."""

    def attend(self, layer: int, batch: Batch, queries: Tensor, attention: Attention) -> Tensor:
        """Has each row attend over its own sequence. The queries and the result are [rows, query heads, head size]."""

    def read_block(self, layers: slice, heads: slice, slots: Slots, into: Tensor) -> None:
        """Fills a dense block (see `KvShape.block`) of the pool's dtype and device. Any thread may call this."""

    def write_block(self, layers: slice, heads: slice, slots: Slots, block: Tensor) -> None:
        """Stores a block that a pool of any backend, page size or dtype has given. Any thread may call this."""


@dataclass(frozen=True)
class LlamaPass:
    """What one pass through the decoder layers needs besides the hidden states."""

    rotary: tuple[Tensor, Tensor]
    """The rotary embedding's cos and sin, each [rows, head size]."""
    pool: KvPool
    batch: Batch
    keep: Tensor
    """The rows whose output is wanted, in rising order."""
    additions: Sequence[tuple[Tensor, Tensor]] = ()
    """Entry i holds some rows, and what is added to them after layer i. The last layer never has an entry."""
    all_reduce: Callable[[Tensor], Tensor] | None = None
    """The all-reduce of tensor parallelism, which sums a half layer's result over the ranks."""


class LlamaLayers(Protocol):
    """All the decoder layers of a Llama-shaped model."""

    nbytes: int

    def __call__(self, hidden: Tensor, run: LlamaPass) -> Tensor:
        """Returns the rows in `run.keep` of the last layer's output, and may overwrite `hidden`."""


class Backend(Protocol):
    """Makes a model's matrices, layers and KV pool for one device, and says what size of step suits that device."""

    device: torch.device
    dtype: torch.dtype
    """The type of the activations."""
    kv_dtype: torch.dtype
    """The type of the KV cache, unless the user chose one."""
    page_size: int
    """The tokens in a page of the KV cache."""
    panel_width: int
    """A matrix's outputs are padded to a multiple of this."""
    step_tokens: int
    """The rows to put in one step: enough to keep the device busy, and no more, since others wait for it."""
    fused_step_tokens: int
    """The same, if it is less, for a step through `llama_layers`, which has little overhead to spread over its rows."""
    mixed_prefill_tokens: int
    """The most prefill rows to put in a step that also decodes, since every stream waits for that step."""
    memory_bound_rows: int
    """A step of up to this many rows takes little longer than one of a single row, since it waits for memory."""
    asynchronous: bool
    """Whether the device is asynchronous, so that calls return before their work is done."""
    has_triton: bool
    """Whether the Triton kernels run on the device."""
    graphs: Graphs | None
    """The CUDA graphs, if the device has them."""

    @property
    def adapters(self) -> Adapters[Any]:
        """What runs LoRA adapters beside the matrices whose projections have `parts`."""

    @property
    def pooling_tokens(self) -> int:
        """The rows to put in one batch of a model that answers in a single pass, such as an embedder."""

    def weight_size(self, stored: torch.dtype) -> int:
        """The most bytes that a matrix keeps for a weight of this type."""

    def matrix(self, projection: Projection, /) -> Matrix: ...

    def matrix_group(self, count: int, read: Callable[[int], Projection]) -> MatrixGroup:
        """Builds the matrices. Each is read only when its turn comes."""

    def llama_layers(self, count: int, read: Callable[[int], LlamaWeights]) -> LlamaLayers:
        """Builds the layers. Each is read only when its turn comes, so that no more than one is in memory twice."""

    def page_bytes(self, shape: KvShape, dtype: torch.dtype) -> int:
        """The bytes of a page that a pool of this shape uses, with any padding."""

    def page_memory(self, pages: int, page_bytes: int) -> Tensor:
        """Allocates memory for pools, as [pages, bytes]."""

    def pool(self, shape: KvShape, pages: int, dtype: torch.dtype, memory: Tensor | None = None) -> KvPool:
        """Makes a pool with its own memory, or in some columns of `page_memory`, which other pools may use too."""

    def run_encoder_blocks(self, blocks: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Runs an encoder's blocks over [items, tokens, width], and may overwrite `hidden`.

        The blocks must work in place, and no item may affect another, so that the backend can group items as it likes.
        """

    def self_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attends, with no mask, within each item of [items, tokens, heads, head size]."""


def tensor_bytes(*holders: torch.nn.Module | Tensor | None) -> int:
    """The size of these tensors and of those in these modules, each counted once."""
    tensors: set[Tensor] = set()
    for holder in holders:
        if isinstance(holder, torch.nn.Module):
            tensors.update(holder.parameters(), holder.buffers())
        elif holder is not None:
            tensors.add(holder)
    return sum(tensor.nbytes for tensor in tensors)
