"""Requests that are costly or malformed. Each function sends some, and checks that they end as they should."""

import base64
import contextlib
import http.client
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import av
import numpy as np
from PIL import Image

from tests.support.prompts import user

CHAT = "/v1/chat/completions"
POISONED_TOKEN = 290
"""The model named "poisoned" has infinity in this token's embedding."""


def connect(deployment):
    return contextlib.closing(http.client.HTTPConnection(deployment.url.removeprefix("http://"), timeout=300))


def post(deployment, path, body, headers=None):
    """Returns the status and the JSON of the reply. `body` is bytes, or a value to send as JSON."""
    with connect(deployment) as connection:
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, payload, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        return response.status, json.load(response)


def post_and_leave(deployment, path, body):
    with connect(deployment) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        time.sleep(0.5)


def side_by_side(count, send):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: send(), range(count)))


def chat(model="llama", content="Hi", **options):
    return {"model": model, "messages": [user(content)], "max_tokens": 2, **options}


def with_schema(schema, **options):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return chat("ending", response_format=response_format, **options)


def about_picture(image, image_format, model="smolvlm", **save_options):
    file = io.BytesIO()
    image.save(file, image_format, **save_options)
    url = f"data:image/{image_format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return json.dumps(chat(model, [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}])).encode()


def chain_of_references(deployment):
    links = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1000)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d1000": {"type": "integer"}}}
    status, reply = post(deployment, CHAT, with_schema(schema))
    assert (status, reply["error"]["code"]) == (400, "invalid_schema")


def thread_of_a_picture(deployment):
    status, reply = post(deployment, CHAT, about_picture(Image.new("1", (10_000_000, 1)), "PNG"))
    assert (status, reply["error"]["code"]) == (400, "invalid_image")


def photo_of_108_megapixels(deployment):
    status, reply = post(deployment, CHAT, about_picture(Image.new("RGB", (12_000, 9_000), "red"), "JPEG"))
    assert status == 200, reply


def eight_bodies_of_60_megabytes(deployment):
    noise = np.random.default_rng(0).integers(256, size=(3870, 3870, 3), dtype=np.uint8)
    body = about_picture(Image.fromarray(noise), "PNG", compress_level=0)
    assert len(body) > 59_000_000
    assert [status for status, _ in side_by_side(8, lambda: post(deployment, CHAT, body))] == [200] * 8


def six_reranks_whose_clients_leave(deployment):
    body = {"model": "rerank", "query": "a long query " * 2400, "documents": ["a"] * 4096, "truncate": True}
    side_by_side(6, lambda: post_and_leave(deployment, "/v1/rerank", body))


def wide_schema_whose_client_leaves(deployment):
    schema = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(2000)}}
    post_and_leave(deployment, CHAT, with_schema(schema, n=16, max_tokens=500))
    status, reply = post(deployment, CHAT, chat("ending", response_format={"type": "json_object"}))
    assert status == 200, reply


def log_probabilities_of_128_choices(deployment):
    status, reply = post(deployment, CHAT, chat(n=128, logprobs=True, top_logprobs=20, max_tokens=500))
    assert status == 200, reply
    assert reply["usage"]["completion_tokens"] == 128 * 500


def more_choices_than_may_wait(deployment):
    status, reply = post(deployment, CHAT, chat(n=64, max_tokens=20))
    assert status == 200, reply
    assert len(reply["choices"]) == 64


def long_prompt(deployment):
    status, reply = post(deployment, CHAT, chat(content="word " * 900))
    assert status == 200, reply


def token_whose_embedding_is_infinite(deployment):
    def complete(token):
        return post(deployment, "/v1/completions", {"model": "poisoned", "prompt": [5, token], "max_tokens": 1})

    status, reply = complete(POISONED_TOKEN)
    assert status != 200
    assert "finite" in reply["error"]["message"]
    assert complete(6)[0] == 200


@cache
def _hours_of_silence(hours):
    file = io.BytesIO()
    with av.open(file, "w", "flac") as container:
        stream = container.add_stream("flac", rate=8000, layout="mono")
        minute = av.AudioFrame.from_ndarray(np.zeros((1, 60 * 8000), np.int16), format="s16", layout="mono")
        minute.sample_rate = 8000
        for _ in range(60 * hours):
            container.mux(stream.encode(minute))
        container.mux(stream.encode(None))
    return file.getvalue()


def recording_past_the_limit(deployment):
    fields = [b'name="model"\r\n\r\nwhisper', b'name="file"; filename="long.flac"\r\n\r\n' + _hours_of_silence(5)]
    body = b"".join(b"--part\r\nContent-Disposition: form-data; " + field + b"\r\n" for field in fields) + b"--part--"
    headers = {"Content-Type": "multipart/form-data; boundary=part"}
    status, reply = post(deployment, "/v1/audio/transcriptions", body, headers)
    assert (status, reply["error"]["code"]) == (400, "invalid_audio")


def body_past_the_limit(deployment):
    status, _ = post(deployment, CHAT, b" " * (70 << 20), {"Connection": "close"})
    assert status == 413


@contextlib.contextmanager
def stalled_uploads(deployment, count):
    """Keeps requests open during the block that have sent one byte of a body of 60 MB."""
    host, port = deployment.url.removeprefix("http://").split(":")
    head = f"POST {CHAT} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\nContent-Length: 60000000\r\n\r\n"
    with contextlib.ExitStack() as connections:
        for _ in range(count):
            connections.enter_context(socket.create_connection((host, port))).sendall(head.encode() + b"{")
        yield


HEAVY_REQUESTS = [
    chain_of_references,
    thread_of_a_picture,
    photo_of_108_megapixels,
    eight_bodies_of_60_megabytes,
    six_reranks_whose_clients_leave,
    wide_schema_whose_client_leaves,
    log_probabilities_of_128_choices,
    more_choices_than_may_wait,
    long_prompt,
    token_whose_embedding_is_infinite,
    recording_past_the_limit,
    body_past_the_limit,
]
