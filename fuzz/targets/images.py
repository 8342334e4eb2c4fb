"""Image files: the header, the plan, and the decoding, which must give the size that was planned for."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

import pillow_heif
from PIL import ExifTags, Image

from fuzz.refusals import may_be_refused
from fuzz.targets import Target
from quartet_server.media.image_files import read_header
from quartet_server.media.image_plan import ImageNeeds, divided_size, plan_image
from quartet_server.media.images import decode_image, to_planes

_PIXEL_LIMIT = 1 << 22
_MOST_BYTES = 24 << 20  # so little that an image of a megapixel is reduced


def check(data: bytes) -> None:
    with may_be_refused(), warnings.catch_warnings(action="ignore"):
        header = read_header(data, _PIXEL_LIMIT)
        reduction = plan_image(header, ImageNeeds(lambda size: 0), _MOST_BYTES).reduction
        planes = to_planes(decode_image(data, None, _PIXEL_LIMIT, reduction))
        width, height = divided_size((header.width, header.height), reduction.in_decoder * reduction.afterwards)
        # A HEIF may come out larger than it says, though no larger than the frame that its decoder was planned for.
        assert 0 < planes.size <= max(3 * width * height, header.decoder_bytes // 2 if b"ftyp" in data else 0)


def seeds() -> Iterator[bytes]:
    picture = Image.radial_gradient("L").resize((24, 16))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    forms: list[tuple[str, str, dict[str, Any]]] = [
        ("JPEG", "RGB", {"exif": turned}),
        ("JPEG", "CMYK", {"progressive": True}),
        ("PNG", "P", {"transparency": 0}),
        ("PNG", "I;16", {"transparency": 0}),
        ("PNG", "RGBA", {"save_all": True, "append_images": [picture], "disposal": 1}),
        ("GIF", "P", {"save_all": True, "append_images": [picture.rotate(45)], "disposal": 2}),
        ("WEBP", "RGBA", {"exif": turned}),
        ("AVIF", "RGB", {"exif": turned}),
        ("BMP", "P", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw", "exif": turned}),
        ("TIFF", "F", {}),
    ]
    for image_format, mode, options in forms:
        file = io.BytesIO()
        picture.convert(mode).save(file, image_format, **options)
        yield file.getvalue()
    file = io.BytesIO()
    pillow_heif.encode("RGB", picture.size, picture.convert("RGB").tobytes(), file)
    yield file.getvalue()


TARGET = Target(check, seeds)
