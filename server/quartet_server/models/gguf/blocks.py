"""Reads ggml's quantised types. Each reader takes blocks as [outputs, blocks, bytes], and returns a weight's fields.

A block's codes are not in order. A run of bytes has some codes in its bytes' lowest fields, as many more in their next
fields, and so on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quartet_server.kernels.bit_fields import split_fields
from quartet_server.kernels.quantized import ROWS_AT_ONCE, Encoding, QuantizedWeight
from quartet_server.storage.gguf_format import TYPES

Fields = dict[str, Tensor]


def read_blocks(data: Tensor, type_name: str) -> QuantizedWeight:
    """Reads a matrix from its rows of bytes. It also runs on the meta device, which gives the weight's size."""
    kind = TYPES[type_name]
    encoding, zero, read = _READERS[type_name]
    outputs = len(data)
    blocks = data.view(outputs, -1, kind.block_bytes)
    step = outputs if data.is_meta else ROWS_AT_ONCE
    fields: dict[str, Any] = {"zeros": zero, "factors": torch.ones(outputs, device=data.device)}
    for start in range(0, outputs, step):
        for name, piece in read(blocks[start : start + step]).items():
            if not start:
                fields[name] = piece.new_empty(outputs, piece[0].numel())
            fields[name][start : start + step] = piece.flatten(1)
    group_count = fields["scales"].shape[1]
    fields["groups"] = _owners(fields["codes"].shape[1], group_count, data.device)
    if "block_scales" in fields:
        fields["blocks"] = _owners(group_count, blocks.shape[1], data.device)
    return QuantizedWeight(encoding, **fields)


def _owners(members: int, owners: int, device: torch.device) -> Tensor:
    return torch.arange(members, dtype=torch.int32, device=device) // (members // owners)


def _runs(data: Tensor, bits: int, run_bytes: int) -> Tensor:
    """Returns each block's fields in the order of its weights."""
    return split_fields(data.unflatten(2, (-1, run_bytes)), bits, dim=2).flatten(2)


def _float16(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> Fields:
    scales, codes = blocks.split([2, 32], 2)
    return {"codes": codes ^ 128, "scales": _float16(scales)}


def _small_blocks(blocks: Tensor, *, has_offset: bool = False, has_fifth_bit: bool = False) -> Fields:
    scales, offsets, high, low = blocks.split([2, 2 * has_offset, 4 * has_fifth_bit, 16], 2)
    fields = {"codes": _runs(low, 4, 16), "scales": _float16(scales)}
    if has_fifth_bit:
        fields["codes"] |= split_fields(high, 1) << 4
    if has_offset:
        fields["minimums"] = -_float16(offsets)
    return fields


def _mxfp4(blocks: Tensor) -> Fields:
    exponents, codes = blocks.split([1, 16], 2)  # of two, which bfloat16 has at the same bias
    return {"codes": _runs(codes, 4, 16), "scales": (exponents.to(torch.int16) << 7).view(torch.bfloat16)}


def _q2_k(blocks: Tensor) -> Fields:
    by_group, codes, block_scales, block_minimums = blocks.split([16, 64, 2, 2], 2)
    return {
        "codes": _runs(codes, 2, 32),
        "scales": (by_group & 15).to(torch.int8),
        "minimums": (by_group >> 4).to(torch.int8),
        "block_scales": _float16(block_scales),
        "block_minimums": _float16(block_minimums),
    }


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, block_scales = blocks.split([32, 64, 8, 4, 2], 2)
    return {
        "codes": _runs(low, 2, 32) | _runs(high, 1, 32) << 2,
        "scales": (_runs(low_scales, 4, 8) | _runs(high_scales, 2, 4) << 4).to(torch.int8) - 32,
        "block_scales": _float16(block_scales),
    }


def _q4_k(blocks: Tensor, *, has_fifth_bit: bool = False) -> Fields:
    sizes = [2, 2, 4, 4, 4, 32 * has_fifth_bit, 128]
    block_scales, block_minimums, scales, minimums, later, high, low = blocks.split(sizes, 2)

    def six_bits(first_four: Tensor, low_bits_of_later: Tensor) -> Tensor:
        """The first four groups' bytes have two bits to spare, which are the top ones of the later four."""
        return torch.cat([first_four & 63, low_bits_of_later | first_four >> 6 << 4], 2).to(torch.int8)

    codes = _runs(low, 4, 32)
    return {
        "codes": codes | _runs(high, 1, 32) << 4 if has_fifth_bit else codes,
        "scales": six_bits(scales, later & 15),
        "minimums": six_bits(minimums, later >> 4),
        "block_scales": _float16(block_scales),
        "block_minimums": _float16(block_minimums),
    }


def _q6_k(blocks: Tensor) -> Fields:
    low, high, scales, block_scales = blocks.split([128, 64, 16, 2], 2)
    return {
        "codes": _runs(low, 4, 64) | _runs(high, 2, 32) << 4,
        "scales": scales.view(torch.int8),
        "block_scales": _float16(block_scales),
    }


def _iq4_xs(blocks: Tensor) -> Fields:
    block_scales, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 2)
    return {
        "codes": _runs(codes, 4, 16),
        "scales": (split_fields(low_scales, 4) | split_fields(high_scales, 2) << 4).to(torch.int8) - 32,
        "block_scales": _float16(block_scales),
    }


# Each type's encoding, its zero point and its reader.
_READERS: dict[str, tuple[Encoding, int, Callable[[Tensor], Fields]]] = {
    "Q8_0": ("uint8", 128, _q8_0),
    "Q4_0": ("uint4", 8, _small_blocks),
    "Q4_1": ("uint4", 0, partial(_small_blocks, has_offset=True)),
    "Q5_0": ("uint5", 16, partial(_small_blocks, has_fifth_bit=True)),
    "Q5_1": ("uint5", 0, partial(_small_blocks, has_offset=True, has_fifth_bit=True)),
    "Q2_K": ("uint2", 0, _q2_k),
    "Q3_K": ("uint3", 4, _q3_k),
    "Q4_K": ("uint4", 0, _q4_k),
    "Q5_K": ("uint5", 0, partial(_q4_k, has_fifth_bit=True)),
    "Q6_K": ("uint6", 32, _q6_k),
    "IQ4_NL": ("iq4", 0, _small_blocks),
    "IQ4_XS": ("iq4", 0, _iq4_xs),
    "MXFP4": ("fp4", 0, _mxfp4),
}
