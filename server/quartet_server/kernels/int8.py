"""Weights in int8. Each 64 weights of one output share a bfloat16 scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64
"""How many weights share a scale. The torch path runs without api.h, so a test holds this equal to its `kGroup`."""

BYTES_PER_WEIGHT = 1 + 2 / GROUP
"""The bytes that one weight takes, with its share of the scale."""

_LARGEST_LEVEL = 127
_ROWS_AT_ONCE = 2048  # so that the float32 copy stays small


@dataclass(frozen=True)
class Int8:
    """Asks a backend to quantise a model's matrices as it loads them."""

    unquantized: tuple[str, ...] = ()
    """The patterns of the layers to leave unquantised."""

    def covers(self, names: Iterable[str]) -> bool:
        """Whether to quantise the matrix made of these layers. If one of them is unquantised, all of them are."""
        return not any(matches(pattern, name) for name in names for pattern in self.unquantized)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern, which may have wildcards, matches any run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def quantise(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the int8 levels as [outputs, groups, GROUP], padded with zeros, and the scales as [outputs, groups]."""
    all_levels = []
    all_scales = []
    for rows in weight.split(_ROWS_AT_ONCE):
        padding = -rows.shape[1] % GROUP
        groups = functional.pad(rows.to(device).float(), (0, padding)).view(len(rows), -1, GROUP)
        scales = (groups.abs().amax(2).clamp(min=1e-20) / _LARGEST_LEVEL).bfloat16()
        levels = (groups / scales[..., None]).round().clamp(-_LARGEST_LEVEL, _LARGEST_LEVEL).to(torch.int8)
        all_levels.append(levels)
        all_scales.append(scales)
    return torch.cat(all_levels), torch.cat(all_scales)


def dequantise(levels: Tensor, scales: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    """The weights that `quantise` gave these levels and scales for, as [outputs, inputs]."""
    return (levels * scales.float()[..., None]).flatten(1)[:, :inputs].to(dtype)
