"""What a speaker asks of an audio pod."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

from quartet_server.gateway.pipelines.speech import Speaker, SpeechUsage
from quartet_server.wire.messages import Tokens


def test_only_a_speechs_first_sentence_can_be_turned_away_by_a_full_queue():
    card = SimpleNamespace(talker=None, rate=16_000, voices={"voice": None})
    model = MagicMock(card=SimpleNamespace(fingerprint="f", speech=card))
    dispatcher = MagicMock(read=AsyncMock(return_value=Tokens([], "stop", sound=bytes(400))))
    dispatcher.catalog.model = AsyncMock(return_value=model)
    speaker = Speaker(dispatcher, MagicMock(), model, card, "voice")

    async def sentences():
        for text in ("One.", "Two.", "Three."):
            yield text

    async def speak():
        return [part async for part in speaker.say(sentences(), "pcm", 0, SpeechUsage())]

    asyncio.run(speak())
    requests = [call.args[1] for call in dispatcher.read.await_args_list]
    assert [request.resumed for request in requests] == [False, True, True]
