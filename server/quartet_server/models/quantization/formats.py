"""Reads one quantised weight from its tensors, which are given by their suffixes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from quartet_server.kernels.bit_fields import split_fields
from quartet_server.kernels.quantized import Encoding, QuantizedWeight
from quartet_server.models.quantization.settings import QuantizationSettings

Parts = Mapping[str, Tensor]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a 32-bit word AWQ has each of eight outputs."""


def read_weight(parts: Parts, settings: QuantizationSettings) -> QuantizedWeight:
    """Raises a `ValueError`, a `KeyError` or torch's own error if the tensors do not fit together.

    It also runs on the meta device, which gives a weight's shape and size from a file's header.
    """
    if "qweight" in parts:
        return _read_awq(parts, settings) if settings.method == "awq" else _read_gptq(parts, settings)
    if "blocks" in parts:
        return _weight("fp4", split_fields(parts["blocks"].flatten(1), 4), parts["scales"], (32,))
    return _read_scaled(parts, settings)


def stack_size(parts: Parts) -> int | None:
    """Returns how many matrices these tensors hold, if they are a stack of experts."""
    if "blocks" in parts:
        return len(parts["blocks"])
    return len(parts["weight"]) if "weight" in parts and parts["weight"].ndim == 3 else None


def pick_matrix(parts: Parts, index: int, transposed: bool) -> Parts:
    """Returns one matrix's tensors from a stack's. A `transposed` stack is stored as [experts, inputs, outputs].

    gpt-oss's blocks are never transposed, though its model's weights are.
    """
    count = stack_size(parts)
    if any(part.numel() > 1 and len(part) != count for part in parts.values()):
        raise ValueError(f"its scales are not those of {count} experts")
    own = {suffix: part[index] if part.numel() > 1 else part.reshape(()) for suffix, part in parts.items()}
    return {suffix: part.t() for suffix, part in own.items()} if transposed and "blocks" not in parts else own


