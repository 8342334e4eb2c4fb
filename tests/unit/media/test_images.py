"""Decoding images: formats, orientation, transparency, and files that must be refused."""

import io
import random
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from quartet_server.media.images import FORMATS, decode_image
from quartet_server.wire.errors import ServingError

RED = (255, 0, 0)
BLUE = (0, 0, 255)
WHITE = (255, 255, 255)
EXIF_ORIENTATION = 0x0112


def saved(image, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":  # without its plugin, which would replace the reader under test
        exif = options.get("exif", Image.Exif())
        pillow_heif.encode("RGB", image.size, image.tobytes(), file, exif=exif.tobytes())
    else:
        image.save(file, image_format, **options)
    return file.getvalue()


def scene():
    """Returns four flat quarters of different colours, so that any turn or mirror shows."""
    colours = np.array([[RED, BLUE], [(0, 255, 0), WHITE]], dtype=np.uint8)
    return colours.repeat(32, axis=0).repeat(48, axis=1)


def png(width, height, depth, colour_type, row=b"", key=None):
    """Writes a PNG by hand, since Pillow cannot write these depths, or a header that lies."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    if key:
        chunks.append((b"tRNS", key))
    chunks += [(b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )


def first_row(data):
    return [tuple(pixel) for pixel in np.asarray(decode_image(data))[0].tolist()]


def assert_shows(data, expected):
    image = decode_image(data)
    assert image.mode == "RGB"
    assert np.asarray(image).shape == expected.shape
    assert np.abs(np.asarray(image).astype(int) - expected).mean() < 8  # lossy formats, and 8-bit Lab
    assert not image.getexif()


def refusal(data):
    """Returns the message of the 400 that decoding this file must give."""
    with pytest.raises(ServingError) as caught:
        decode_image(data)
    assert caught.value.status == 400
    return caught.value.message


@pytest.mark.parametrize("image_format", FORMATS)
def test_each_format_is_found_by_its_content(image_format):
    assert_shows(saved(Image.fromarray(scene()), image_format), scene())


# For each EXIF orientation, how a camera stores an upright picture.
STORED_AS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_photo_is_turned_upright_once(image_format, orientation):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    assert_shows(saved(Image.fromarray(STORED_AS[orientation](scene())), image_format, exif=exif), scene())


def test_damaged_metadata_does_not_cost_the_photo():
    assert_shows(saved(Image.fromarray(scene()), "PNG", exif=b"Exif\0\0not a directory"), scene())


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(image_format):
    data = saved(Image.fromarray(scene()), image_format, save_all=True, append_images=[Image.new("RGB", (96, 64))])
    assert_shows(data, scene())


def palette_image():
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([*BLUE, *RED])
    return image


@pytest.mark.parametrize(
    ("data", "visible"),
    [
        (png(2, 1, 8, 6, bytes([*BLUE, 0, *RED, 255])), RED),
        (png(2, 1, 8, 4, bytes([9, 0, 70, 255])), (70, 70, 70)),
        (png(2, 1, 16, 4, struct.pack(">4H", 9, 0, 70 * 257, 65535)), (70, 70, 70)),
        (png(2, 1, 8, 2, bytes([*BLUE, *RED]), key=struct.pack(">3H", *BLUE)), RED),
        (png(2, 1, 16, 2, struct.pack(">6H", 0, 0, 0x8001, 65535, 0, 0), key=struct.pack(">3H", 0, 0, 0x8001)), RED),
        (png(2, 1, 16, 0, struct.pack(">2H", 999, 70 * 257), key=struct.pack(">H", 999)), (70, 70, 70)),
        (png(2, 1, 4, 0, bytes([0x32]), key=struct.pack(">H", 3)), (34, 34, 34)),
        (png(2, 1, 2, 0, bytes([0b0110_0000]), key=struct.pack(">H", 1)), (170, 170, 170)),
        (saved(palette_image(), "PNG", transparency=0), RED),
        (saved(palette_image(), "GIF", transparency=0), RED),
    ],
    ids=["rgba", "la", "la16", "rgb-key", "rgb16-key", "grey16-key", "grey4-key", "grey2-key", "palette", "gif"],
)
def test_hidden_pixels_become_white(data, visible):
    assert first_row(data) == [WHITE, visible]


def test_partial_transparency_is_blended_with_white():
    assert first_row(png(1, 1, 8, 6, bytes([0, 0, 0, 51]))) == [(204, 204, 204)]


@pytest.mark.parametrize(
    ("image_format", "levels"),
    [
        ("PNG", np.array([0, 51 * 257, 65535], dtype=np.uint16)),
        ("TIFF", np.array([0, 51 * 257, 65535], dtype=">u2")),
        ("TIFF", np.array([0, 200_000, 1_000_000], dtype=np.int32)),
        ("TIFF", np.array([np.nan, 0.2, 1.0], dtype=np.float32)),
    ],
)
def test_deep_greys_are_scaled_not_clipped(image_format, levels):
    assert first_row(saved(Image.fromarray(levels[None]), image_format)) == [(0, 0, 0), (51, 51, 51), WHITE]


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("YCbCr", "JPEG"), ("LAB", "TIFF"), ("P", "BMP")])
def test_other_colour_modes_keep_their_colours(mode, image_format):
    assert_shows(saved(Image.fromarray(scene()).convert(mode), image_format), scene())


@pytest.mark.parametrize("size", [(1, 1), (1093, 5)])
def test_odd_sizes_are_kept(size):
    assert decode_image(saved(Image.new("1", size), "PNG")).size == size


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"%PDF-1.7\n", "PDF"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "damaged"),
        (saved(Image.new("RGB", (4, 4)), "EPS"), "not in a supported format"),
        (saved(Image.fromarray(scene()), "JPEG")[:-200], "cut short"),
        (png(12_000, 12_000, 8, 2), "12000 x 12000 pixels, and the limit is 128,000,000"),
        (png(100_000, 100_000, 8, 2), "the limit is 128,000,000"),
    ],
    ids=["empty", "pdf", "svg", "heic", "eps", "truncated", "large", "huge"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_refusal_names_its_cause(data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize("image_format", FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_a_400(image_format):
    generator = random.Random(0)
    whole = saved(Image.fromarray(scene()), image_format)
    outcomes = set()
    for _ in range(40):
        data = bytearray(whole[: generator.choice([len(whole), generator.randrange(1, len(whole))])])
        data[generator.randrange(min(len(data), 200))] = generator.randrange(256)
        try:
            outcomes.add(decode_image(bytes(data)).mode)
        except ServingError as error:
            outcomes.add(error.status)
    assert outcomes <= {"RGB", 400}
