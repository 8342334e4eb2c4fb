"""Quantised weights, laid out in panels. `Quantization` in `src/api.h` has the layout."""

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.bit_fields import pack_planes
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.quantized import ROWS_AT_ONCE, QuantizedWeight, code_bits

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
    """The memory of one weight, or of a gate and its values, which must be quantised alike."""

    def __init__(self, kernels: Kernels, arena: Arena, weights: list[QuantizedWeight]) -> None:
        super().__init__()
        first = weights[0]
        _check(weights)
        width = kernels.panel_width

        def kept(tensor: Tensor) -> Tensor:
            return torch.nn.Buffer(arena.zeros(tensor.shape, tensor.dtype).copy_(tensor))

        self.codes, *high_plane = map(torch.nn.Buffer, _packed_codes(arena, weights, width))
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
        )


def _packed_codes(arena: Arena, weights: list[QuantizedWeight], panel_width: int) -> list[Tensor]:
    """Returns the planes of the codes, each as [panels, rows of bytes, half a panel's width]."""
    columns = panel_width // len(weights)
    outputs = len(weights[0])
    planes: list[Tensor] = []
    for start in range(0, outputs, ROWS_AT_ONCE):
        panels = in_panels([weight.codes[start : start + ROWS_AT_ONCE] for weight in weights], panel_width)
        pieces = pack_planes(panels.view(len(panels), -1, panel_width // 2), code_bits(weights[0].encoding))
        planes = planes or [arena.zeros((-(-outputs // columns), *piece.shape[1:]), torch.uint8) for piece in pieces]
        for plane, piece in zip(planes, pieces, strict=True):
            plane[start // columns :][: len(piece)] = piece
    return planes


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
            weight.factors.shape == (outputs,),
            _indexes(weight.groups, inputs, groups),
            not blocks if weight.blocks is None else _indexes(weight.blocks, groups, blocks),
            weight.block_minimums is None or blocks,
        ]
        if not all(fits):
            raise ValueError(f"The scales and groups of a quantised weight of {tuple(weight.shape)} do not fit it.")


def _indexes(indices: Tensor, length: int, bound: int) -> bool:
    return indices.shape == (length,) and bool(indices.min() >= 0 and indices.max() < bound)
