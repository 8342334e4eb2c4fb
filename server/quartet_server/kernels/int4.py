"""Weights in 4 bits. Each 32 weights of one output share a bfloat16 scale and a zero point."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.backend import Projection
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.quantized import ROWS_AT_ONCE, QuantizedWeight
from quartet_server.kernels.rounding import Rounding, matches

GROUP = 32
_LARGEST_CODE = 15
_VOCABULARY_NAMES = (
    "embed_tokens",
    "embed_in",
    "embed_out",
    "backbone.embeddings",
    "word_embeddings",
    "wte",
    "lm_head",
)


class Int4(Rounding):
    """Makes the same kind of weight that a 4-bit checkpoint has, and so runs on the same kernels."""

    bytes_per_weight = 0.5 + 3 / GROUP

    def of_matrix(self, names: Collection[str]) -> Rounding | None:
        """The table of tokens and the output head get int8, since 4 bits cost far more there than in any layer."""
        rounding = super().of_matrix(names)
        is_vocabulary = any(matches(pattern, name) for name in names for pattern in _VOCABULARY_NAMES)
        return Int8() if rounding and is_vocabulary else rounding


def in_int4(projection: Projection, device: torch.device) -> Projection:
    """Rounds each weight to the nearest of its group's levels. One that is quantised already stays as it is."""
    weight = projection.weight
    if not isinstance(weight, Tensor):
        return projection
    outputs, inputs = weight.shape
    groups = torch.arange(inputs, dtype=torch.int32, device=device) // GROUP
    codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    zeros = codes.new_empty(outputs, -(-inputs // GROUP))
    scales = torch.empty_like(zeros, dtype=torch.bfloat16)
    for start in range(0, outputs, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        padded = functional.pad(weight[rows].to(device).float(), (0, -inputs % GROUP))
        values = padded.reshape(len(padded), -1, GROUP)
        # The levels reach from a group's lowest weight to its highest, and one of them is 0.
        lowest = values.amin(2).clamp(max=0)
        highest = values.amax(2).clamp(min=0)
        scales[rows] = (highest - lowest).clamp(min=1e-20) / _LARGEST_CODE
        zeros[rows] = (-lowest / scales[rows]).round().clamp(0, _LARGEST_CODE)
        levels = (values / scales[rows, :, None]).round_().add_(zeros[rows, :, None])
        codes[rows] = levels.clamp_(0, _LARGEST_CODE).flatten(1)[:, :inputs]
    factors = torch.ones(outputs, device=device)
    return replace(projection, weight=QuantizedWeight("uint4", codes, groups, scales, zeros, factors))
