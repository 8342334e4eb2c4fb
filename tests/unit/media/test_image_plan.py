"""Planning an image's decoding from its header, and decoding at a reduced size."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from quartet_server.media.image_files import ImageHeader, read_header
from quartet_server.media.image_plan import FULL_SIZE, ImageNeeds, Reduction, plan_image
from quartet_server.media.images import decode_image, to_planes
from quartet_server.media.preparation import ReleasedError
from quartet_server.wire.errors import ServingError
from tests.unit.media.test_images import EXIF_ORIENTATION, png, saved, scene

LIMIT = 128_000_000
NO_PROCESSOR = ImageNeeds(lambda size: 0)


def jpeg_that_claims(width, height, **options):
    data = saved(Image.fromarray(scene()), "JPEG", **options)
    size = data.index(b"\0\x11\x08\0\x40\0\x60") + 3
    return data[:size] + height.to_bytes(2) + width.to_bytes(2) + data[size + 4 :]


def plan(data, most_bytes):
    return plan_image(read_header(data, LIMIT), NO_PROCESSOR, most_bytes)


@pytest.mark.parametrize("size", [(10_000_000, 1), (1, 100_001)])
def test_an_extreme_shape_is_refused_from_its_header(size):
    with pytest.raises(ServingError, match="the limit for a side is 100,000"):
        read_header(png(*size, 1, 0), LIMIT)


def test_108_megapixels_are_reduced_only_where_they_would_not_fit():
    data = jpeg_that_claims(12_000, 9000)
    assert plan(data, 1 << 30).reduction == FULL_SIZE
    assert plan(data, 500 << 20).reduction == Reduction(2, 1)
    assert not plan(data, 500 << 20).cost.small


@pytest.mark.parametrize("data", [jpeg_that_claims(12_000, 9000, progressive=True), png(12_000, 9000, 8, 6)], ids=len)
def test_what_fits_at_no_size_is_refused_with_the_limit(data):
    with pytest.raises(ServingError, match=r"12000 x 9000 pixels takes .* the limit in this pod is 200") as caught:
        plan(data, 200 << 20)
    assert caught.value.status == 400


@pytest.mark.parametrize(("image_format", "box", "offset"), [("AVIF", b"ispe", 8), ("HEIF", b"clap", 4)])
def test_a_frame_counts_at_its_coded_size_however_small_an_image_is_shown(image_format, box, offset):
    data = saved(Image.new("RGB", (301, 201)), image_format)
    start = data.index(box) + offset
    small_size = struct.pack(">II", 8, 8) if box == b"ispe" else struct.pack(">IIII", 8, 1, 8, 1)
    header = read_header(data[:start] + small_size + data[start + len(small_size) :], LIMIT)
    assert (header.width, header.height) == (8, 8)
    assert header.decoder_bytes > 0.9 * read_header(data, LIMIT).decoder_bytes


def tiff_of_strips(strips):
    """An 8 x 8 TIFF that lists this many strips of one row."""
    tags = [(256, 1, 8), (257, 1, 8), (258, 1, 8), (259, 1, 1), (262, 1, 1), (273, strips, 100), (278, 1, 1)]
    directory = b"".join(struct.pack("<HHII", tag, 3, count, value) for tag, count, value in tags)
    return (b"II*\0\x08\0\0\0\x07\0" + directory).ljust(100 + 2 * strips, b"\0")


def test_tags_of_endless_numbers_are_refused_in_a_tiff_and_in_exif():
    assert read_header(tiff_of_strips(8), LIMIT).width == 8
    tags = tiff_of_strips(140_000)
    exif_segments = (b"Exif\0\0" + tags[start : start + 60_000] for start in range(0, len(tags), 60_000))
    exif = b"".join(b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment for segment in exif_segments)
    for data in (tags, b"\xff\xd8" + exif + saved(Image.new("RGB", (8, 8)), "JPEG")[2:]):
        with pytest.raises(ServingError, match="limit of 131,072 numbers"):
            read_header(data, LIMIT)


def test_endless_segments_are_refused_also_after_the_pixels(monkeypatch):
    monkeypatch.setattr("quartet_server.media.image_files.MAX_METADATA_READS", 1000)
    jpeg, plain_png = (saved(Image.new("RGB", (8, 8)), image_format) for image_format in ("JPEG", "PNG"))
    chunk = b"\0\0\0\0prVt" + zlib.crc32(b"prVt").to_bytes(4)
    for data in (jpeg[:2] + b"\xff\xe5\0\2" * 1000 + jpeg[2:], plain_png[:-12] + chunk * 1000 + plain_png[-12:]):
        with pytest.raises(ServingError, match="segments or chunks"):
            decode_image(data)


def test_a_jpeg_of_endless_scans_is_refused():
    data = saved(Image.fromarray(scene()), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(ServingError, match="limit of 100 scans"):
        read_header(data[:-2] + last_scan * 100 + data[-2:], LIMIT)


@given(
    st.integers(1, 100_000), st.integers(1, 100_000), st.booleans(), st.integers(1, 1 << 31), st.integers(0, 1 << 30)
)
def test_a_plan_fits_and_more_memory_never_makes_the_image_smaller(width, height, scalable, most_bytes, more):
    header = ImageHeader(width, height, 4, 0, 0, scalable)
    try:
        tight = plan_image(header, NO_PROCESSOR, most_bytes)
    except ServingError:
        return
    roomy = plan_image(header, NO_PROCESSOR, most_bytes + more)
    assert tight.cost.peak_bytes <= most_bytes
    assert np.prod(roomy.reduction) <= np.prod(tight.reduction)


@pytest.mark.parametrize(("image_format", "reduction"), [("JPEG", Reduction(2, 3)), ("PNG", Reduction(1, 6))])
def test_a_reduced_image_shows_the_same_upright_picture(image_format, reduction):
    upright = scene().repeat(12, axis=0).repeat(12, axis=1)  # several blocks
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    image = decode_image(saved(Image.fromarray(np.rot90(upright)), image_format, exif=exif), reduction=reduction)
    assert image.size == (192, 128)
    assert np.abs(np.asarray(image).astype(int) - upright[::6, ::6]).mean() < 2


@pytest.mark.parametrize("mode", ["RGB", "P", "L", "CMYK"])
def test_a_full_decode_gives_pillows_pixels_across_blocks(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (530, 1030, 3), np.uint8)).convert(mode)
    assert np.array_equal(np.moveaxis(to_planes(decode_image(saved(image, "TIFF"))), 0, -1), image.convert("RGB"))


def test_decoding_stops_part_way_through_the_file():
    data = saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)), "BMP")
    reads = []
    read_header(data, LIMIT, lambda: reads.append(None))
    answers = iter([*reads, None, None])

    def keep_going():
        if next(answers, "stop"):
            raise ReleasedError

    with pytest.raises(ReleasedError):
        decode_image(data, keep_going=keep_going)
