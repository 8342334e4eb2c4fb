"""Twenty varied conversations, from one word to 2,000 tokens, and pictures to go with some."""

import base64
import io
import random

from PIL import Image, ImageDraw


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
