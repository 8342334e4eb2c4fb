"""Decodes an image file to the upright RGB pixels that a person would see."""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.media import jpeg_endings
from quartet_server.media.backdrop import WHITE, backdrop_for
from quartet_server.media.colour_profiles import srgb_transform, to_srgb
from quartet_server.media.grey_levels import grey_range, to_eight_bit
from quartet_server.media.image_files import FORMATS, invalid_image, open_image
from quartet_server.media.image_plan import BLOCK_SIDE, FULL_SIZE, Reduction, divided_size, shrunk_size
from quartet_server.media.preparation import KeepGoing, never_stop
from quartet_server.wire.errors import ServingError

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
    """Decodes the first frame to sRGB, lays it on a backdrop, turns it upright, and shrinks it to `max_pixels`.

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

    def decode(ending: bytes = b"") -> tuple[Image.Image, Image.Transpose | None]:
        with open_image(data, limit, keep_going, ending) as image:
            if reduction.in_decoder > 1:
                width, height = (max(1, side // reduction.in_decoder) for side in image.size)
                image.draft(None, (width, height))
            _rescale_colour_key(image)
            image.load()
            return _to_rgb(image, reduction.afterwards, keep_going), _exif_transposition(image)

    try:
        return decode()
    except ServingError as error:
        is_cut_jpeg = data.startswith(b"\xff\xd8") and "truncated" in str(error.__cause__)
        if not (is_cut_jpeg and jpeg_endings.has_every_scan(data, keep_going)):
            raise
        refusal = invalid_image(error.message)  # a new one, since this one's traceback holds the pixels
    checksums = {_checksum(decode(ending)[0]) for ending in jpeg_endings.noisy_endings(data)}
    pixels, transposition = decode(jpeg_endings.END_MARK)
    if checksums != {_checksum(pixels)}:
        raise refusal
    return pixels, transposition


def _checksum(image: Image.Image) -> int:
    checksum = 0
    for box in _blocks(image.size, BLOCK_SIDE):
        checksum = zlib.crc32(image.crop(box).tobytes(), checksum)
    return checksum


def _to_rgb(image: Image.Image, divisor: int, keep_going: KeepGoing) -> Image.Image:
    """Converts and reduces an image block by block, so that the steps between take no memory to speak of."""
    boxes = list(_blocks(image.size, BLOCK_SIDE - BLOCK_SIDE % divisor))

    def stored_blocks() -> Iterator[Image.Image]:
        for box in boxes:
            keep_going()
            yield image.crop(box)

    shown_greys = grey_range(image.mode, stored_blocks()) if image.mode.startswith(("I", "F")) else None
    transform = srgb_transform(image)

    def srgb_blocks() -> Iterator[Image.Image]:
        for block in stored_blocks():
            block = to_eight_bit(block, shown_greys) if shown_greys else block
            block = block.convert("RGBA") if block.has_transparency_data else block
            yield to_srgb(block, transform) if transform else block

    is_opaque = not image.has_transparency_data or all(map(_is_opaque, stored_blocks()))
    backdrop = WHITE if is_opaque else backdrop_for(srgb_blocks())
    pixels = Image.new("RGB", divided_size(image.size, divisor), None)
    for box, block in zip(boxes, srgb_blocks(), strict=True):
        block = _flatten(block, backdrop)
        pixels.paste(block.reduce(divisor) if divisor > 1 else block, (box[0] // divisor, box[1] // divisor))
    return pixels


def _is_opaque(block: Image.Image) -> bool:
    """Many files have an alpha channel and make no use of it, which is quick to see."""
    return block.mode == "RGBA" and block.getchannel("A").getextrema() == (255, 255)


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


def _flatten(block: Image.Image, backdrop: tuple[int, int, int]) -> Image.Image:
    if block.mode != "RGBA":
        return block if block.mode == "RGB" else block.convert("RGB")
    canvas = Image.new("RGB", block.size, backdrop)
    canvas.paste(block, mask=block)
    return canvas
