"""Floats of 8 bits, with 4 of exponent and 3 of mantissa (E4M3)."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_SCALE = 1e-12
"""A row of zeros is divided by this."""


def saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to any float type. A value that is too large for FP8 becomes the largest one, and not NaN."""
    if dtype == FP8 and tensor.dtype != FP8:
        tensor = tensor.clamp(-LARGEST, LARGEST)
    return tensor.to(dtype)
