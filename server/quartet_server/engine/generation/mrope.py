"""M-RoPE: positions with three axes, on which an image takes up only as many positions as its longer side.

The frames of a video may share one grid, and differ only in time. Text goes on from the largest position before it.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from quartet_server.wire.messages import MediaRef


def grid_positions(
    prompt_length: int, media: Sequence[MediaRef], media_rows: Sequence[Sequence[int]]
) -> npt.NDArray[np.int64] | None:
    """Returns the time, height and width of each token of a prompt, and of the token after it.

    `media_rows` has the indices of each media's tokens. The result is None if no media has a grid.
    """
    grids = sorted((rows[0], ref.grid) for ref, rows in zip(media, media_rows, strict=True) if ref.grid)
    if not grids:
        return None
    positions = np.tile(np.arange(prompt_length + 1), (3, 1))  # text has the same position on every axis
    origin = 0
    for start, grid in grids:
        *time, height, width = grid
        end = start + height * width
        if not time:
            origin = positions[0, start]
        positions[:, start:end] = origin + np.indices((1, height, width)).reshape(3, -1)
        positions[0, start:end] += sum(time)
        positions[:, end:] += positions[:, start:end].max() + 1 - positions[0, end]
    return positions
