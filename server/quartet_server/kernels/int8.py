"""Weights in int8. Each 64 weights of one output share a bfloat16 scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64
BYTES_EACH = 1 + 2 / GROUP
_ROWS_AT_ONCE = 2048  # so that the float32 copy stays small


@dataclass(frozen=True)
class Int8:
    spared: tuple[str, ...] = ()
    """Patterns of the layers to leave alone."""

    def covers(self, names: Iterable[str]) -> bool:
        """Layers that are joined in one matrix are all left alone if one is."""
        return not any(matches(pattern, name) for name in names for pattern in self.spared)


def matches(pattern: str, name: str) -> bool:
    """A pattern stands for any run of a name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def quantise(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """[outputs, groups, GROUP] in int8, padded with zeros, and the scales as [outputs, groups]."""
    parts = []
    for rows in weight.split(_ROWS_AT_ONCE):
        groups = functional.pad(rows.to(device).float(), (0, -rows.shape[1] % GROUP)).view(len(rows), -1, GROUP)
        scales = (groups.abs().amax(2).clamp(min=1e-20) / 127).bfloat16()
        parts.append(((groups / scales[..., None]).round().clamp(-127, 127).to(torch.int8), scales))
    return torch.cat([levels for levels, _ in parts]), torch.cat([scales for _, scales in parts])


def restored(levels: Tensor, scales: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    return (levels * scales.float()[..., None]).flatten(1)[:, :inputs].to(dtype)
