"""Parsing safetensors headers, compared with the format's own library."""

import contextlib

import numpy as np
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.storage.safetensors_format import LENGTH_BYTES, DamagedFileError, header_length, parse_header

SHAPES = st.dictionaries(st.text("ab.é", min_size=1), st.lists(st.integers(0, 5), max_size=3), min_size=1, max_size=4)


def parse(file):
    length = header_length(file, len(file))
    return parse_header(file[LENGTH_BYTES : LENGTH_BYTES + length], len(file))


@settings(max_examples=30)
@given(SHAPES)
def test_each_tensor_is_found_where_the_library_put_it(shapes):
    generator = np.random.default_rng(0)
    arrays = {name: generator.random(shape) for name, shape in shapes.items()}
    file = safetensors.numpy.save(arrays, metadata={"format": "pt"})
    found = {name: (tensor.shape, file[tensor.start :][: tensor.size]) for name, tensor in parse(file).items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def test_a_spoilt_file_is_refused_or_its_tensors_lie_inside_it():
    file = safetensors.numpy.save({"a": np.ones((2, 3)), "b": np.ones(4)})
    cut = [file[:position] for position in range(len(file))]
    changed = [start + bytes([byte]) + file[len(start) + 1 :] for start in cut for byte in b'\0\xff9-"[']
    for spoilt in cut + changed:
        with contextlib.suppress(DamagedFileError):
            assert all(tensor.start + tensor.size <= len(spoilt) for tensor in parse(spoilt).values())
