"""The parts of a chat message, and a short greedy request made of them."""

import base64

from tests.unit.operator.specs import REPOSITORY

SPOKEN_QUESTION = REPOSITORY / "examples/question.mp3"


def text(words):
    return {"type": "text", "text": words}


def image(content):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}}


def spoken_question():
    data = base64.b64encode(SPOKEN_QUESTION.read_bytes()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}


def ask(client, *parts, **options):
    messages = [{"role": "user", "content": list(parts)}]
    defaults = {"temperature": 0, "max_tokens": 20}
    return client.chat.completions.create(model="chat", messages=messages, **defaults | options)
