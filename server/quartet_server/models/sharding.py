"""Tensor parallelism, as transforms on plain matrices.

A block's first matrices are cut by outputs and its last by inputs, so each rank works alone until the last one's
results are summed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.backend import Backend, Matrix, Projection, joined

Maker = Callable[[Projection], Matrix]

# The names that transformers' encoders give to a block's first matrices, and to its last.
_ATTENTIONS = [
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q", "k", "v"), "proj"),
    (("qkv",), "proj"),
]
_FEED_FORWARDS = [
    (("fc1",), "fc2"),
    (("linear_fc1",), "linear_fc2"),
    (("linear_1",), "linear_2"),
    (("gate_proj", "up_proj"), "down_proj"),
]


def working_sizes(heads: int, kv_heads: int | None = None) -> list[int]:
    """The numbers of ranks that these heads can be shared among."""
    kv = kv_heads or heads
    return [size for size in range(1, heads + 1) if heads % size == 0 and (kv % size == 0 or size % kv == 0)]


def outputs(projection: Projection, part: slice) -> Projection:
    return Projection(
        projection.weight[part], None if projection.bias is None else projection.bias[part], projection.names
    )


def inputs(projection: Projection, tp_group: TensorParallelGroup) -> Projection:
    """The bias must enter the sum once."""
    weight = projection.weight[:, tp_group.cut(projection.weight.shape[1])]
    return Projection(weight, projection.bias if tp_group.leads else None, projection.names)


@dataclass(frozen=True)
class Sharder:
    """Each method makes this rank's part of a matrix."""

    backend: Backend
    tp_group: TensorParallelGroup

    def by_outputs(self, projection: Projection) -> Matrix:
        return self.backend.matrix(outputs(projection, self.tp_group.cut(len(projection.weight))))

    def by_kv_heads(self, heads: int, projection: Projection) -> Matrix:
        return self.backend.matrix(outputs(projection, self.tp_group.kv_cut(heads, len(projection.weight) // heads)))

    def by_thirds(self, projection: Projection) -> Matrix:
        """For queries, keys and values in one matrix."""
        third = len(projection.weight) // 3
        parts = [outputs(projection, slice(start, start + third)) for start in range(0, 3 * third, third)]
        return self.backend.matrix(joined([outputs(part, self.tp_group.cut(third)) for part in parts]))

    def by_inputs(self, projection: Projection) -> Matrix:
        matrix = self.backend.matrix(inputs(projection, self.tp_group))
        return matrix if self.tp_group.size == 1 else _Summed(matrix, self.tp_group)

    def by_vocabulary(self, projection: Projection) -> Matrix:
        matrix = self.by_outputs(projection)
        return matrix if self.tp_group.size == 1 else _Vocabulary(matrix, len(projection.weight), self.tp_group)

    def blocks(self, model: nn.Module) -> Iterator[tuple[str, Maker]]:
        """How to make the matrices of an encoder's blocks, by name. Each attention is told its new count of heads."""
        for path, module in model.named_modules() if self.tp_group.size > 1 else ():
            linears = {name for name, child in module.named_children() if type(child) is nn.Linear}
            prefix = f"{path}." if path else ""
            for first, last in _ATTENTIONS + _FEED_FORWARDS:
                if linears >= {*first, last}:
                    yield from ((prefix + name, self.by_thirds if name == "qkv" else self.by_outputs) for name in first)
                    yield prefix + last, self.by_inputs
                    if (first, last) in _ATTENTIONS and hasattr(module, "num_heads"):
                        module.num_heads //= self.tp_group.size


class _Summed(Matrix):
    def __init__(self, part: Matrix, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.part = part
        self._tp_group = tp_group

    def forward(self, rows: Tensor) -> Tensor:
        return self._tp_group.sum(self.part(rows))


class _Vocabulary(Matrix):
    """Only the leader's logits are right, since it alone samples."""

    def __init__(self, part: Matrix, size: int, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.part = part
        self._tp_group = tp_group
        self._own = tp_group.cut(size)
        self._counts = [
            (cut := TensorParallelGroup(rank, tp_group.size).cut(size)).stop - cut.start
            for rank in range(tp_group.size)
        ]
        self._widest = math.ceil(size / tp_group.size)

    def forward(self, rows: Tensor) -> Tensor:
        own = self.part(rows)
        parts = self._tp_group.gather(nn.functional.pad(own, (0, self._widest - own.shape[-1])))
        return torch.cat([part[..., :count] for part, count in zip(parts, self._counts, strict=True)], dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        nearest = ids.clamp(self._own.start, self._own.stop - 1)
        return self._tp_group.sum(self.part.rows(nearest - self._own.start) * (nearest == ids)[:, None])
