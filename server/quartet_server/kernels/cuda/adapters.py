"""Adapters in Triton. Two kernels serve all the rows of a product, whatever their adapters, so a graph can hold them.

An adapter is a table with a row for each part of each site: the addresses of `down` and `up`, and the rank. A step is a
list of tiles, each a run of rows with the address of its adapter's table.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.adapters import AdaptedRows, LayerPart, LowRank
from quartet_server.kernels.torch_adapters import AddedAdapters
from quartet_server.kernels.transfer import upload, upload_weight

_TILE = 16
"""The most rows of a tile, and the ranks that a program takes at a time."""
_BLOCK = 128
_SPLITS = 8
"""Few tiles give too few programs to fill a GPU, so the sum over a row's inputs is then split so many ways."""
_MOST_SPLIT_TILES = 64


@triton.jit
def _term(tiles, entry, like, WHICH: tl.constexpr):
    """Returns the tile's rank for this entry of its table, which is 0 without an adapter, and `down` or `up`."""
    address = tl.load(tiles + 3 * tl.program_id(0) + 2)
    table = address.to(tl.pointer_type(tl.int64)) + 3 * entry
    side = tl.load(table + WHICH, address != 0, 0).to(tl.pointer_type(like.dtype.element_ty))
    return tl.load(table + 2, address != 0, 0).to(tl.int32), tl.multiple_of(side, 16)


@triton.jit
def _tile_rows(tiles, first_row, TILE: tl.constexpr):
    offsets = tl.arange(0, TILE)
    return tl.load(tiles + 3 * tl.program_id(0)) - first_row + offsets, offsets < tl.load(
        tiles + 3 * tl.program_id(0) + 1
    )


