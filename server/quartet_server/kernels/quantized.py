"""A quantised weight, in the one form to which every file format is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

Encoding = Literal["uint2", "uint3", "uint4", "uint5", "uint6", "uint8", "fp4", "fp8", "iq4"]
"""What a code stands for: itself, a float with 1 + 2 + 1 bits (E2M1) or 1 + 4 + 3 bits (E4M3), or one of the sixteen
unevenly spaced levels of GGUF's IQ4 types. Each name ends with the bits of a code."""

ROWS_AT_ONCE = 1024
"""How many outputs of a weight are converted at one time, so that the copies stay small."""

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BY_GROUP = ("scales", "zeros", "minimums")
_BY_BLOCK = ("block_scales", "block_minimums")


def code_bits(encoding: Encoding) -> int:
    return int(encoding[-1])


@cache
def code_values(encoding: Encoding) -> Tensor:
    """Returns the number that each code stands for."""
    codes = torch.arange(1 << code_bits(encoding), dtype=torch.uint8)
    if encoding == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if encoding == "fp4":
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat([magnitudes, -magnitudes])
    if encoding == "iq4":
        return torch.tensor(_IQ4_LEVELS, dtype=torch.float32)
    return codes.float()


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight of [outputs, inputs]. With `g = groups[i]` and `b = blocks[g]`, its number at [o, i] is

        (value(codes[o, i]) - zeros[o, g]) * scales[o, g] * block_scales[o, b] * factors[o]
            - minimums[o, g] * block_minimums[o, b]

    Most formats have neither minimums nor blocks. GGUF's K-quants have both: small integers for each group, under
    floats for each block of groups.

    It is cut like a tensor, anywhere, even inside a group. A backend then packs the codes as narrow as they are.
    """

    encoding: Encoding
    codes: Tensor
    """[outputs, inputs], one code in each byte."""
    groups: Tensor
    """[inputs], in int32."""
    scales: Tensor
    """[outputs, groups], in int8 or in any float type of 16 or 32 bits."""
    zeros: Tensor | int
    """[outputs, groups] in bytes, or one number for all. Only codes that stand for themselves have any but 0."""
    factors: Tensor
    """[outputs], in float32."""
    minimums: Tensor | None = None
    """[outputs, groups], in the type of the scales."""
    blocks: Tensor | None = None
    """[groups], in int32."""
    block_scales: Tensor | None = None
    """[outputs, blocks], in float16."""
    block_minimums: Tensor | None = None
    """[outputs, blocks], in float16."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def tables(self) -> dict[str, Tensor]:
        """Those of its fields that have, for each output, a number for each group or each block."""
        fields = {name: getattr(self, name) for name in (*_BY_GROUP, *_BY_BLOCK)}
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}

    @property
    def shared_zero(self) -> int:
        """The zero point of all groups, which is 0 if each has its own."""
        return self.zeros if isinstance(self.zeros, int) else 0

    @property
    def packed_bytes(self) -> int:
        """What it takes in a backend's matrix."""
        others = [*self.tables.values(), self.groups, self.factors, *([] if self.blocks is None else [self.blocks])]
        return math.prod(self.shape) * code_bits(self.encoding) // 8 + sum(tensor.nbytes for tensor in others)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "QuantizedWeight":
        outputs, inputs = index if isinstance(index, tuple) else (index, slice(None))
        changes: dict[str, Any] = {}
        used_groups, changes["groups"] = _renumbered(self.groups[inputs])
        used = dict.fromkeys(_BY_GROUP, used_groups)
        if self.blocks is not None:
            used_blocks, changes["blocks"] = _renumbered(self.blocks[used_groups])
            used |= dict.fromkeys(_BY_BLOCK, used_blocks)
        for name, table in self.tables.items():
            changes[name] = table[outputs] if len(used[name]) == table.shape[1] else table[outputs][:, used[name]]
        return replace(self, codes=self.codes[outputs, inputs], factors=self.factors[outputs], **changes)

    def dequantized(self, dtype: torch.dtype = torch.float32, levels: Tensor | None = None) -> Tensor:
        """`levels` are the encoding's `code_values`, for a caller that has them on the device."""
        weight = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        values = code_values(self.encoding).to(weight.device) if levels is None else levels
        for start in range(0, len(self), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            zeros = self.zeros if isinstance(self.zeros, int) else self.zeros[rows][:, self.groups]
            scales = self._widened(self.scales, self.block_scales, rows) * self.factors[rows, None]
            numbers = (values[self.codes[rows].int()] - zeros) * scales[:, self.groups]
            if self.minimums is not None:
                numbers -= self._widened(self.minimums, self.block_minimums, rows)[:, self.groups]
            weight[rows] = numbers
        return weight

    def _widened(self, by_group: Tensor, by_block: Tensor | None, rows: slice) -> Tensor:
        return by_group[rows].float() * (1 if by_block is None else by_block[rows][:, self.blocks])

    def is_like(self, other: object) -> bool:
        """Tells whether another weight's outputs can stand beside this one's in one matrix."""
        if not isinstance(other, QuantizedWeight) or other._layout() != self._layout():
            return False
        same_blocks = self.blocks is None or other.blocks is None or torch.equal(self.blocks, other.blocks)
        return same_blocks and torch.equal(self.groups, other.groups)

    def _layout(self) -> object:
        return self.encoding, self.shared_zero, {name: table.shape[1] for name, table in self.tables.items()}


@dataclass(frozen=True)
class JoinedWeight:
    """The outputs of weights that are not quantised alike, side by side. A backend multiplies by each in turn."""

    parts: tuple["Weight", ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.parts[0].shape[1]])

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "Weight":
        outputs, inputs = index if isinstance(index, tuple) else (index, slice(None))
        start, stop, _ = outputs.indices(len(self))
        pieces = []
        for part in self.parts:
            if start < len(part) and stop > 0:
                pieces.append(part[max(start, 0) : stop, inputs])
            start -= len(part)
            stop -= len(part)
        return concatenated(pieces)

    def dequantized(self) -> Tensor:
        return torch.cat([dense(part) for part in self.parts])


Weight = Tensor | QuantizedWeight | JoinedWeight


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized()


def alike_quantized(weights: Sequence[Weight]) -> list[QuantizedWeight]:
    """Returns the weights if all are quantised in one way, and otherwise none."""
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    return quantized if quantized and all(map(quantized[0].is_like, weights)) else []


def concatenated(weights: Sequence[Weight]) -> Weight:
    """Returns one weight with the outputs of all, each of which stays as it is quantised."""
    if len(weights) == 1:
        return weights[0]
    if all(isinstance(weight, Tensor) for weight in weights):
        return torch.cat([dense(weight) for weight in weights])
    quantized = alike_quantized(weights)
    if not quantized:
        nested = (weight.parts if isinstance(weight, JoinedWeight) else (weight,) for weight in weights)
        return JoinedWeight(tuple(part for parts in nested for part in parts))
    names = ("codes", "factors", *quantized[0].tables)
    fields: dict[str, Any] = {name: torch.cat([getattr(weight, name) for weight in quantized]) for name in names}
    return replace(quantized[0], **fields)


def _renumbered(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values that occur, and the indices into just those."""
    used, renumbered = indices.unique(return_inverse=True)
    return used, renumbered.int()
