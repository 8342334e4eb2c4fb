"""Converts the colours of an image that has an ICC profile to sRGB, which is what models are trained on."""

import io
import itertools
import math
import struct

import numpy as np
from PIL import Image, ImageCms

MAX_PROFILE_BYTES = 4 << 20  # the largest in use, for printing presses, are under this
_BYTES_PER_PROFILE_BYTE = 8  # its copies, and its tables once they are widened
_MOST_TAGS = 100  # LittleCMS reads no profile with more
_SRGB_TOLERANCE = 2  # in levels. The many profiles of sRGB round their curves differently.
_PROBE_LEVELS = (0, 8, 32, 64, 96, 128, 160, 192, 224, 255)

_COLOUR_MODES = {"1": "L", "L": "L", "LA": "L", "I": "L", "F": "L", "CMYK": "CMYK", "LAB": "LAB"}
_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}


def profile_bytes(image: Image.Image) -> int:
    """Returns the memory that converting this image's colours takes."""
    return _BYTES_PER_PROFILE_BYTE * len(_profile_of(image))


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns None where the colours are to stay as they are stored.

    That is so for sRGB itself. As in viewers, it is also so for a profile that is damaged, or is for other channels.
    """
    profile = _profile_of(image)
    mode = _COLOUR_MODES.get(image.mode.partition(";")[0], "RGB")
    if profile[16:20] != _SPACES.get(mode):
        return None
    try:
        if not _holds_its_tables(profile):
            return None
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, struct.error):
        return None
    return transform if _changes_colours(transform) else None


def to_srgb(block: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """Returns a block in RGB, or in RGBA if that is its mode."""
    converted = transform.apply(block.convert(transform.input_mode))
    if block.mode == "RGBA":
        converted.putalpha(block.getchannel("A"))
    return converted


def _profile_of(image: Image.Image) -> bytes:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) and len(profile) <= MAX_PROFILE_BYTES else b""


def _holds_its_tables(profile: bytes) -> bool:
    """LittleCMS makes room for a table before it reads it, and a few bytes can claim one of 500 MB."""
    (tags,) = struct.unpack_from(">I", profile, 128)
    for tag in range(min(tags, _MOST_TAGS)):
        (start,) = struct.unpack_from(">I", profile, 136 + 12 * tag)
        kind = profile[start : start + 4]
        if kind == b"mpet":  # a program of any number of tables, which no camera or editor embeds
            return False
        if kind not in (b"mft1", b"mft2", b"mAB ", b"mBA "):
            continue
        inputs, outputs, points = struct.unpack_from("3B", profile, start + 8)
        grid = [points] * inputs
        if not kind.startswith(b"mft"):
            (table,) = struct.unpack_from(">I", profile, start + 24)
            grid = list(struct.unpack_from(f"{inputs}B", profile, start + table)) if table else []
        if outputs * math.prod(grid) > len(profile):
            return False
    return True


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    bands = Image.getmodebands(transform.input_mode)
    levels = bytes(itertools.chain.from_iterable(itertools.product(_PROBE_LEVELS, repeat=bands)))
    probe = Image.frombytes(transform.input_mode, (len(levels) // bands, 1), levels)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() > _SRGB_TOLERANCE)
