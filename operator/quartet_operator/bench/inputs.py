"""Makes prompts and files that no cache has seen. The same seed gives every server the same inputs."""

import base64
import io
from random import Random

from PIL import Image, ImageDraw

# Each of these words is one token in the usual vocabularies.
_WORDS = "time year people way day man thing woman life child world school state family student group country hand"
WORDS = _WORDS.split()
_SENTENCES = [
    "The morning train left the station a little later than usual.",
    "She put the letter on the table and opened the window.",
    "Nobody in the village could remember a colder winter.",
    "We will need two more chairs before the guests arrive.",
    "The river turns north just beyond the old stone bridge.",
]
IMAGE_SIDE = 512


def words(random: Random, count: int) -> str:
    """A prompt of this many tokens, and of at least one."""
    return " ".join(random.choices(WORDS, k=max(1, count)))


def sentences(random: Random) -> str:
    """A short text to speak."""
    return " ".join(random.sample(_SENTENCES, 3))


def image(random: Random) -> bytes:
    """A JPEG file of coloured circles."""
    picture = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), tuple(random.randbytes(3)))
    for _ in range(8):
        centre = (random.randrange(IMAGE_SIDE), random.randrange(IMAGE_SIDE))
        ImageDraw.Draw(picture).circle(centre, IMAGE_SIDE // 8, tuple(random.randbytes(3)))
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return file.getvalue()


def recording(random: Random, file: bytes) -> bytes:
    """The file with random bytes after its end. Decoders ignore them, but they change the key of any cache."""
    return file + random.randbytes(6)


def data_url(media_type: str, file: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"
