"""Tensor parallelism, as transforms on plain matrices.

As in Megatron-LM, a block's first matrices are split by outputs (column-parallel) and its last by inputs
(row-parallel). Each rank then works alone until the last matrix's results are summed. A weight is [outputs, inputs].
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.adapters import cut_outputs
from quartet_server.kernels.backend import Backend, Matrix, Projection, joined

MatrixFactory = Callable[[Projection], Matrix]
"""Makes this rank's shard of a linear layer from the layer's whole weight and bias."""

# The names that transformers' encoders give to a block's first matrices, and to its last.
_ATTENTION_NAMES = [
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q", "k", "v"), "proj"),
    (("qkv",), "proj"),
]
_MLP_NAMES = [
    (("fc1",), "fc2"),
    (("linear_fc1",), "linear_fc2"),
    (("linear_1",), "linear_2"),
    (("gate_proj", "up_proj"), "down_proj"),
]


def tensor_parallel_sizes(heads: int, kv_heads: int | None = None) -> list[int]:
    """Returns the numbers of ranks that can share these heads evenly. Several ranks may hold the same KV head."""
    kv_heads = kv_heads or heads
    divisors = [size for size in range(1, heads + 1) if heads % size == 0]
    return [size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0]


def slice_outputs(projection: Projection, outputs: slice) -> Projection:
    """Returns the projection that computes only these outputs."""
    bias = None if projection.bias is None else projection.bias[outputs]
    parts = cut_outputs(projection.parts, range(len(projection.weight))[outputs])
    return Projection(projection.weight[outputs], bias, projection.names, parts)


def shard_inputs(projection: Projection, tp_group: TensorParallelGroup) -> Projection:
    """Returns the projection of this rank's inputs. Only the leader keeps the bias, which must enter the sum once."""
    inputs = tp_group.cut(projection.weight.shape[1])
    parts = tuple(part._replace(inputs=part.inputs[inputs]) for part in projection.parts)
    return Projection(
        projection.weight[:, inputs], projection.bias if tp_group.leads else None, projection.names, parts
    )


@dataclass(frozen=True)
class Sharder:
    """Makes this rank's shard of a matrix, in the backend's format. Each method is one way to split it."""

    backend: Backend
    tp_group: TensorParallelGroup

    def column_parallel(self, projection: Projection) -> Matrix:
        """Splits by outputs. Each rank gets only its own."""
        return self.backend.matrix(slice_outputs(projection, self.tp_group.cut(len(projection.weight))))

    def kv_parallel(self, kv_heads: int, projection: Projection) -> Matrix:
        """Splits keys or values by whole heads, which are repeated if there are fewer heads than ranks."""
        head_size = len(projection.weight) // kv_heads
        return self.backend.matrix(slice_outputs(projection, self.tp_group.kv_cut(kv_heads, head_size)))

    def qkv_parallel(self, projection: Projection) -> Matrix:
        """Splits a matrix whose thirds are the queries, keys and values. Each rank gets a share of each third."""
        width = len(projection.weight) // 3
        thirds = [slice_outputs(projection, slice(start, start + width)) for start in range(0, 3 * width, width)]
        return self.backend.matrix(joined([slice_outputs(third, self.tp_group.cut(width)) for third in thirds]))

    def row_parallel(self, projection: Projection) -> Matrix:
        """Splits by inputs. Each rank gets the sum of all the ranks' results."""
        shard = self.backend.matrix(shard_inputs(projection, self.tp_group))
        return shard if self.tp_group.size == 1 else RowParallelLinear(shard, len(projection.weight), self.tp_group)

    def gathered(self, projection: Projection) -> Matrix:
        """Splits by outputs, and gives each rank all of them. A layer with fewer outputs than ranks stays whole."""
        outputs = len(projection.weight)
        if not 1 < self.tp_group.size <= outputs:
            return self.backend.matrix(projection)
        return GatheredLinear(self.column_parallel(projection), outputs, self.tp_group)

    def vocab_parallel(self, projection: Projection) -> Matrix:
        """Splits a token embedding or an output head by token ids."""
        shard = self.column_parallel(projection)
        if self.tp_group.size == 1:
            return shard
        return VocabParallelEmbedding(shard, len(projection.weight), self.tp_group)

    def shard_blocks(self, model: nn.Module) -> Iterator[tuple[str, MatrixFactory]]:
        """Finds a model's attention and MLP blocks, and yields the name and the factory of each of their matrices.

        On the way, it sets each attention module's `num_heads` to this rank's share.
        """
        if self.tp_group.size == 1:
            return
        for path, module in model.named_modules():
            linears = {name for name, child in module.named_children() if type(child) is nn.Linear}
            prefix = f"{path}." if path else ""
            for first_names, last_name in _ATTENTION_NAMES + _MLP_NAMES:
                if not linears >= {*first_names, last_name}:
                    continue
                for name in first_names:
                    yield prefix + name, self.qkv_parallel if name == "qkv" else self.column_parallel
                yield prefix + last_name, self.row_parallel
                if (first_names, last_name) in _ATTENTION_NAMES and hasattr(module, "num_heads"):
                    module.num_heads //= self.tp_group.size


class RowParallelLinear(Matrix):
    """A linear layer that is split by inputs, and all-reduces its output."""

    def __init__(self, shard: Matrix, outputs: int, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.shard = shard
        self.outputs = outputs
        self._tp_group = tp_group

    def forward(self, inputs: Tensor) -> Tensor:
        return self._tp_group.sum(self.shard(inputs))


class GatheredLinear(Matrix):
    """A linear layer that is split by outputs. Each rank gives zeros for the others' outputs, and all are summed."""

    def __init__(self, shard: Matrix, outputs: int, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.shard = shard
        self._tp_group = tp_group
        self.outputs = outputs
        own = tp_group.cut(outputs)
        self._padding = (own.start, outputs - own.stop)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._tp_group.sum(nn.functional.pad(self.shard(inputs), self._padding))


class VocabParallelEmbedding(Matrix):
    """A [vocabulary, width] matrix that is split by token ids. It serves as an embedding and as an output head."""

    def __init__(self, shard: Matrix, vocabulary: int, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.shard = shard
        self._tp_group = tp_group
        self.outputs = vocabulary
        self._local_ids = tp_group.cut(vocabulary)
        ids_by_rank = [TensorParallelGroup(rank, tp_group.size).cut(vocabulary) for rank in range(tp_group.size)]
        self._shard_sizes = [ids.stop - ids.start for ids in ids_by_rank]
        self._padded_size = math.ceil(vocabulary / tp_group.size)  # a gather needs tensors of one size

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns the logits, [rows, vocabulary]. Only the leader's are right, since it alone samples."""
        logits = self.shard(hidden)
        gathered = self._tp_group.gather(nn.functional.pad(logits, (0, self._padded_size - logits.shape[-1])))
        return torch.cat([padded[..., :size] for padded, size in zip(gathered, self._shard_sizes, strict=True)], dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        """Looks up embeddings, [ids, width]. Each rank gives zeros for the ids of the others, and all are summed."""
        clamped = ids.clamp(self._local_ids.start, self._local_ids.stop - 1)
        is_local = clamped == ids
        return self._tp_group.sum(self.shard.rows(clamped - self._local_ids.start) * is_local[:, None])
