"""Decodes an image file to the upright RGB pixels that a person would see."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.media.image_files import FORMATS, open_image
from quartet_server.media.image_plan import BLOCK_SIDE, FULL_SIZE, Reduction, divided_size, shrunk_size
from quartet_server.media.preparation import KeepGoing, never_stop

__all__ = ["FORMATS", "decode_image", "to_planes"]

_Box = tuple[int, int, int, int]

_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    data: bytes,
    max_pixels: int | None = None,
    limit: int = DEFAULT_LIMITS.image_pixels,
    reduction: Reduction = FULL_SIZE,
    keep_going: KeepGoing = never_stop,
) -> Image.Image:
    """Decodes the first frame, turns it upright, lays whatever is transparent on white, and shrinks it to `max_pixels`.

    An image of more than `limit` pixels is refused. Each step lets go of the last one's image, as `plan_image` counts.
    """
    pixels, transposition = _decode_as_stored(data, limit, reduction, keep_going)
    if transposition is not None:
        pixels = pixels.transpose(transposition)
    size = shrunk_size(pixels.size, max_pixels)
    return pixels if size == pixels.size else pixels.resize(size, Image.Resampling.BICUBIC)


def to_planes(image: Image.Image) -> NDArray[np.uint8]:
    """Copies an RGB image to [3, height, width]. Block by block, since Pillow would make two more copies of it."""
    planes = np.empty((3, image.height, image.width), np.uint8)
    for left, top, right, bottom in _blocks(image.size, BLOCK_SIDE):
        planes[:, top:bottom, left:right] = np.moveaxis(np.asarray(image.crop((left, top, right, bottom))), -1, 0)
    return planes


def _decode_as_stored(
    data: bytes, limit: int, reduction: Reduction, keep_going: KeepGoing
) -> tuple[Image.Image, Image.Transpose | None]:
    """Returns the RGB pixels, without metadata, and what turns them upright."""
    with open_image(data, limit, keep_going) as image:
        if reduction.in_decoder > 1:
            width, height = (max(1, side // reduction.in_decoder) for side in image.size)
            image.draft(None, (width, height))
        _rescale_colour_key(image)
        image.load()
        return _to_rgb(image, reduction.afterwards, keep_going), _exif_transposition(image)


def _to_rgb(image: Image.Image, divisor: int, keep_going: KeepGoing) -> Image.Image:
    """Converts and reduces an image block by block, so that the steps between take no memory to speak of."""
    grey_range = _grey_range(image) if image.mode.startswith(("I", "F")) else None
    pixels = Image.new("RGB", divided_size(image.size, divisor), None)
    for box in _blocks(image.size, BLOCK_SIDE - BLOCK_SIDE % divisor):
        keep_going()
        block = image.crop(box)
        block = _flatten_on_white(_to_eight_bit(block, *grey_range) if grey_range else block)
        pixels.paste(block.reduce(divisor) if divisor > 1 else block, (box[0] // divisor, box[1] // divisor))
    return pixels


def _blocks(size: tuple[int, int], side: int) -> Iterator[_Box]:
    width, height = size
    for top, left in itertools.product(range(0, height, side), range(0, width, side)):
        yield left, top, min(left + side, width), min(top + side, height)


def _exif_transposition(image: Image.Image) -> Image.Transpose | None:
    try:
        return _EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose metadata is damaged as it is stored
        return None


def _rescale_colour_key(image: ImageFile.ImageFile) -> None:
    """Brings a PNG's one transparent colour to 8 bits. Pillow does so for the samples, but not for this colour."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None or not image.tile:
        return
    match image.tile[0].args:
        case "L;2" if key < 4:
            image.info["transparency"] = key * (255 // 3)
        case "L;4" if key < 16:
            image.info["transparency"] = key * (255 // 15)
        case "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in key)


def _grey_range(image: Image.Image) -> tuple[float, float]:
    """Returns the levels of black and of white, for greys of 16 or 32 bits."""
    if image.mode.startswith("I;16"):
        return 0.0, 65535.0
    # 32-bit samples have no agreed range, so take the first usual one that holds them.
    black = 0.0
    peak = -math.inf
    for box in _blocks(image.size, BLOCK_SIDE):
        levels = _finite_levels(image.crop(box))
        black = min(black, float(levels.min()))
        peak = max(peak, float(levels.max()))
    return black, next((usual for usual in (1.0, 255.0, 65535.0) if peak <= usual), peak)


def _finite_levels(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0.0, neginf=0.0)


def _to_eight_bit(image: Image.Image, black: float, white: float) -> Image.Image:
    """Rescales greys of 16 or 32 bits. Pillow would clip them at 255, which turns nearly all of them white."""
    levels = _finite_levels(image)
    levels -= black
    levels *= 255 / (white - black)
    grey = levels.round(out=levels).astype(np.uint8)
    transparent_level = image.info.get("transparency")
    if transparent_level is not None:
        grey[np.asarray(image) == transparent_level] = 255
    return Image.fromarray(grey)


def _flatten_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
