"""Resizing an image to the very pixels that Pillow gives, in a fraction of the time."""

import math
from typing import Literal

import numpy as np
import numpy.typing as npt

from quartet_server.kernels.cpu.binding import Kernels

Planes = npt.NDArray[np.uint8]
"""An image as [channels, height, width]."""

Interpolation = Literal["bicubic", "lanczos"]
"""The curve that weighs an input pixel by its distance from an output pixel's centre."""

_RADIUS: dict[Interpolation, int] = {"bicubic": 2, "lanczos": 3}  # the distance, in pixels, from which a curve is zero


def resize(kernels: Kernels, image: Planes, height: int, width: int, interpolation: Interpolation) -> Planes:
    """Resizes in two passes, one for each axis. Each pass rounds, so their order matters, and is Pillow's."""
    image = np.ascontiguousarray(image)
    _, rows, columns = image.shape
    if min(rows, columns, height, width) < 1:
        raise ValueError(f"An image of {columns} x {rows} pixels cannot be resized to {width} x {height}.")
    if rows - height > max(0, 2 * (columns - width)):
        image = _resize_down(kernels, image, height, interpolation)
    image = _resize_across(kernels, image, width, interpolation)
    return _resize_down(kernels, image, height, interpolation)


def _resize_across(kernels: Kernels, image: Planes, width: int, interpolation: Interpolation) -> Planes:
    channels, rows, columns = image.shape
    if width == columns:
        return image
    output = np.empty((channels, rows, width), np.uint8)
    resampling = _Filter(kernels, columns, width, interpolation)
    kernels.api.qt_resize_across(
        resampling.struct, kernels.array_pointer(image), channels * rows, columns, kernels.array_pointer(output)
    )
    return output


def _resize_down(kernels: Kernels, image: Planes, height: int, interpolation: Interpolation) -> Planes:
    channels, rows, columns = image.shape
    if height == rows:
        return image
    output = np.empty((channels, height, columns), np.uint8)
    resampling = _Filter(kernels, rows, height, interpolation)
    for plane, resized in zip(image, output, strict=True):
        kernels.api.qt_resize_down(
            resampling.struct, kernels.array_pointer(plane), columns, kernels.array_pointer(resized)
        )
    return output


class _Filter:
    """The weights that make `outputs` pixels from `inputs` along one axis, in the arrays that `struct` points into.

    The arithmetic is Pillow's, operation for operation, because a weight that rounds the other way changes a pixel.
    """

    def __init__(self, kernels: Kernels, inputs: int, outputs: int, interpolation: Interpolation) -> None:
        stretch = max(inputs / outputs, 1.0)  # shrinking widens the curve, so that every input counts
        reach = stretch * _RADIUS[interpolation]
        centres = (np.arange(outputs)[:, None] + 0.5) * (inputs / outputs)
        first = np.clip((centres - reach + 0.5).astype(int), 0, inputs)
        end = np.clip((centres + reach + 0.5).astype(int), 0, inputs)

        # Every output reads the same number of inputs, its taps. Those outside `first` to `end` get no weight.
        taps = min(inputs, 2 * math.ceil(reach) + 1)
        self._starts = np.minimum(first, inputs - taps).astype(np.int32)  # so that no tap is outside the image
        places = self._starts + np.arange(taps)
        weights = _curve(interpolation, np.abs((places - centres + 0.5) * (1 / stretch)))
        weights *= (first <= places) & (places < end)
        weights /= weights.cumsum(1)[:, -1:]  # `sum` would add in another order than Pillow

        fixed_point_one = 1 << kernels.api.kFilterBits
        self._weights = (weights * fixed_point_one + np.copysign(0.5, weights)).astype(np.int32)
        self.struct = kernels.struct(
            "Filter",
            starts=kernels.array_pointer(self._starts),
            weights=kernels.array_pointer(self._weights),
            outputs=outputs,
            taps=taps,
        )


def _curve(interpolation: Interpolation, distance: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    if interpolation == "lanczos":
        return np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5 * (distance < 2)
    return np.where(distance < 1, near, far)
