"""Opens an image file, and tells from its header what its decoder will take."""

import contextlib
import functools
import io
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, GifImagePlugin, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from quartet_server.media.coded_frames import av1_frame_pixels, stated_frame_pixels
from quartet_server.media.colour_profiles import profile_bytes
from quartet_server.media.preparation import KeepGoing, ReleasedError, never_stop
from quartet_server.media.tiff_tags import limit_tag_numbers
from quartet_server.wire.errors import ServingError

# Pillow reads many more, some through rarely audited decoders or, for EPS, by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
_PILLOW_FORMATS = tuple(name for name in FORMATS if name != "HEIF")
_SEND_INSTEAD = "Send JPEG, PNG, WebP, GIF, AVIF, HEIC, BMP or TIFF."

MAX_IMAGE_SIDE = 100_000  # a resizing filter takes hundreds of bytes for each pixel of a side
MAX_JPEG_SCANS = 100  # each is a pass over the whole image, and can be written in a dozen bytes. Encoders write ten.
MAX_METADATA_READS = 400_000  # Pillow keeps an object for each segment or chunk, which it reads in three or four parts

# The markers that open a scan, with its number of components, and the frame of a lossless JPEG.
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
_JPEG_LOSSLESS_FRAME = re.compile(rb"\xff[\xc3\xc7\xcb\xcf]\x00[\x0b\x0e\x11\x14][\x02-\x10]")

# These decoders fill whole frames of their own, which Pillow then copies. The bytes for each pixel are those of the
# format's deepest form, with alpha. What phones write, HEIF of 8 bits with halved colour, takes far less.
_FRAME_BYTES = {"WEBP": 14, "AVIF": 16, "HEIF": 22}
_PHONE_HEIF_FRAME_BYTES = 6
_STRIP_BYTES = 256  # for each of the strips or tiles that Pillow lists
_ROW_BYTES = 64  # for each pixel of the width, in a decoder that works row by row


@dataclass(frozen=True)
class ImageHeader:
    """The first frame of a file, as far as the cost of decoding it goes."""

    width: int
    height: int
    pixel_bytes: int
    """What Pillow stores for each pixel."""
    decoder_bytes: int
    """What the decoder holds besides, at whatever scale it decodes."""
    file_bytes: int
    """What the file's copies and its metadata take for as long as it is open."""
    scalable: bool
    """The decoder can make a half, a quarter or an eighth of the size, and never hold the whole."""


def read_header(data: bytes, limit: int, keep_going: KeepGoing = never_stop) -> ImageHeader:
    """Reads a file's header, and refuses an image of more than `limit` pixels or of an extreme shape."""
    with open_image(data, limit, keep_going) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        if is_jpeg:
            decoder_bytes = _jpeg_coefficient_bytes(image, data)
        elif image.format == "TIFF":
            decoder_bytes = _tiff_buffer_bytes(image)
        else:
            decoder_bytes = _frame_bytes(image) * _frame_pixels(image, data, keep_going)
        return ImageHeader(
            image.width,
            image.height,
            pixel_bytes=_pixel_bytes(image.mode),
            decoder_bytes=decoder_bytes + _ROW_BYTES * image.width,
            file_bytes=_open_file_bytes(image, data),
            scalable=is_jpeg and not _JPEG_LOSSLESS_FRAME.search(data),
        )


