"""Native resizing, against Pillow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.resizing import resize
from quartet_server.models import resizing

SIDES = st.integers(3, 300)


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("build", library.available())
@settings(max_examples=150)
@given(SIDES, SIDES, st.integers(1, 300), st.integers(1, 300), st.sampled_from(["bicubic", "lanczos"]))
def test_every_pixel_is_pillows(build, rows, columns, height, width, kernel):
    image = noise(rows, columns)
    expected = Image.fromarray(image).resize((width, height), Image.Resampling[kernel.upper()])
    ours = resize(library.load(build), image.transpose(2, 0, 1), height, width, kernel)
    assert np.array_equal(ours.transpose(1, 2, 0), expected)


@pytest.mark.parametrize("size", [(1, 1), (5, 1093), (1093, 5), (3000, 7), (451, 300)])
def test_a_processor_gives_the_same_tiles_with_native_resizing(size, monkeypatch):
    calls = []

    def recording_resize(*arguments):
        calls.append(arguments)
        return resize(*arguments)

    def tiles(processor):
        return processor([[Image.fromarray(noise(*size))]], input_data_format="channels_last")["pixel_values"]

    monkeypatch.setattr(resizing, "resize", recording_resize)
    theirs = tiles(Idefics3ImageProcessorPil())
    ours = tiles(resizing.with_native_resizing(Idefics3ImageProcessorPil()))
    assert calls
    assert np.array_equal(ours, theirs)
