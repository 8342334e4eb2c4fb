"""Adapters for the native products, which add the terms themselves. `LowRank` in `src/api.h` says how they lie."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.adapters import AdaptedRows, Adapters, LayerPart, LowRank, UnknownRowsError
from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels, Struct
from quartet_server.kernels.cpu.matrix import narrowest

_RANKS_AT_ONCE = 4


class NativeAdapter(NamedTuple):
    terms: Struct
    tensors: list[Tensor]
    """What the terms point into."""
    rank: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class NativeAdapters(Adapters[NativeAdapter]):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._gated: set[int] = set()
        self._pointed_into: list[object] = []

    def add_site(self, parts: tuple[LayerPart, ...], is_gated: bool = False) -> int:
        """In a gated matrix, the first half of the outputs and the second share each panel."""
        site = super().add_site(parts)
        if is_gated:
            self._gated.add(site)
        return site

    def pack(self, terms: Mapping[str, LowRank]) -> NativeAdapter:
        kernels = self._kernels
        structs = kernels.struct_array("LowRank", [()] * len(self.sites))
        tensors: list[Tensor] = []
        arena = Arena()
        for site, site_terms in enumerate(self.terms_by_site(terms)):
            if any(site_terms):
                held = self._pack_site(site, site_terms, arena)
                structs[site] = kernels.struct(
                    "LowRank",
                    **{name: kernels.unchecked_pointer(tensor) for name, tensor in held.items()},
                    rank=len(held["scales"]),
                    depth=held["up"].shape[1],
                    dtype=kernels.dtypes[held["up"].dtype],
                )[0]
                tensors += held.values()
        return NativeAdapter(structs, tensors, max(len(term.down) for term in terms.values()))

    def _pack_site(self, site: int, terms: list[LowRank | None], arena: Arena) -> dict[str, Tensor]:
        width = self._kernels.panel_width
        present = [term for term in terms if term]
        dtype = narrowest([side for term in present for side in term[:2]])[0].dtype
        down = _padded(torch.cat([term.down.float() for term in present]), _RANKS_AT_ONCE, width)
        scales = torch.cat([torch.full((len(term.down),), term.scale) for term in present])
        parts = zip(terms, self.sites[site], strict=True)
        up = torch.block_diag(*(term.up.float() if term else torch.empty(len(part.outputs), 0) for term, part in parts))
        up, starts = _in_halves(up, width // 2, site in self._gated)
        return {
            "down": self._narrow(
                down.view(-1, _RANKS_AT_ONCE, down.shape[1] // width, width).transpose(1, 2), dtype, arena
            ),
            "scales": functional.pad(scales, (0, len(down) - len(scales))),
            "up": self._narrow(up, dtype, arena),
            "starts": starts,
        }

    def _narrow(self, rows: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
        kernels = self._kernels
        rows = rows.contiguous()
        narrow = arena.zeros(rows.shape, dtype)
        source, target = map(kernels.unchecked_pointer, (rows, narrow))
        kernels.api.qt_narrow(source, rows.numel() // kernels.panel_width, kernels.dtypes[dtype], target)
        return narrow

    def _use(self, layouts: Sequence[AdaptedRows[NativeAdapter]]) -> None:
        super()._use(layouts)
        kernels = self._kernels
        structs = []
        for layout in layouts:
            groups = layout.by_adapter()
            adapters = kernels.struct_array("LowRank*", [adapter.terms for adapter, _ in groups])
            ends = np.fromiter(accumulate(len(rows) for _, rows in groups), np.int32)
            order = np.fromiter(chain.from_iterable(rows for _, rows in groups), np.int32)
            structs.append(
                (adapters, kernels.array_pointer(ends), kernels.array_pointer(order), len(groups), layout.total)
            )
        array = kernels.struct_array("AdaptedRows", structs)
        self._pointed_into = [structs, array]
        if kernels.api.qt_use_adapters(array, len(structs)):
            raise UnknownRowsError


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Adds zeros until the sides are multiples of these."""
    return functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))


def _in_halves(up: Tensor, lanes: int, is_gated: bool) -> tuple[Tensor, Tensor]:
    """From [outputs, ranks] to [panels, depth, panel], with the first rank that each half of a panel takes."""
    if is_gated:
        sides = [_padded(side, lanes, _RANKS_AT_ONCE) for side in up.chunk(2)]
        halves = torch.stack([side.view(-1, lanes, side.shape[1]) for side in sides], 1)
    else:
        padded = _padded(up, 2 * lanes, _RANKS_AT_ONCE)
        halves = padded.view(-1, 2, lanes, padded.shape[1])
    ranks = halves.shape[3]
    is_used = halves.any(2)
    first = is_used.byte().argmax(2)
    end = (ranks - is_used.flip(2).byte().argmax(2)).where(is_used.any(2), 0)
    depth = max(1, -(-int((end - first).max()) // _RANKS_AT_ONCE)) * _RANKS_AT_ONCE
    starts = first.clamp(max=ranks - depth)
    taken = (starts[..., None, None] + torch.arange(depth)).expand(-1, -1, lanes, -1)
    return halves.gather(3, taken).flatten(1, 2).mT, starts.int()
