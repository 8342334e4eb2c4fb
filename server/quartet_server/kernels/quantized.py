"""A weight that a checkpoint stores quantised, in the one form to which every file format is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

Encoding = Literal["uint4", "fp4", "uint8", "fp8"]
"""What a code stands for: itself, or a float with 1 + 2 + 1 bits (E2M1) or 1 + 4 + 3 bits (E4M3)."""

_ROWS_AT_ONCE = 1024  # so that the float32 copies stay small


def code_bits(encoding: Encoding) -> int:
    return 4 if encoding in ("uint4", "fp4") else 8


@cache
def code_values(encoding: Encoding) -> Tensor:
    """Returns the number that each code stands for."""
    codes = torch.arange(1 << code_bits(encoding), dtype=torch.uint8)
    if encoding == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if encoding == "fp4":
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat([magnitudes, -magnitudes])
    return codes.float()


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight of [outputs, inputs]. With `g = groups[i]`, its number at [o, i] is

        (value(codes[o, i]) - zeros[o, g]) * scales[o, g] * factors[o]

    It is cut like a tensor, anywhere, even inside a group. A backend then packs the codes as narrow as they are.
    """

    encoding: Encoding
    codes: Tensor
    """[outputs, inputs], one code in each byte."""
    groups: Tensor
    """[inputs], in int32."""
    scales: Tensor
    """[outputs, groups], in any float type of 16 or 32 bits."""
    zeros: Tensor | int
    """[outputs, groups] in bytes, or one number for all."""
    factors: Tensor
    """[outputs], in float32."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "QuantizedWeight":
        outputs, inputs = index if isinstance(index, tuple) else (index, slice(None))
        used, groups = self.groups[inputs].unique(return_inverse=True)
        columns = slice(None) if len(used) == self.scales.shape[1] else used
        return replace(
            self,
            codes=self.codes[outputs, inputs],
            groups=groups.int(),
            scales=self.scales[outputs][:, columns],
            zeros=self.zeros if isinstance(self.zeros, int) else self.zeros[outputs][:, columns],
            factors=self.factors[outputs],
        )

    def dequantized(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        values = code_values(self.encoding).to(weight.device)
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            zeros = self.zeros if isinstance(self.zeros, int) else self.zeros[rows][:, self.groups]
            scales = self.scales[rows].float() * self.factors[rows, None]
            weight[rows] = (values[self.codes[rows].int()] - zeros) * scales[:, self.groups]
        return weight

    def is_like(self, other: object) -> bool:
        """Tells whether another weight's outputs can stand beside this one's in one matrix."""
        if not isinstance(other, QuantizedWeight) or other.encoding != self.encoding:
            return False
        same_groups = torch.equal(self.groups, other.groups) and self.scales.shape[1] == other.scales.shape[1]
        shared_zeros = {weight.zeros if isinstance(weight.zeros, int) else None for weight in (self, other)}
        return same_groups and len(shared_zeros) == 1


Weight = Tensor | QuantizedWeight


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized()


def alike_quantized(weights: Sequence[Weight]) -> list[QuantizedWeight]:
    """Returns the weights if all are quantised in one way, and otherwise none."""
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    return quantized if quantized and all(map(quantized[0].is_like, weights)) else []


def concatenated(weights: Sequence[Weight]) -> Weight:
    """Returns one weight with the outputs of all. If they are quantised in different ways, it is not quantised."""
    quantized = alike_quantized(weights)
    if not quantized:
        return torch.cat([dense(weight) for weight in weights])
    zeros = [weight.zeros for weight in quantized if isinstance(weight.zeros, Tensor)]
    return replace(
        quantized[0],
        codes=torch.cat([weight.codes for weight in quantized]),
        scales=torch.cat([weight.scales for weight in quantized]),
        zeros=torch.cat(zeros) if zeros else quantized[0].zeros,
        factors=torch.cat([weight.factors for weight in quantized]),
    )


def split_nibbles(packed: Tensor) -> Tensor:
    """Doubles the last dimension of some bytes, with each one's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
