"""Quantised weights, laid out in panels. `Quantization` in `src/api.h` has the layout."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels import int8
from quartet_server.kernels.bit_fields import pack_planes, plane_bits
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.quantized import ROWS_AT_ONCE, QuantizedWeight, code_bits

_QUAD = 4  # the codes that share 32 bits
_POINTERS = (
    *("high_codes", "groups", "scales", "zeros", "factors"),
    *("minimums", "blocks", "block_scales", "block_minimums"),
)


def in_panels(sources: list[Tensor], panel_width: int) -> Tensor:
    """Turns [outputs, depth] into [panels, depth, panel width]. Two sources each get half of every panel's columns."""
    columns = panel_width // len(sources)
    padded = [functional.pad(source, (0, 0, 0, -len(source) % columns)) for source in sources]
    return torch.cat([source.unflatten(0, (-1, columns)).mT for source in padded], dim=2).contiguous()


class QuantizedPanels(torch.nn.Module):
    """The memory of one weight, or of a gate and its values, which must be quantised alike.

    With `narrow`, the activations are rounded to 8 bits, if the weight's encoding and groups allow that. Without
    `fill`, the codes are not read, and are left for `qt_pack` to write.
    """

    def __init__(
        self, kernels: Kernels, arena: Arena, weights: list[QuantizedWeight], *, narrow: bool, fill: bool = True
    ) -> None:
        super().__init__()
        first = weights[0]
        _check(weights)
        width = kernels.panel_width

        def kept(tensor: Tensor) -> Tensor:
            return torch.nn.Buffer(arena.zeros(tensor.shape, tensor.dtype).copy_(tensor))

        planes = _empty_planes(kernels, arena, weights)
        if fill:
            _fill_planes(kernels, planes, weights)
        self.codes, *high_plane = map(torch.nn.Buffer, planes)
        tensors = {name: kept(in_panels([weight.tables[name] for weight in weights], width)) for name in first.tables}
        tensors["groups"] = kept(first.groups.int())
        tensors["factors"] = kept(in_panels([weight.factors[:, None] for weight in weights], width).float())
        if high_plane:
            tensors["high_codes"] = high_plane[0]
        if first.blocks is not None:
            tensors["blocks"] = kept(first.blocks.int())
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.struct = kernels.struct(
            "Quantization",
            **{name: kernels.unchecked_pointer(tensors.get(name)) for name in _POINTERS},
            group_count=first.scales.shape[1],
            block_count=0 if first.block_scales is None else first.block_scales.shape[1],
            zero=first.shared_zero,
            scale_dtype=kernels.dtypes[tensors["scales"].dtype],
            encoding=kernels.encodings[first.encoding],
            narrow_block=_narrow_block(kernels, first) if narrow else 0,
        )


def int8_outline(outputs: int, inputs: int) -> QuantizedWeight:
    """Returns a weight of the form in which `qt_pack` writes int8. Its codes take no memory."""
    codes = torch.zeros((), dtype=torch.uint8).expand(outputs, inputs)
    groups = torch.arange(inputs, dtype=torch.int32) // int8.GROUP
    scales = torch.zeros(outputs, math.ceil(inputs / int8.GROUP), dtype=torch.bfloat16)
    return QuantizedWeight("uint8", codes, groups, scales, zeros=128, factors=torch.ones(outputs))


def _narrow_block(kernels: Kernels, weight: QuantizedWeight) -> int:
    """Returns how many inputs can be summed as integers at a time, or 0 if the weight allows none."""
    if weight.encoding == "fp8":
        return 0
    inputs = torch.arange(len(weight.groups))
    for size in (kernels.api.kCodeBlock, kernels.api.kCodeBlock // 2):
        if torch.equal(weight.groups, weight.groups[inputs // size * size]):
            return int(size)
    return 0


def _empty_planes(kernels: Kernels, arena: Arena, weights: list[QuantizedWeight]) -> list[Tensor]:
    """Returns the planes of the codes, each as [panels, rows, bytes of a vector]."""
    outputs, inputs = weights[0].shape
    panels = math.ceil(outputs * len(weights) / kernels.panel_width)
    half_quads = 2 * (inputs + -inputs % kernels.api.kCodeBlock) // _QUAD
    row_bytes = kernels.panel_width // 2 * _QUAD
    widths = filter(None, plane_bits(code_bits(weights[0].encoding)))
    return [arena.zeros((panels, half_quads * bits // 8, row_bytes), torch.uint8) for bits in widths]


def _fill_planes(kernels: Kernels, planes: list[Tensor], weights: list[QuantizedWeight]) -> None:
    columns = kernels.panel_width // len(weights)
    outputs, inputs = weights[0].shape
    padded_inputs = inputs + -inputs % kernels.api.kCodeBlock

    def quads(codes: Tensor) -> Tensor:
        padded = codes.new_zeros(len(codes), padded_inputs)
        padded[:, :inputs] = codes
        return padded.view(torch.int32)

    for start in range(0, outputs, ROWS_AT_ONCE):
        sources = [quads(weight.codes[start : start + ROWS_AT_ONCE]) for weight in weights]
        panels = in_panels(sources, kernels.panel_width).view(torch.uint8)
        pieces = pack_planes(panels.view(len(panels), -1, planes[0].shape[2]), code_bits(weights[0].encoding))
        for plane, piece in zip(planes, pieces, strict=True):
            plane[start // columns :][: len(piece)] = piece


def _check(weights: list[QuantizedWeight]) -> None:
    """Refuses a weight that would lead the kernel outside its memory."""
    for weight in weights:
        outputs, inputs = weight.shape
        groups = weight.scales.shape[1]
        blocks = 0 if weight.block_scales is None else weight.block_scales.shape[1]
        expected = {
            "scales": ((outputs, groups), weight.scales.dtype),
            "minimums": ((outputs, groups), weight.scales.dtype),
            "zeros": ((outputs, groups), torch.uint8),
            "block_scales": ((outputs, blocks), torch.float16),
            "block_minimums": ((outputs, blocks), torch.float16),
        }
        fits = [
            *((table.shape, table.dtype) == expected[name] for name, table in weight.tables.items()),
            weight.codes.dtype == torch.uint8,
            0 <= weight.shared_zero < 256,
            weight.factors.shape == (outputs,),
            _indexes(weight.groups, inputs, groups),
            not blocks if weight.blocks is None else _indexes(weight.blocks, groups, blocks),
            weight.block_minimums is None or blocks,
        ]
        if not all(fits):
            raise ValueError(f"The scales and groups of a quantised weight of {tuple(weight.shape)} do not fit it.")


def _indexes(indices: Tensor, length: int, bound: int) -> bool:
    return indices.shape == (length,) and bool(indices.min() >= 0 and indices.max() < bound)
