"""Files that a JSON body carries."""

import base64
import random

import pytest

from quartet_server.gateway.http.inline_files import from_base64


@pytest.mark.parametrize("size", [0, 1, 2, 3, 786_431, 786_432, 786_433, 2_000_000])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_base64_is_whole_across_slices(size, encode):
    file = random.Random(size).randbytes(size)
    assert from_base64(encode(file).decode()) == file
