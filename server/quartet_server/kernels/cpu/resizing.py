"""Resizing an image to the very pixels that Pillow gives, in a fraction of the time."""

import ctypes
import math
from typing import Literal

import numpy as np
import numpy.typing as npt

from quartet_server.kernels.cpu import library

Planes = npt.NDArray[np.uint8]
"""[channels, height, width]"""
Kernel = Literal["bicubic", "lanczos"]

_ONE = 1 << 22


def resize(kernels: ctypes.CDLL, image: Planes, height: int, width: int, kernel: Kernel) -> Planes:
    """Each pass rounds, so their order matters. This is Pillow's."""
    image = np.ascontiguousarray(image)
    if image.shape[1] - height > max(0, 2 * (image.shape[2] - width)):
        image = _down(kernels, image, height, kernel)
    return _down(kernels, _across(kernels, image, width, kernel), height, kernel)


def _across(kernels: ctypes.CDLL, image: Planes, width: int, kernel: Kernel) -> Planes:
    channels, rows, columns = image.shape
    if width == columns:
        return image
    output, weights = np.empty((channels, rows, width), np.uint8), _Filter(columns, width, kernel)
    kernels.qt_resize_across(weights, image.ctypes.data, channels * rows, columns, output.ctypes.data)
    return output


def _down(kernels: ctypes.CDLL, image: Planes, height: int, kernel: Kernel) -> Planes:
    channels, rows, columns = image.shape
    if height == rows:
        return image
    output, weights = np.empty((channels, height, columns), np.uint8), _Filter(rows, height, kernel)
    for before, after in zip(image, output, strict=True):
        kernels.qt_resize_down(weights, before.ctypes.data, columns, after.ctypes.data)
    return output


class _Filter(library.Filter):
    def __init__(self, inputs: int, outputs: int, kernel: Kernel) -> None:
        stretch = max(inputs / outputs, 1.0)
        reach, centres = (
            stretch * (3 if kernel == "lanczos" else 2),
            (np.arange(outputs)[:, None] + 0.5) * (inputs / outputs),
        )
        first, end = (np.clip((centres + side * reach + 0.5).astype(int), 0, inputs) for side in (-1, 1))
        taps = min(inputs, 2 * math.ceil(reach) + 1)
        self._starts = np.minimum(first, inputs - taps).astype(np.int32)  # so that no tap is outside the image
        places = self._starts + np.arange(taps)
        x = np.abs((places - centres + 0.5) * (1 / stretch))
        if kernel == "lanczos":
            weights = np.sinc(x) * np.sinc(x / 3) * (x < 3)
        else:
            weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
        weights *= (first <= places) & (places < end)
        weights /= weights.cumsum(1)[:, -1:]
        self._weights = (weights * _ONE + np.copysign(0.5, weights)).astype(np.int32)
        super().__init__(self._starts.ctypes.data, self._weights.ctypes.data, outputs, taps)
