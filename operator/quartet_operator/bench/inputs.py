"""Prompts and files that no cache has seen. One seed gives every server the same."""

import base64
import io
from random import Random

from PIL import Image, ImageDraw

# Each is one token in the usual vocabularies.
_WORDS = "time year people way day man thing woman life child world school state family student group country hand"
_SENTENCES = [
    "The morning train left the station a little later than usual.",
    "She put the letter on the table and opened the window.",
    "Nobody in the village could remember a colder winter.",
    "We will need two more chairs before the guests arrive.",
    "The river turns north just beyond the old stone bridge.",
]
IMAGE_SIDE = 512


def words(random: Random, count: int) -> str:
    return " ".join(random.choices(_WORDS.split(), k=max(1, count)))


def sentences(random: Random) -> str:
    return " ".join(random.sample(_SENTENCES, 3))


def image(random: Random) -> bytes:
    picture = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), tuple(random.randbytes(3)))
    for _ in range(8):
        x, y = random.randrange(IMAGE_SIDE), random.randrange(IMAGE_SIDE)
        ImageDraw.Draw(picture).circle((x, y), IMAGE_SIDE // 8, tuple(random.randbytes(3)))
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def recording(random: Random, file: bytes) -> bytes:
    """Decoders pass over bytes after a file's end, and a cache's key does not."""
    return file + random.randbytes(6)


def data_url(media_type: str, file: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"
