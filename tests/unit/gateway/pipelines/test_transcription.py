"""From a recording to its text."""

import asyncio

import pytest

from quartet_server.gateway.pipelines.transcription import WINDOWS_AT_ONCE
from tests.unit.gateway.client_calls import transcribe
from tests.unit.gateway.scripted import until

pytestmark = pytest.mark.timeout(60)


async def test_windows_are_decoded_a_few_at_once_and_joined_in_order(gateway, worker):
    words = " ".join(str(7**power) for power in range(20, 0, -1))
    worker.cues["token 2"] = go = asyncio.Event()
    transcribing = transcribe(gateway, words.encode(), response_format="text")
    await until(lambda: worker.reached["token 2"] >= WINDOWS_AT_ONCE)
    assert worker.open == {"card": 0, "encode": 1, "generate": WINDOWS_AT_ONCE}
    go.set()
    assert await transcribing == words + "\n"
    assert {call.generation.sampling.temperature for call in worker.seen["generate"]} == {0}
    await until(lambda: not worker.open.total())
