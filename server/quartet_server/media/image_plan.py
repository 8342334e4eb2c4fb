"""Plans an image's way from its file to a model's inputs: at what size it is decoded, and in how much memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from quartet_server.contract.eviction import size_text
from quartet_server.media.image_files import ImageHeader, invalid_image
from quartet_server.media.preparation import SMALL_FILE_BYTES, Cost

Size = tuple[int, int]
"""A width and a height."""

SMALL_IMAGE_PIXELS = 4 << 20
BLOCK_SIDE = 512
"""Images are converted in squares of this side."""

_DIVISORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_DECODER_DIVISOR = 8
_RGB_BYTES = 4  # Pillow pads a pixel
_PLANE_BYTES = 3
_FILTER_BYTES = 400  # for each pixel of a side that is resized: six weights, in several arrays of float64
_OVERHEAD_BYTES = 20 << 20  # a block in each of its forms, the decoder's tables, and what the heap keeps of them


class Reduction(NamedTuple):
    """What an image's sides are divided by, in two steps."""

    in_decoder: int
    afterwards: int


FULL_SIZE = Reduction(1, 1)


@dataclass(frozen=True)
class ImageNeeds:
    """What a model does with an image."""

    processor_bytes: Callable[[Size], int]
    """The most that its processor holds for an image of this size or of the reverse, besides the image itself."""
    max_pixels: int | None = None
    """A larger image is shrunk to this first."""
    most_elongation: float = math.inf


class ImagePlan(NamedTuple):
    reduction: Reduction
    cost: Cost


def plan_image(header: ImageHeader, needs: ImageNeeds, most_bytes: int) -> ImagePlan:
    """Chooses the largest size at which the image fits in `most_bytes`, and refuses one that fits at none.

    Only the full size gives the very pixels that transformers would.
    """
    small = header.width * header.height <= SMALL_IMAGE_PIXELS and header.file_bytes <= 2 * SMALL_FILE_BYTES
    for divisor in _DIVISORS:
        in_decoder = math.gcd(divisor, _MOST_DECODER_DIVISOR) if header.scalable else 1
        reduction = Reduction(in_decoder, divisor // in_decoder)
        peak_bytes = _peak_bytes(header, needs, reduction)
        if peak_bytes <= most_bytes:
            return ImagePlan(reduction, Cost(peak_bytes, small))
    raise invalid_image(
        f"Decoding this image of {header.width} x {header.height} pixels takes {size_text(peak_bytes)}, and the limit "
        f"in this pod is {size_text(most_bytes)}. Scale it down, or give the pod more memory."
    )


def divided_size(size: Size, divisor: int) -> Size:
    return math.ceil(size[0] / divisor), math.ceil(size[1] / divisor)


def shrunk_size(size: Size, max_pixels: int | None) -> Size:
    if max_pixels is None or math.prod(size) <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / math.prod(size))
    width, height = (max(1, min(int(side * scale), max_pixels)) for side in size)
    return width, height


def resizing_bytes(source: Size, target: Size, pixel_bytes: int = _PLANE_BYTES) -> int:
    """What resizing holds besides its source: the filter, the image after one of the two passes, and the result."""
    between = max(source[0] * target[1], source[1] * target[0])
    return _FILTER_BYTES * max(*source, *target) + pixel_bytes * (between + math.prod(target))


def _peak_bytes(header: ImageHeader, needs: ImageNeeds, reduction: Reduction) -> int:
    """Follows `decode_image`, `to_planes` and the processor, each step of which holds its input and its output."""
    stored = divided_size((header.width, header.height), reduction.in_decoder)
    converted = divided_size(stored, reduction.afterwards)
    final = shrunk_size(converted, needs.max_pixels)
    if max(final) > needs.most_elongation * min(final):
        raise invalid_image(
            f"One side of the image is over {needs.most_elongation} times the other, which this model cannot take."
        )
    rgb_bytes = _RGB_BYTES * math.prod(converted)
    decoding = header.file_bytes + header.pixel_bytes * math.prod(stored) + max(header.decoder_bytes, rgb_bytes)
    turning = 2 * rgb_bytes
    shrinking = rgb_bytes + resizing_bytes(converted, final, _RGB_BYTES) if final != converted else 0
    processing = _PLANE_BYTES * math.prod(final) + needs.processor_bytes(final)
    return _OVERHEAD_BYTES + max(decoding, turning, shrinking, processing)