def _read_awq(parts: Parts, settings: QuantizationSettings) -> QuantizedWeight:
    """AWQ's tensors are transposed, and a word holds eight outputs."""

    def unpack(words: Tensor) -> Tensor:
        return torch.unflatten(_fields(words, 4), 1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

    return _weight("uint4", unpack(parts["qweight"]), parts["scales"].T, settings.block_sides, unpack(parts["qzeros"]))


def _read_gptq(parts: Parts, settings: QuantizationSettings) -> QuantizedWeight:
    """GPTQ's tensors are transposed. A word holds several inputs of the weight, or several outputs' zero points."""
    outputs = parts["qweight"].shape[1]
    bits = 4 if parts["qzeros"].shape[1] == math.ceil(outputs / 8) else 8
    zeros = (_fields(parts["qzeros"], bits)[:, :outputs].T + settings.zero_offset) & (1 << bits) - 1
    codes = _fields(parts["qweight"].T, bits)
    encoding: Encoding = "uint4" if bits == 4 else "uint8"
    return _weight(encoding, codes, parts["scales"].T, settings.block_sides, zeros, parts.get("g_idx"))


def _read_scaled(parts: Parts, settings: QuantizationSettings) -> QuantizedWeight:
    """Reads FP8, and all that compressed-tensors and ModelOpt write. The stored type tells the encoding."""
    stored = parts["weight_packed"] if "weight_packed" in parts else parts["weight"]
    scales = parts["weight_scale_inv"] if "weight_scale_inv" in parts else parts["weight_scale"]  # both multiply
    zero_points = parts.get("weight_zero_point")
    zeros: Tensor | int = 0
    encoding: Encoding
    if stored.dtype == torch.float8_e4m3fn:
        encoding, codes = "fp8", stored.view(torch.uint8)
    elif stored.dtype == torch.uint8:
        encoding, codes = "fp4", split_fields(stored, 4)
        if len(scales) != len(codes):
            raise ValueError(f"its {len(codes)} outputs have {len(scales)} rows of scales")
    elif stored.dtype == torch.int8 and settings.method == "compressed-tensors":
        encoding, codes = "uint8", stored.view(torch.uint8) ^ 128
        zeros = 128 if zero_points is None else (zero_points.int() + 128).to(torch.uint8)
    elif stored.dtype == torch.int32:
        inputs = _packed_inputs(parts, stored, scales, settings)
        bits = 4 if stored.shape[1] == math.ceil(inputs / 8) else 8
        encoding, codes = "uint4" if bits == 4 else "uint8", _fields(stored, bits)[:, :inputs]
        zeros = 1 << bits - 1
        if zero_points is not None and zero_points.dtype == torch.int32:
            zeros = _fields(zero_points.T, bits)[:, : len(stored)].T
        elif zero_points is not None:
            zeros = (zero_points.int() + zeros).to(torch.uint8)
    else:
        raise ValueError(f"its type is {stored.dtype}")
    factor = parts.get("weight_scale_2")
    if "weight_global_scale" in parts:
        factor = 1 / parts["weight_global_scale"].float()
    return _weight(encoding, codes, scales, settings.block_sides, zeros, parts.get("weight_g_idx"), factor)


def _packed_inputs(parts: Parts, words: Tensor, scales: Tensor, settings: QuantizationSettings) -> int:
    """Returns how many inputs a packed weight has. A header does not say, and then 4 bits are taken to be likelier."""
    if not words.is_meta:
        return int(parts["weight_shape"][1])
    in_8_bits = 4 * words.shape[1]
    return in_8_bits if in_8_bits / scales.shape[-1] in settings.block_sides else 2 * in_8_bits


def _fields(words: Tensor, bits: int) -> Tensor:
    """Splits the 32-bit words of each row into their fields, the lowest first."""
    if words.dtype != torch.int32:
        raise ValueError(f"it is packed in {words.dtype}")
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return split_fields(data, bits)


def _weight(
    encoding: Encoding,
    codes: Tensor,
    scales: Tensor,
    block_sides: tuple[int, ...],
    zeros: Tensor | int = 0,
    groups: Tensor | None = None,
    factor: Tensor | None = None,
) -> QuantizedWeight:
    """Makes a weight whose scales are one for the tensor, or for each output, block, or group of an output's inputs."""
    outputs, inputs = codes.shape
    if scales.dtype == torch.uint8:  # an exponent of two, which bfloat16 has at the same bias
        scales = (scales.to(torch.int16) << 7).view(torch.bfloat16)
    elif scales.itemsize == 1:
        scales = scales.bfloat16()
    grid = (len(scales), -1) if scales.ndim else (1, 1)
    scales = scales.reshape(grid)
    block_rows = _block_of_each(outputs, len(scales), block_sides, codes.device)
    if groups is None:
        groups = _block_of_each(inputs, scales.shape[1], block_sides, codes.device)
    elif groups.shape != (inputs,) or not (groups.is_meta or 0 <= groups.min() <= groups.max() < scales.shape[1]):
        raise ValueError("its index of groups does not fit its scales")
    if isinstance(zeros, Tensor):
        zeros = zeros.reshape(scales.shape)[block_rows]
    factors = torch.ones(outputs, device=codes.device) * (1 if factor is None else factor.float().reshape(()))
    return QuantizedWeight(encoding, codes, groups.int(), scales[block_rows], zeros, factors)


def _block_of_each(size: int, blocks: int, block_sides: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns the block that each of `size` outputs or inputs is in."""
    sides = [side for side in (*block_sides, size // blocks) if side > 0 and math.ceil(size / side) == blocks]
    if not sides:
        raise ValueError(f"{size} numbers cannot have {blocks} scales")
    exact = [side for side in sides if side in block_sides and side * blocks == size]
    return torch.arange(size, device=device) // (exact or sides)[0]