@contextlib.contextmanager
def open_image(data: bytes, limit: int, keep_going: KeepGoing, ending: bytes = b"") -> Iterator[ImageFile.ImageFile]:
    """Opens a file without decoding it. Whatever fails in the block because of the file becomes a 400.

    A decoder that reads past the file's end gets `ending`.
    """
    formats = _formats_for(data)
    Image.MAX_IMAGE_PIXELS = limit  # Pillow checks the parts of a file by it. All of a deployment's requests agree.
    limit_tag_numbers()
    file = _StoppableFile(data, keep_going, ending)
    try:
        image = _FirstFrameGif(file) if data.startswith(b"GIF8") else Image.open(file, formats=formats)
        if image.format != "PNG":  # in which more chunks may follow the pixels
            file.reads_left = math.inf
        size = f"{image.width} x {image.height} pixels"
        if image.width * image.height > limit:
            raise _too_large(size, limit)
        if max(image.size) > MAX_IMAGE_SIDE:
            raise invalid_image(f"The image has {size}, and the limit for a side is {MAX_IMAGE_SIDE:,}. Scale it down.")
        yield image
    except (ServingError, ReleasedError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(f"over {2 * limit:,} pixels", limit) from error
    except UnidentifiedImageError as error:
        raise invalid_image(f"{_why_unreadable(data)} {_SEND_INSTEAD}") from error
    except Exception as error:  # Pillow's decoders report a damaged file with nearly any exception
        raise invalid_image(f"The image is damaged or cut short: {error}") from error


def invalid_image(message: str) -> ServingError:
    return ServingError(400, message, code="invalid_image")


class _StoppableFile(io.BytesIO):
    """Most decoders read their file a piece at a time, which is the only chance to stop them."""

    def __init__(self, data: bytes, keep_going: KeepGoing, ending: bytes) -> None:
        super().__init__(data)
        self._ending = io.BytesIO(ending)
        self._keep_going = keep_going
        self.reads_left: float = MAX_METADATA_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self._keep_going()
        self.reads_left -= 1
        if self.reads_left < 0:
            raise invalid_image("The image has more than the limit of about 100,000 segments or chunks. Save it again.")
        return super().read(size) or self._ending.read(size)


class _FirstFrameGif(GifImagePlugin.GifImageFile):
    """On opening a GIF, Pillow paints the background for the second frame, at whatever size the header claims."""

    disposal_method = property(lambda _: 0, lambda _, __: None)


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


def _pixel_bytes(mode: str) -> int:
    if mode in ("1", "L", "P"):
        return 1
    return 2 if mode.startswith("I;16") else 4


def _frame_bytes(image: Image.Image) -> int:
    form = (image.format, image.mode, image.info.get("bit_depth"), image.info.get("chroma"))
    return _PHONE_HEIF_FRAME_BYTES if form == ("HEIF", "RGB", 8, 420) else _FRAME_BYTES.get(str(image.format), 0)


def _frame_pixels(image: Image.Image, data: bytes, keep_going: KeepGoing) -> int:
    if image.format not in ("HEIF", "AVIF"):
        return image.width * image.height
    coded = av1_frame_pixels(data, keep_going) if image.format == "AVIF" else 0
    return max(stated_frame_pixels(data, image.size), coded)


def _open_file_bytes(image: ImageFile.ImageFile, data: bytes) -> int:
    """A PNG's texts are compressed, and may come after its pixels, so each counts as the largest that Pillow takes."""
    texts = data.count(b"zTXt") + data.count(b"iTXt") if image.format == "PNG" else 0
    text_bytes = min(texts * PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    return 2 * len(data) + text_bytes + profile_bytes(image) + _STRIP_BYTES * len(image.tile)


def _jpeg_coefficient_bytes(image: Any, data: bytes) -> int:
    """A JPEG of several scans is held whole, at two bytes a sample, until the last scan has been read."""
    components_in_scans = (scan[1][0] for scan in _JPEG_SCAN.finditer(data))
    if not image.info.get("progressive") and all(count >= image.layers for count in components_in_scans):
        return 0
    if any(itertools.islice(_JPEG_SCAN.finditer(data), MAX_JPEG_SCANS, None)):
        raise invalid_image(f"The JPEG has more than the limit of {MAX_JPEG_SCANS} scans. Save it again.")
    samples = [across * down for _, across, down, _ in image.layer]  # of each component, in one block of the image
    block = max(across for _, across, _, _ in image.layer) * max(down for _, _, down, _ in image.layer)
    return int(2 * image.width * image.height * sum(samples) / block)


def _tiff_buffer_bytes(image: Any) -> int:
    """libtiff unpacks a strip or a tile at a time, which may be the whole image, or claim to be larger still."""
    tags = image.tag_v2
    width = tags[ExifTags.Base.ImageWidth]
    height = tags[ExifTags.Base.ImageLength]
    strip_pixels = width * min(height, tags.get(ExifTags.Base.RowsPerStrip, height))
    tile_pixels = int(tags.get(ExifTags.Base.TileWidth, 0)) * int(tags.get(ExifTags.Base.TileLength, 0))
    bits = max(tags.get(ExifTags.Base.BitsPerSample, (1,))) * tags.get(ExifTags.Base.SamplesPerPixel, 1)
    unpacked_bytes = math.ceil(bits / 8) + 4  # some colour spaces pass through RGBA as well
    buffer_bytes = max(strip_pixels, tile_pixels) * unpacked_bytes if image.use_load_libtiff else 0
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1  # which Pillow undoes, in a copy, as it loads
    return int(max(buffer_bytes, width * height * _pixel_bytes(image.mode) if is_turned else 0))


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
    return invalid_image(f"The image has {size}, and the limit is {limit:,} pixels. Scale it down.")
