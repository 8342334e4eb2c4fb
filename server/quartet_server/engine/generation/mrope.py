"""M-RoPE: positions with three axes, on which an image takes up only its longer side."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from quartet_server.wire.messages import MediaRef


def grid_positions(
    length: int, media: Sequence[MediaRef], rows: Sequence[Sequence[int]]
) -> npt.NDArray[np.int64] | None:
    """Time, height and width of each token of a prompt and of the one after it. None if no media has a grid."""
    grids = sorted((places[0], ref.grid) for ref, places in zip(media, rows, strict=True) if ref.grid)
    if not grids:
        return None
    positions = np.tile(np.arange(length + 1), (3, 1))
    for start, (height, width) in grids:
        end = start + height * width
        positions[:, start:end] = positions[0, start] + np.indices((1, height, width)).reshape(3, -1)
        positions[:, end:] -= height * width - max(height, width)
    return positions
