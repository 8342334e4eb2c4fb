"""Brings greys of 16 or 32 bits to 8. Cameras and scanners often use few of those bits, and say so nowhere."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WHITE_16 = 65535
_WIDENED_STEP = 257  # between the levels of an 8-bit picture that is stored in 16
_MOST_PARTIAL_BITS = 14  # with more, the picture is merely dim
_STRAY_SHARE = 1e-4  # of the pixels at either end, such as a sensor's stuck ones
_LEAST_SPAN_SHARE = 1 / 16  # of the way from black to white. A picture within less would look flat.


class GreyRange(NamedTuple):
    """The stored levels that are shown as black and as white."""

    black: float
    white: float


def grey_range(mode: str, blocks: Iterable[Image.Image]) -> GreyRange:
    """Takes all the blocks of an image whose mode is one of Pillow's `I;16`, `I` or `F`."""
    return _range_of_16_bits(blocks) if mode.startswith("I;16") else _range_of_32_bits(blocks)


def to_eight_bit(image: Image.Image, shown: GreyRange) -> Image.Image:
    """Rescales a block. Pillow would clip its levels at 255, which turns nearly all of them white."""
    levels = _finite_levels(image)
    levels -= shown.black
    levels *= 255 / (shown.white - shown.black)
    grey = Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
    transparent_level = image.info.get("transparency")
    if transparent_level is not None:
        grey.putalpha(Image.fromarray(np.asarray(image) != transparent_level))
    return grey


def _range_of_16_bits(blocks: Iterable[Image.Image]) -> GreyRange:
    counts = np.zeros(_WHITE_16 + 1, np.int64)
    for block in blocks:
        counts += np.bincount(np.asarray(block).ravel(), minlength=len(counts))
        if "transparency" in block.info:
            counts[block.info["transparency"]] = 0
    used = np.flatnonzero(counts)
    if not (used % _WIDENED_STEP).any():
        return GreyRange(0, _WHITE_16)
    strays = int(_STRAY_SHARE * counts.sum())
    low, peak = map(int, np.searchsorted(counts.cumsum(), [strays + 1, counts.sum() - strays]))
    if low == peak:  # the few other pixels are then all that there is to see
        low = int(used[0])
        peak = int(used[-1])
    white = _white_of_depth(peak)
    return GreyRange(low, peak) if 0 < peak - low < _LEAST_SPAN_SHARE * white else GreyRange(0, white)


def _range_of_32_bits(blocks: Iterable[Image.Image]) -> GreyRange:
    """These samples have no agreed range, so this takes the first usual one that holds them."""
    black = 0.0
    peak = -math.inf
    for block in blocks:
        levels = _finite_levels(block)
        black = min(black, float(levels.min()))
        peak = max(peak, float(levels.max()))
    if peak <= 255:
        return GreyRange(black, 1 if peak <= 1 else 255)
    return GreyRange(black, max(peak, _white_of_depth(math.ceil(peak))))


def _white_of_depth(peak: int) -> int:
    """Returns the highest level of the fewest bits that hold `peak`."""
    bits = peak.bit_length()
    return (1 << bits) - 1 if bits <= _MOST_PARTIAL_BITS else _WHITE_16


def _finite_levels(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0.0, neginf=0.0)
