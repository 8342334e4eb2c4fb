"""What parsing a body is said to take, against what Python's allocator saw it take."""

import json
import tracemalloc

import msgspec
import pytest

from quartet_server.gateway.http.json_cost import json_cost

LONG = 300_000
VALUES = {
    "a photo": "QUJD" * LONG,
    "one emoji at the end": "a" * LONG + "😀",
    "one emoji at the start": "😀" + "a" * LONG,
    "Chinese": "日本語" * LONG,
    "quotes around an emoji": '"a' * LONG + "😀" + 'b"' * LONG,
    "backslashes": "\\" * LONG + "é",
    "texts that end in a backslash": ["a" * 999 + "\\", "😀" + "b" * 999] * 300,
    "empty lists": [[]] * 20_000,
    "small objects": [{"a": 0}] * 20_000,
    "objects in objects": [{"a": {"b": {"c": {}}}}] * 5000,
    "many keys": {str(number): 0.5 for number in range(22_000)},
    "short texts": ["😀"] * 20_000,
}


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("name", VALUES)
def test_the_cost_is_an_upper_bound(name, escaped):
    body = bytearray(json.dumps({"value": VALUES[name]}, ensure_ascii=escaped, separators=(",", ":")).encode())
    cost = json_cost(body)
    tracemalloc.start()
    try:
        value = msgspec.json.decode(body)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert value == {"value": VALUES[name]}
    assert kept <= cost.kept + 1000
    assert peak <= cost.kept + cost.passing + 1000


def test_an_emoji_in_the_question_is_not_charged_to_the_photo():
    body = bytearray(json.dumps({"question": "😀", "photo": "QUJD" * LONG}).encode())
    assert json_cost(body).kept < 1.3 * len(body)
