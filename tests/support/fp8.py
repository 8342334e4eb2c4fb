"""Weights in FP8, made with torch alone."""

import torch

from quartet_server.kernels.quantized import QuantizedWeight


def in_fp8_rows(weight):
    """Returns a weight in FP8 with a scale for each output, as an FP8-dynamic checkpoint has it."""
    scales = weight.abs().amax(1, keepdim=True).float() / 448
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedWeight(
        "fp8", codes, torch.zeros(weight.shape[1], dtype=torch.int32), scales, 0, torch.ones(len(weight))
    )
