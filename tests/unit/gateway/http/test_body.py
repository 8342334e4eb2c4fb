"""From a body's bytes to plain values."""

import json

import pytest

from quartet_server.gateway.http.body import measure_json, take_json
from quartet_server.wire.errors import ServingError

HELLO = {"model": "m", "messages": [{"role": "user", "content": "é"}]}


def parsed(data):
    body = bytearray(data)
    measure_json(body)
    return take_json(body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_is_read_in_any_unicode_encoding(encoding):
    assert parsed(json.dumps(HELLO, ensure_ascii=False).encode(encoding)) == HELLO


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": NaN}', "not valid JSON"),
        (b'{"a": 1e999}', "out of range"),
        (b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a": "\\ud83d and more"}', "not valid JSON"),
        ('{"a": "é"}'.encode("cp1252"), "UTF-8"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 200_000, "64 levels"),
        (b'{"a":[' + b"0," * 600_000 + b"0]}", "500,000"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_body_that_cannot_be_read_is_a_400(body, cause):
    with pytest.raises(ServingError, match=cause) as caught:
        parsed(body)
    assert caught.value.status == 400
