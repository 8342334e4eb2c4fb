"""Weights in int8. Each 64 weights of one output share a bfloat16 scale."""

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.quantized import QuantizedWeight
from quartet_server.kernels.rounding import Rounding
from quartet_server.kernels.transfer import upload_weight

GROUP = 64
"""How many weights share a scale. The torch path runs without api.h, so a test holds this equal to its `kGroup`."""

BYTES_PER_WEIGHT = 1 + 2 / GROUP
"""The bytes that one weight takes, with its share of the scale."""

_LARGEST_LEVEL = 127
_ROWS_AT_ONCE = 2048  # so that the float32 copy stays small


class Int8(Rounding):
    """Has kernels of its own, which on the CPU round the activations too."""

    bytes_per_weight = BYTES_PER_WEIGHT


def quantise(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the int8 levels as [outputs, groups, GROUP], padded with zeros, and the scales as [outputs, groups]."""
    all_levels = []
    all_scales = []
    for rows in weight.split(_ROWS_AT_ONCE):
        padding = -rows.shape[1] % GROUP
        groups = functional.pad(upload_weight(rows, device, torch.float32), (0, padding)).view(len(rows), -1, GROUP)
        scales = (groups.abs().amax(2).clamp(min=1e-20) / _LARGEST_LEVEL).bfloat16()
        levels = (groups / scales[..., None]).round().clamp(-_LARGEST_LEVEL, _LARGEST_LEVEL).to(torch.int8)
        all_levels.append(levels)
        all_scales.append(scales)
    return torch.cat(all_levels), torch.cat(all_scales)


def in_int8(weight: Tensor, device: torch.device) -> QuantizedWeight:
    """The same levels and scales, as the weight of an 8-bit checkpoint."""
    levels, scales = quantise(weight, device)
    outputs, inputs = weight.shape
    codes = levels.flatten(1)[:, :inputs].view(torch.uint8).bitwise_xor_(128)
    groups = torch.arange(inputs, dtype=torch.int32) // GROUP
    return QuantizedWeight("uint8", codes, groups, scales, 128, torch.ones(outputs))


def dequantise(levels: Tensor, scales: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    """The weights that `quantise` gave these levels and scales for, as [outputs, inputs]."""
    return (levels * scales.float()[..., None]).flatten(1)[:, :inputs].to(dtype)
