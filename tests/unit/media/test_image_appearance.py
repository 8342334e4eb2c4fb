"""Images whose stored numbers are not what a person sees, and JPEGs that lack their end."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from quartet_server.media.image_plan import Reduction
from quartet_server.media.images import decode_image
from quartet_server.wire.errors import ServingError
from tests.support.media import sample
from tests.unit.media.test_images import refusal, saved

# From linear light to XYZ under D50, as the profiles of these spaces have it.
SRGB_TO_XYZ = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
ADOBE_TO_XYZ = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
PROPHOTO_TO_XYZ = np.array([[0.79767, 0.13519, 0.03134], [0.28804, 0.71188, 0.00009], [0, 0, 0.82491]])
D50 = (0.9642, 1, 0.8249)


def fixed_point(numbers):
    return b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)


def profile(space, tags, connection=b"XYZ "):
    """Writes an ICC profile by hand."""
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed_point(D50), **tags}
    table = struct.pack(">I", len(tags))
    body = b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", 128 + len(table + body), 0x02100000, b"mntr", space, connection, b"acsp"
    )
    return (header + fixed_point(D50)).ljust(128, b"\0") + table + body


def curve(gamma):
    return b"curv" + struct.pack(">4xIH", 1, round(256 * gamma))


def rgb_profile(to_xyz, gamma):
    primaries = {
        bytes([name]) + b"XYZ": b"XYZ \0\0\0\0" + fixed_point(xyz) for name, xyz in zip(b"rgb", to_xyz.T, strict=True)
    }
    return profile(b"RGB ", primaries | {bytes([name]) + b"TRC": curve(gamma) for name in b"rgb"})


def press_profile(points, table):
    """A CMYK profile with a table of 8-bit Lab colours."""
    ramp = bytes(range(256))
    lookup = b"mft1" + struct.pack("4x3Bx", 4, 3, points) + fixed_point(np.eye(3).ravel()) + 4 * ramp + table + 3 * ramp
    return profile(b"CMYK", {b"A2B0": lookup}, b"Lab ")


def encoded_as_srgb(linear):
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


ADOBE_RGB = rgb_profile(ADOBE_TO_XYZ, 2.2)


def pixels(data, **options):
    return np.asarray(decode_image(data, **options)).astype(int)


def grain(shape=(40, 56, 3)):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def letters(*inks, **options):
    image = Image.new("RGBA", (700, 60 * len(inks)), (255, 255, 255, 0))
    for line, ink in enumerate(inks):
        ImageDraw.Draw(image).text((5, 60 * line), "QUARTET " * 3, ink, font_size=48, **options)
    return image


def on_white(image):
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


@pytest.mark.parametrize("inks", [["white"], ["#f4f0e0"], ["yellow"], ["white", "black"], ["white", "red", "blue"]])
@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF", "TIFF"])
def test_letters_of_any_colour_stand_out_from_what_was_transparent(inks, image_format):
    image = letters(*inks)
    seen = pixels(saved(image, image_format, lossless=True))
    is_ink = np.asarray(image)[..., 3] == 255
    assert np.abs(seen[is_ink] - seen[-1, -1]).max(axis=1).min() > 100


def test_letters_that_are_cut_out_of_white_are_seen():
    image = Image.new("LA", (900, 600), (255, 255))
    image.paste((255, 0), (400, 300, 420, 340))
    seen = pixels(saved(image, "PNG"))
    assert seen[0, 0].tolist() == [255] * 3
    assert seen[320, 410].tolist() == [0] * 3


def page_with_round_corners():
    image = Image.new("RGBA", (700, 400))
    ImageDraw.Draw(image).rounded_rectangle((0, 0, 699, 399), 20, "white")
    image.alpha_composite(letters("black"), (0, 50))
    return image


def cutout_with_a_fringe():
    image = Image.new("RGBA", (300, 300))
    ImageDraw.Draw(image).ellipse((20, 20, 280, 280), "brown", "white", 2)
    return image


@pytest.mark.parametrize(
    "image",
    [
        letters("black"),
        letters("white", stroke_width=2, stroke_fill="navy"),
        page_with_round_corners(),
        cutout_with_a_fringe(),
        Image.new("RGBA", (9, 9)),
    ],
    ids=["dark", "outlined", "page", "cutout", "empty"],
)
def test_an_image_that_loses_nothing_on_white_is_laid_on_white(image):
    assert np.abs(pixels(saved(image, "PNG")) - on_white(image)).max() <= 1


@pytest.mark.parametrize("name", ["basn4a08", "basn6a08", "tbbn3p08"])
def test_pngsuites_transparent_images_are_laid_on_white(name):
    file = sample(f"pngsuite/{name}.png")
    assert np.abs(pixels(file.read_bytes()) - on_white(Image.open(file).convert("RGBA"))).max() <= 1


@pytest.mark.parametrize(("black", "white"), [(0, 255), (0, 1023), (0, 4095), (0, 16383), (0, 65535), (31000, 33000)])
@pytest.mark.parametrize(("image_format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_grey_is_shown_over_the_levels_that_it_uses(black, white, image_format, dtype):
    shades = grain((150, 150))
    stored = np.round(black + shades / 255 * (white - black)).astype(dtype)
    stored[0, 0] = 65535  # a stuck pixel
    assert np.abs(pixels(saved(Image.fromarray(stored), image_format))[1:, :, 0] - shades[1:]).max() <= 1


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_twelve_bits_in_32_are_not_black(dtype):
    assert pixels(saved(Image.fromarray(np.array([[0, 819, 4095]], dtype)), "TIFF"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("levels", [[0, 257, 20 * 257], [0, 5000, 30000]], ids=["widened", "dim"])
def test_a_dark_picture_that_does_use_16_bits_stays_dark(levels):
    seen = pixels(saved(Image.fromarray(np.array([levels], np.uint16)), "PNG"))
    assert seen[0, :, 0].tolist() == [round(level / 257) for level in levels]


@pytest.mark.parametrize(("to_xyz", "gamma"), [(ADOBE_TO_XYZ, 2.2), (PROPHOTO_TO_XYZ, 1.8)], ids=["adobe", "prophoto"])
@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB"), ("WEBP", "RGB"), ("AVIF", "RGB")],
)
def test_a_wide_gamut_is_converted_to_srgb(to_xyz, gamma, image_format, mode):
    image = Image.new("RGB", (16, 16), (153, 102, 51)).convert(mode)
    data = saved(image, image_format, icc_profile=rgb_profile(to_xyz, gamma))
    stored = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))[0, 0]
    expected = encoded_as_srgb(np.linalg.solve(SRGB_TO_XYZ, to_xyz @ (stored / 255) ** gamma))
    assert np.abs(expected - stored).max() > 10
    assert pixels(data)[0, 0] == pytest.approx(expected, abs=2)


def test_a_profile_leaves_what_is_transparent_white():
    image = Image.new("RGBA", (4, 4), (153, 102, 51, 0))
    assert (pixels(saved(image, "PNG", icc_profile=ADOBE_RGB)) == 255).all()


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_grey_in_linear_light_is_converted(mode):
    data = saved(Image.new("L", (4, 4), 51).convert(mode), "PNG", icc_profile=profile(b"GRAY", {b"kTRC": curve(1)}))
    assert pixels(data)[0, 0] == pytest.approx([encoded_as_srgb(0.2)] * 3, abs=2)


def test_inks_are_converted_by_their_profile():
    only_black_shows = bytes([255, 128, 128, 0, 128, 128]) * 8
    data = saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF", icc_profile=press_profile(2, only_black_shows))
    assert pixels(data)[0, 0] == pytest.approx([255] * 3, abs=2)


@pytest.mark.parametrize(
    ("mode", "icc"),
    [
        ("RGB", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        ("RGB", ADOBE_RGB[:140]),
        ("RGB", b"no profile"),
        ("L", ADOBE_RGB),
        ("CMYK", press_profile(90, b"")),
    ],
    ids=["srgb", "cut", "text", "other channels", "huge table"],
)
def test_a_profile_that_is_srgb_or_unusable_changes_no_pixel(mode, icc):
    image = Image.fromarray(grain()).convert(mode)
    assert np.array_equal(pixels(saved(image, "TIFF", icc_profile=icc)), np.asarray(image.convert("RGB")))


def test_a_photo_with_another_makers_srgb_profile_keeps_its_pixels():
    file = sample("photos/chelsea.png")
    assert np.array_equal(pixels(file.read_bytes()), np.asarray(Image.open(file)))


JPEG_FORMS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 1},
    "progressive restarts": {"progressive": True, "restart_marker_rows": 1},
}


@pytest.mark.parametrize("form", JPEG_FORMS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("missing", [1, 2])
def test_a_jpeg_that_lacks_only_its_end_mark_gives_its_picture(form, mode, missing):
    whole = saved(Image.fromarray(grain()).convert(mode), "JPEG", **JPEG_FORMS[form])
    assert np.array_equal(pixels(whole[:-missing]), np.asarray(Image.open(io.BytesIO(whole)).convert("RGB")))
    assert np.array_equal(pixels(whole[:-missing], reduction=Reduction(2, 1)), pixels(whole, reduction=Reduction(2, 1)))


@pytest.mark.parametrize("form", JPEG_FORMS)
def test_a_jpeg_that_is_cut_anywhere_is_refused_unless_it_has_every_pixel(form):
    whole = saved(Image.fromarray(grain((24, 32, 3))), "JPEG", **JPEG_FORMS[form])
    expected = pixels(whole)
    assert "cut short" in refusal(whole[:-12])
    for length in range(whole.index(b"\xff\xda"), len(whole)):
        try:
            seen = pixels(whole[:length])
        except ServingError:
            continue
        assert np.array_equal(seen, expected), f"{length} of {len(whole)} bytes"
