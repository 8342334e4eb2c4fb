"""The multipart bodies of transcriptions. An input's first line is the request's content type."""

import asyncio
from collections.abc import Iterator

from starlette.datastructures import Headers

from fuzz.refusals import may_be_refused
from fuzz.targets import Target
from quartet_server.gateway.http.body import take_form
from quartet_server.gateway.openai.transcription_route import TranscriptionRequest

_loop = asyncio.new_event_loop()


def check(data: bytes) -> None:
    content_type, _, body = data.partition(b"\n")
    headers = Headers(raw=[(b"content-type", content_type)])
    with may_be_refused():
        TranscriptionRequest.parse(_loop.run_until_complete(take_form(headers, bytearray(body))))


def seeds() -> Iterator[bytes]:
    fields = {
        'name="model"': "m",
        'name="temperature"': "0.5",
        'name="response_format"': "srt",
        'name="timestamp_granularities[]"': "segment",
        'name="file"; filename="a.wav"': "RIFF",
    }
    body = "".join(
        f"--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{value}\r\n" for name, value in fields.items()
    )
    for parameters in ("boundary=b", 'charset=utf-8; boundary="b"', "charset=utf-7; boundary=b"):
        yield f"multipart/form-data; {parameters}\n{body}--b--\r\n".encode()


TARGET = Target(check, seeds)
