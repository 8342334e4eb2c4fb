"""Packs small codes into bytes. One of 3, 5 or 6 bits lies in two planes, so that no field crosses a byte."""

import torch
from torch import Tensor
from torch.nn import functional


def plane_bits(bits: int) -> tuple[int, int]:
    """Returns how many of a code's bits lie in its low plane, and how many in its high one."""
    low_bits = 1 << bits.bit_length() - 1
    return low_bits, bits - low_bits


def split_fields(packed: Tensor, bits: int, dim: int = -1) -> Tensor:
    """Splits bytes into fields, which follow each other along `dim`, with each byte's lowest first."""
    if bits == 8:
        return packed
    dim %= packed.ndim
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim + 1).flatten(dim, dim + 1)


def pack_planes(codes: Tensor, bits: int) -> list[Tensor]:
    """Packs codes along dimension 1, into one plane or two. `split_fields` reads a plane back."""
    low_bits, high_bits = plane_bits(bits)
    low = _join_fields(codes, low_bits)
    return [low, _join_fields(codes >> low_bits, high_bits)] if high_bits else [low]


def _join_fields(fields: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return fields
    per_byte = 8 // bits
    padding = (0, 0) * (fields.ndim - 2) + (0, -fields.shape[1] % per_byte)
    padded = functional.pad(fields & (1 << bits) - 1, padding)
    packed = padded[:, ::per_byte].clone()
    for place in range(1, per_byte):
        packed |= padded[:, place::per_byte] << place * bits
    return packed
