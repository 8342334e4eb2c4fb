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


def ledger(entries):
    rng = random.Random(entries)
    names, goods = ["The baker", "A miller", "The smith", "A weaver"], ["flour", "iron", "wool", "salt", "rope"]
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
    [user(ledger(3))],
    [user(ledger(12))],
    [user(ledger(45))],
    [user(ledger(167))],
]


def picture(seed, size=(320, 200)):
    rng = random.Random(seed)
    image = Image.new("RGB", size, rng.choice(["white", "navy", "khaki"]))
    draw = ImageDraw.Draw(image)
    for colour in ("red", "green", "orange"):
        x, y = rng.randrange(size[0]), rng.randrange(size[1])
        rng.choice([draw.ellipse, draw.rectangle])([x - 50, y - 50, x + 50, y + 50], fill=colour)
    return image


def image_part(image, **options):
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, **options}}


def sound(seed, seconds=1.0):
    """Samples that 16 bits hold exactly."""
    rng, time = np.random.default_rng(seed), np.arange(int(seconds * RATE)) / RATE
    signal = np.sin(2 * np.pi * rng.uniform(100, 900) * time * (1 + time % 1)) + rng.normal(0, 0.2, len(time))
    return (np.round(8000 * signal) / 32768).astype(np.float32)


def wav(samples):
    """In base64."""
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 2, RATE, 0, "NONE", ""))
        output.writeframes((samples * 32768).astype("<i2").tobytes())
    return base64.b64encode(file.getvalue()).decode()


def content(parts):
    """Text, images and samples as the parts of a message."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else image_part(part)
        if isinstance(part, Image.Image)
        else {"type": "input_audio", "input_audio": {"data": wav(part), "format": "wav"}}
        for part in parts
    ]