@triton.jit(do_not_specialize=["first_entry", "parts", "first_row", "row_count"])
def _shrink(
    inputs, narrow, tiles, first_entry, parts, first_row, row_count, width, most_rank,
    SPLITS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes some ranks of `down @ x` over one split of the inputs. `narrow` is [splits, rows, parts, most_rank]."""
    part = tl.program_id(1) % parts
    first_rank = tl.program_id(1) // parts * TILE
    rank, down = _term(tiles, first_entry + part, inputs, 0)
    if first_rank >= rank:
        return
    rows, is_row = _tile_rows(tiles, first_row, TILE)
    ranks = first_rank + tl.arange(0, TILE)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(tl.program_id(2) * BLOCK, width, SPLITS * BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = tl.load(
            inputs + rows[:, None] * width + columns[None, :], is_row[:, None] & (columns < width)[None, :], 0
        )
        weights = tl.load(down + ranks[None, :] * width + columns[:, None], (columns < width)[:, None], 0)
        sums = tl.dot(block, weights, sums, input_precision="ieee")
    places = ((tl.program_id(2) * row_count + rows) * parts + part) * most_rank
    tl.store(narrow + places[:, None] + ranks[None, :], sums, is_row[:, None])


@triton.jit(do_not_specialize=["first_entry", "parts", "first_row", "row_count"])
def _expand(
    narrow, output, tiles, bounds, first_entry, parts, first_row, row_count, width, most_rank,
    SPLITS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """Adds `up @ narrow` to a block of one part's outputs. `bounds` has each entry's first output and their number."""
    part = tl.program_id(2)
    rank, up = _term(tiles, first_entry + part, output, 1)
    first_output = tl.multiple_of(tl.load(bounds + 2 * (first_entry + part)), ALIGNMENT)
    size = tl.multiple_of(tl.load(bounds + 2 * (first_entry + part) + 1), ALIGNMENT)
    if (rank == 0) | (tl.program_id(1) * BLOCK >= size):
        return
    rows, is_row = _tile_rows(tiles, first_row, TILE)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([TILE, BLOCK], tl.float32)
    for first_rank in range(0, rank, TILE):
        ranks = first_rank + tl.arange(0, TILE)
        shrunk = tl.zeros([TILE, TILE], tl.float32)
        for split in tl.static_range(SPLITS):
            places = ((split * row_count + rows) * parts + part) * most_rank
            shrunk += tl.load(narrow + places[:, None] + ranks[None, :], is_row[:, None], 0)
        offsets = columns[None, :] * tl.multiple_of(rank, 16) + ranks[:, None]
        weights = tl.load(up + offsets, (columns < size)[None, :], 0)
        sums = tl.dot(shrunk.to(weights.dtype), weights, sums, input_precision="ieee")
    target = output + rows[:, None] * width + first_output + columns[None, :]
    mask = is_row[:, None] & (columns < size)[None, :]
    tl.store(target, tl.load(target, mask, 0).to(tl.float32) + sums, mask)


class CudaAdapter(NamedTuple):
    table: Tensor
    weights: Tensor
    sites: frozenset[int]
    rank: int
    """It is a multiple of 16."""

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + self.weights.nbytes


@dataclass(frozen=True, eq=False)
class TiledRows(AdaptedRows[CudaAdapter]):
    """In a graph, each row is a tile, and only the device knows its adapter."""

    tiles: Tensor
    rank: int
    first_row: int = 0
    """What the tiles count their rows from."""

    @property
    def total(self) -> int:
        return len(self.tiles)

    def only(self, sequences: Sequence[int], rows: int) -> "TiledRows":
        return TiledRows((), (), self.tiles[sequences[0] : sequences[-1] + 1], self.rank, sequences[0])


class CudaAdapters(AddedAdapters[CudaAdapter]):
    replayable = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._first_entries = [0]
        self._bounds: Tensor | None = None

    def add_site(self, parts: tuple[LayerPart, ...]) -> int:
        self._first_entries.append(self._first_entries[-1] + len(parts))
        return super().add_site(parts)

    def pack(self, terms: Mapping[str, LowRank]) -> CudaAdapter:
        by_site = list(self.terms_by_site(terms))
        pieces = []
        ranks = []
        for term in (term for site_terms in by_site for term in site_terms):
            down, up, scale = term or LowRank(torch.empty(0, 1), torch.empty(1, 0), 1)
            padding = -len(down) % _TILE  # which also keeps every piece aligned
            ranks.append(len(down) + padding)
            sides = (functional.pad(down.T, (0, padding)).T, functional.pad(up.float() * scale, (0, padding)))
            pieces += [side.to(self._dtype).flatten() for side in sides]
        weights = upload_weight(torch.cat(pieces), self._device, self._dtype)
        starts = torch.tensor(list(accumulate((piece.nbytes for piece in pieces), initial=0)))
        table = torch.column_stack([weights.data_ptr() + starts[:-1].view(-1, 2), torch.tensor(ranks)])
        sites = frozenset(site for site, site_terms in enumerate(by_site) if any(site_terms))
        if self._bounds is None:
            self._prepare_kernels()
        return CudaAdapter(table.to(self._device), weights, sites, max(ranks))

    def _prepare_kernels(self) -> None:
        """Compiles them now, so that no step waits for that."""
        bounds: list[tuple[int, int]] = []
        for parts in self.sites:
            sizes = [len(part.outputs) for part in parts]
            bounds += zip(accumulate(sizes, initial=0), sizes, strict=False)
        self._bounds = torch.tensor(bounds, dtype=torch.int32, device=self._device)
        row = self._bounds.new_zeros(1, _BLOCK, dtype=self._dtype)
        for count in (1, _MOST_SPLIT_TILES + 1):
            self.add_terms(0, TiledRows((), (), self._bounds.new_zeros(count, 3, dtype=torch.int64), _TILE), row, row)

    def adapts(self, adapter: CudaAdapter, site: int) -> bool:
        return site in adapter.sites

    def graph_input(self, layout: AdaptedRows[CudaAdapter], rows: int) -> tuple[Tensor, int]:
        addresses = [0 if adapter is None else adapter.table.data_ptr() for adapter in layout.adapters]
        addresses += [0] * (rows - len(addresses))
        tiles = torch.column_stack([torch.arange(rows), torch.ones(rows, dtype=torch.int64), torch.tensor(addresses)])
        return tiles, triton.next_power_of_2(max(_TILE, *(adapter.rank for adapter, _ in layout.runs())))

    def graph_layout(self, tiles: Tensor, rank: int) -> TiledRows:
        return TiledRows((), (), tiles, rank)

    def prepare(self, layout: AdaptedRows[CudaAdapter]) -> TiledRows:
        if isinstance(layout, TiledRows):
            return layout
        runs = list(layout.runs())
        tiles = [
            (first, min(_TILE, run.stop - first), adapter.table.data_ptr())
            for adapter, run in runs
            for first in run[::_TILE]
        ]
        rank = max((adapter.rank for adapter, _ in runs), default=0)
        return TiledRows((), (), upload(torch.tensor(tiles, dtype=torch.int64), self._device), rank)

    def add_terms(self, site: int, prepared: TiledRows, inputs: Tensor, output: Tensor) -> None:
        if not prepared.rank:
            return
        parts = self.sites[site]
        tiles = len(prepared.tiles)
        splits = _SPLITS if tiles <= _MOST_SPLIT_TILES else 1
        narrow = inputs.new_empty(splits, len(inputs), len(parts), prepared.rank, dtype=torch.float32)
        shared = (self._first_entries[site], len(parts), prepared.first_row, len(inputs))
        constants = (prepared.rank, splits, _TILE, _BLOCK)
        _shrink[tiles, len(parts) * prepared.rank // _TILE, splits](
            inputs.contiguous(), narrow, prepared.tiles, *shared, inputs.shape[1], *constants
        )
        sizes = [len(part.outputs) for part in parts]
        alignment = math.gcd(8, *sizes)
        _expand[tiles, triton.cdiv(max(sizes), _BLOCK), len(parts)](
            narrow, output, prepared.tiles, self._bounds, *shared, output.shape[1], *constants, alignment
        )
