"""What the recognisers share: what they find, and how they read a block's call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.backend import Matrix
from quartet_server.kernels.cpu.blocks import Residual
from quartet_server.kernels.cpu.matrix import PackedMatrix
from quartet_server.kernels.cpu.self_attention import Rotary
from quartet_server.models.generic.fusion.recording import Call, same
from quartet_server.models.sharding import RowParallelLinear

RunBlock = Callable[[Residual, Tensor, Tensor, Any, Rotary | None], None]
"""Adds a block's result for some rows to others. It also gets the step's `PagedPass` and its rotary tables."""


@dataclass(frozen=True)
class Block:
    """A native block that computes what a module does, or one term of that."""

    run: RunBlock
    is_shard: bool
    """Whether its result is only this rank's part, and has to be summed over the ranks."""
    needs_pass: bool = False
    rotary: Rotary | None = None
    """The tables that it was given in the recording, if it uses any."""


class Products(NamedTuple):
    """A block's matrices. The first ones read its input, and the last one gives its result."""

    first: list[Call]
    last: PackedMatrix
    is_shard: bool
    core_result: Tensor
    """What the last matrix was given."""

    @property
    def first_matrices(self) -> list[PackedMatrix]:
        return [call.module for call in self.first]

    @property
    def core_input(self) -> Tensor:
        return torch.cat([call.result for call in self.first], dim=1)


def products_of(call: Call) -> Products | None:
    """Returns the matrices of a call that has the form of a block, and uses all of its module's."""
    products = [child for child in call.children if isinstance(child.module, Matrix)]
    held = [module for module in call.module.modules() if isinstance(module, PackedMatrix)]
    parts = sum(len(matrix.others) for matrix in held)
    if len(products) < 2 or len(products) != len(held) - parts:
        return None
    *first, last = products
    is_shard = isinstance(last.module, RowParallelLinear)
    last_matrix = last.module.shard if is_shard else last.module
    if not all(isinstance(matrix, PackedMatrix) for matrix in (last_matrix, *(each.module for each in first))):
        return None
    if not same(last.result, call.result) or not all(same(each.input, call.input) for each in first):
        return None
    return Products(first, last_matrix, is_shard, last.input)


def number_named(module: object, *names: str) -> float | None:
    """Returns the first of these attributes that is a number."""
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and not isinstance(value, bool)), None)
