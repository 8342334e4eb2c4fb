"""Bounds the tags of a TIFF, and of the Exif in any format. Pillow takes up to 240 bytes for each number in them."""

import functools
from typing import IO, Any

from PIL import TiffImagePlugin, TiffTags

from quartet_server.wire.errors import ServingError

MAX_TAG_NUMBERS = 1 << 17  # a strip takes two

_KEPT_AS_BYTES = (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
_OFFSETS = (TiffImagePlugin.STRIPOFFSETS, TiffImagePlugin.TILEOFFSETS)  # which are taken for numbers in any type


@functools.cache
def limit_tag_numbers() -> None:
    """Has Pillow refuse a directory of too many numbers. It reads some inside `Image.open`, and offers no hook."""
    directory_class: Any = TiffImagePlugin.ImageFileDirectory_v2
    load = directory_class.load

    def load_and_check(directory: Any, file: IO[bytes]) -> None:
        load(directory, file)  # which keeps each tag's bytes, to unpack when it is asked for
        numbers = 0
        for tag, data in directory._tagdata.items():
            if tag in _OFFSETS or directory.tagtype[tag] not in _KEPT_AS_BYTES:
                number_bytes, _ = directory._load_dispatch[directory.tagtype[tag]]
                numbers += len(data) // number_bytes
        if numbers > MAX_TAG_NUMBERS:
            message = f"The image's tags hold more than the limit of {MAX_TAG_NUMBERS:,} numbers. Save it again."
            raise ServingError(400, message, code="invalid_image")

    directory_class.load = load_and_check
