"""LongRoPE, which has one set of factors for short sequences and another for long ones.

transformers chooses by the highest position that it is given, which in a batch may be another request's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.engine.decoder import Step

Rotary = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
"""A rotary embedding of transformers'. From hidden states and positions, it gives tables of [1, rows, size]."""


def rotate_by_length(rotary: Rotary, hidden: Tensor, step: Step, short_context: int | None) -> tuple[Tensor, ...]:
    """Returns the step's rotary tables, each row's with the factors of its own sequence."""
    positions = step.positions[..., None, :]  # transformers wants a batch dimension
    if short_context is None or step.long_rows is None:
        return rotary(hidden, positions)
    short_tables = rotary(hidden, positions.clamp(max=short_context - 1))
    long_tables = rotary(hidden, torch.nn.functional.pad(positions, (0, 1), value=short_context))
    return tuple(
        torch.where(step.long_rows[:, None], long[:, :-1], short)
        for long, short in zip(long_tables, short_tables, strict=True)
    )
