"""Twenty varied conversations, from one word to 2,000 tokens, and pictures and sounds to go with them."""

import base64
import io
import random
import wave

import numpy as np
from PIL import Image, ImageDraw

RATE = 16_000


def user(text):
    return {"role": "user", "content": text}


def sales_list(entries):
    """Returns a text of any length that does not repeat itself: a list of sales, and a question about it."""
    rng = random.Random(entries)
    names = ["The baker", "A miller", "The smith", "A weaver"]
    goods = ["flour", "iron", "wool", "salt", "rope"]
    lines = [f"{rng.choice(names)} sold {rng.randrange(2, 99)} sacks of {rng.choice(goods)}." for _ in range(entries)]
    return " ".join(lines) + "\n\nWhat is this list about?"


CONVERSATIONS = [
    [user("Hi")],
    [user("What is the capital of France?")],
    [user("Write a Python function that reverses a string.")],
    [user("What is 1234 + 5678? Show the steps.")],
    [user("Translate to German: The weather is nice today.")],
    [user("¿Cuál es la diferencia entre ser y estar?")],
    [user("请用一句话介绍北京。")],
    [user("Explain these: 🐈 ☕ 🚀")],
    [user('Is this valid JSON?\n{"a": [1, 2, {"b": null}],\t"c": "\\n"}')],
    [user("  leading spaces,\r\nodd   gaps and a trailing tab\t")],
    [{"role": "system", "content": "You answer like a pirate."}, user("How do I boil an egg?")],
    [user("Name a colour."), {"role": "assistant", "content": "Blue."}, user("Name another, and say why.")],
    [user("Write a short poem about the sea.")],
    [user("SELECT name FROM users WHERE age > 30; -- what does this do?")],
    [user("la " * 60)],
    [user("List three uses of a paper clip.")],
    [user(sales_list(3))],
    [user(sales_list(12))],
    [user(sales_list(45))],
    [user(sales_list(167))],
]


def picture(seed, size=(320, 200)):
    """Returns an image of three coloured shapes, which is the same for the same seed."""
    rng = random.Random(seed)
    image = Image.new("RGB", size, rng.choice(["white", "navy", "khaki"]))
    draw = ImageDraw.Draw(image)
    for colour in ("red", "green", "orange"):
        x = rng.randrange(size[0])
        y = rng.randrange(size[1])
        draw_shape = rng.choice([draw.ellipse, draw.rectangle])
        draw_shape([x - 50, y - 50, x + 50, y + 50], fill=colour)
    return image


def image_part(image, **options):
    """Returns the part of a message that holds this image, as a PNG in a data URL."""
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, **options}}


def sound(seed, seconds=1.0):
    """Returns a noisy chirp, in samples that 16 bits hold exactly."""
    rng = np.random.default_rng(seed)
    time = np.arange(int(seconds * RATE)) / RATE
    signal = np.sin(2 * np.pi * rng.uniform(100, 900) * time * (1 + time % 1)) + rng.normal(0, 0.2, len(time))
    return (np.round(8000 * signal) / 32768).astype(np.float32)


def wav(samples):
    """Returns the samples as a 16-bit WAV file, in base64."""
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, RATE, 0, "NONE", ""))
        output.writeframes((samples * 32768).astype("<i2").tobytes())
    return base64.b64encode(file.getvalue()).decode()


def content(parts):
    """Turns strings, images and arrays of samples into the parts of an OpenAI message."""
    return [_content_part(part) for part in parts]


def _content_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image.Image):
        return image_part(part)
    return {"type": "input_audio", "input_audio": {"data": wav(part), "format": "wav"}}
