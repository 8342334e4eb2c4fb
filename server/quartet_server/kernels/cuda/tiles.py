"""How the programs of a product divide its output, for one matrix or for a group, such as a layer's experts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# A program's block of the output, as (rows, columns). A step of few rows takes narrow ones, to have enough programs.
_SMALL_BLOCK = (16, 32)
_LARGE_BLOCK = (64, 64)


class Tiling(NamedTuple):
    grid: tuple[int, int]
    constants: tuple[int, int, int, int]
    """A kernel's `MATRICES`, `MATRIX_BLOCK`, `BLOCK_ROWS` and `BLOCK_COLUMNS`."""


def tiling(rows: int, outputs: int, ends: Tensor | None) -> Tiling:
    """Only the device knows a group's `ends`. So there are programs for the worst case, and some find nothing to do."""
    matrices = 1 if ends is None else len(ends)
    block_rows, block_columns = _SMALL_BLOCK if rows <= matrices * _SMALL_BLOCK[0] else _LARGE_BLOCK
    row_blocks = min(rows, triton.cdiv(rows, block_rows) + matrices - 1)
    constants = (matrices, triton.next_power_of_2(matrices), block_rows, block_columns)
    return Tiling((row_blocks, triton.cdiv(outputs, block_columns)), constants)


@triton.jit
def own_rows(ends, row_count, MATRICES: tl.constexpr, MATRIX_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Returns this program's matrix, its first row, and the end of that matrix's rows, which is 0 if it has none."""
    block = tl.program_id(0)
    if ends is None:
        return block * 0, block * BLOCK_ROWS, row_count
    else:
        matrices = tl.arange(0, MATRIX_BLOCK)
        all_ends = tl.load(ends + matrices, matrices < MATRICES, 0)
        starts = tl.load(ends + matrices - 1, (matrices > 0) & (matrices < MATRICES), 0)
        blocks = tl.cdiv(all_ends - starts, BLOCK_ROWS)
        earlier_blocks = block - (tl.cumsum(blocks, 0) - blocks)
        is_own = (earlier_blocks >= 0) & (earlier_blocks < blocks)
        first_row = tl.sum(tl.where(is_own, starts + earlier_blocks * BLOCK_ROWS, 0), 0)
        return tl.sum(tl.where(is_own, matrices, 0), 0), first_row, tl.sum(tl.where(is_own, all_ends, 0), 0)
