"""Decodes an image file to the upright RGB pixels that a person would see."""

import functools
import io
import math

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.wire.errors import ServingError

# Pillow reads many more, some through rarely audited decoders or, for EPS, by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
_PILLOW_FORMATS = tuple(name for name in FORMATS if name != "HEIF")
_SEND_INSTEAD = "Send JPEG, PNG, WebP, GIF, AVIF, HEIC, BMP or TIFF."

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
    most_elongation: float = math.inf,
    limit: int = DEFAULT_LIMITS.image_pixels,
) -> Image.Image:
    """Decodes the first frame, turns it upright, lays whatever is transparent on white, and shrinks it to `max_pixels`.

    An image is refused if it has more than `limit` pixels, or if its aspect ratio is beyond `most_elongation`.
    """
    formats = _formats_for(data)
    Image.MAX_IMAGE_PIXELS = limit  # Pillow checks the parts of a file by it. All of a deployment's requests agree.
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > limit:  # only the header has been read so far
            raise _too_large(f"{image.width} x {image.height} pixels", limit)
        _rescale_colour_key(image)
        image.load()
        transposition = _exif_transposition(image)
        pixels = _flatten_on_white(_to_eight_bit(image))
    except ServingError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(f"over {2 * limit:,} pixels", limit) from error
    except UnidentifiedImageError as error:
        raise _invalid_image(f"{_why_unreadable(data)} {_SEND_INSTEAD}") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders report a damaged file with nearly any exception
        raise _invalid_image(f"The image is damaged or cut short: {error}") from error
    pixels.info = {}  # or the processor could apply the orientation a second time
    upright = pixels if transposition is None else pixels.transpose(transposition)
    shrunk = upright if max_pixels is None else _shrink(upright, max_pixels)
    if max(shrunk.size) > most_elongation * min(shrunk.size):
        raise _invalid_image(
            f"One side of the image is over {most_elongation} times the other, which this model cannot take."
        )
    return shrunk


def _formats_for(data: bytes) -> tuple[str, ...]:
    """Returns the formats that Pillow may try, and loads the HEIF plugin if this file could need it."""
    # HEIF and AVIF files both open with an `ftyp` box. Pillow reads those that are branded as AVIF by itself.
    if data[4:8] != b"ftyp" or data[8:12] in (b"avif", b"avis"):
        return _PILLOW_FORMATS
    _register_heif_plugin()
    return FORMATS


@functools.cache
def _register_heif_plugin() -> None:
    import pi_heif  # imported late, so that a machine without it can still read the other formats

    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)


def _shrink(image: Image.Image, max_pixels: int) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    width, height = (max(1, min(int(side * scale), max_pixels)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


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


def _to_eight_bit(image: Image.Image) -> Image.Image:
    """Rescales greys of 16 or 32 bits. Pillow would clip them at 255, which turns nearly all of them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    stored = np.asarray(image)
    levels = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0.0, neginf=0.0)
    if image.mode.startswith("I;16"):
        black = 0.0
        white = 65535.0
    else:  # 32-bit samples have no agreed range, so take the first usual one that holds them
        black = min(float(levels.min()), 0.0)
        peak = float(levels.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if peak <= usual), peak)
    levels -= black
    levels *= 255 / (white - black)
    grey = levels.round(out=levels).astype(np.uint8)
    transparent_level = image.info.get("transparency")
    if transparent_level is not None:
        grey[stored == transparent_level] = 255
    return Image.fromarray(grey)


def _flatten_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def _why_unreadable(data: bytes) -> str:
    head = data[:1024]
    if not head:
        return "The image is empty."
    if b"%PDF-" in head:
        return "The image is a PDF, which is not supported."
    if b"<svg" in head or b"<!DOCTYPE svg" in head:
        return "The image is an SVG, which is not supported."
    return "The image is damaged, or not in a supported format."


def _too_large(size: str, limit: int) -> ServingError:
    return _invalid_image(f"The image has {size}, and the limit is {limit:,} pixels. Scale it down.")


def _invalid_image(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_image")
