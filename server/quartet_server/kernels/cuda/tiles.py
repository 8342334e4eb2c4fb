"""How the programs of a product divide its output, for one matrix or for a group, such as a layer's experts."""

import triton
import triton.language as tl


def row_blocks(rows: int, matrices: int, block_rows: int) -> int:
    """Only the device knows each matrix's rows. So this is the worst case, and some programs do nothing."""
    return min(rows, triton.cdiv(rows, block_rows) + matrices - 1)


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
