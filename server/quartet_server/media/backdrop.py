"""Chooses what to lay a transparent image on: white, unless its shapes would vanish there."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

WHITE = (255, 255, 255)
_GREY = (128, 128, 128)
_BLACK = (0, 0, 0)

_LEAST_VISIBLE_ALPHA = 16
_PALE = slice(216, None)  # the brightnesses that are lost on white
_DARK = slice(48)  # those that are lost on black
_LEAST_CLEAR_SHARE = 0.05  # less is a rounded corner or the like
_LEAST_PALE_SHARE = 0.1  # less is the fringe of something cut from a white ground
_LEAST_OUTLINE_SHARE = 0.2
_LEAST_DARK_SHARE = 0.1  # beside the pale outline


def backdrop_for(blocks: Iterable[Image.Image]) -> tuple[int, int, int]:
    """Takes all the blocks of an image, in RGBA.

    A shape is seen by its outline, where it meets the clear pixels. So white inside a dark line loses nothing.
    """
    visible = np.zeros(256, np.int64)  # this and `outline` count pixels by their brightness
    outline = np.zeros(256, np.int64)
    pixels = 0
    for block in blocks:
        pixels += block.width * block.height
        brightness = block.convert("L")
        is_visible = np.asarray(block.getchannel("A")) >= _LEAST_VISIBLE_ALPHA
        around = np.pad(is_visible, 1, mode="edge")
        is_inside = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
        visible += brightness.histogram(Image.fromarray(is_visible))
        outline += brightness.histogram(Image.fromarray(is_visible & ~is_inside))

    if visible[_PALE].sum() == visible.sum() > 0:
        return _BLACK
    loses_shapes = (
        pixels - visible.sum() >= _LEAST_CLEAR_SHARE * pixels
        and visible[_PALE].sum() > _LEAST_PALE_SHARE * visible.sum()
        and outline[_PALE].sum() > _LEAST_OUTLINE_SHARE * outline.sum()
    )
    if not loses_shapes:
        return WHITE
    return _GREY if outline[_DARK].sum() > _LEAST_DARK_SHARE * outline[_PALE].sum() else _BLACK
