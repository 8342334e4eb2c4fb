"""Voice frameworks, with their default settings and trained weights. `make test-voice` installs them in build/voice."""

import asyncio
import contextlib
import json
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.clients.outside import greedy_granite, run_client
from tests.support.deployment import PIPER, WHISPER, serve
from tests.support.live_speech import speech, transcript

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
TALK = [HERE.parents[2] / "build/voice/venv/bin/python", HERE / "talk.py"]
TURNS = ("What is the weather in Paris?", "Tell me a long story about a dragon.", "What is the capital of Italy?")


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    chat = greedy_granite(tmp_path_factory.mktemp("checkpoint")) | {"transcribeWith": "whisper", "speakWith": "voice"}
    models = [chat, {"name": "whisper", "uri": f"hf://{WHISPER}"}, {"name": "voice", "uri": f"hf://{PIPER}"}]
    with serve(tmp_path_factory.mktemp("voice"), {"models": models, "audio": {}, "decode": {}}) as pods:
        yield pods


class Tap:
    """Stands between a client and the gateway. When the client leaves, it asks for the items that the session holds."""

    def __init__(self, url, answering):
        self.events = []
        self.relay = None
        self._url = url
        self._answering = answering

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    async def accept(self, request):
        client = web.WebSocketResponse()
        await client.prepare(request)
        self.relay = asyncio.create_task(self._relay(client, request.path_qs))
        await asyncio.shield(self.relay)
        return client

    async def _relay(self, client, path):
        async with aiohttp.ClientSession() as http, http.ws_connect(self._url + path) as gateway:
            downward = asyncio.create_task(self._pass_down(gateway, client))
            async for message in client:
                await gateway.send_str(message.data)
            downward.cancel()
            await asyncio.wait([downward])
            return [await _retrieve(gateway, added) for added in self.of_type("conversation.item.added")]

    async def _pass_down(self, gateway, client):
        async for message in gateway:
            event = json.loads(message.data)
            self.events.append(event)
            if event["type"] == "response.created":
                self._answering.touch()
            elif event["type"] == "response.done" and _last_output(event).get("type") != "function_call":
                self._answering.unlink()
            with contextlib.suppress(ConnectionError):
                await client.send_str(message.data)


def _last_output(done):
    return (done["response"]["output"] or [{}])[-1]


async def _retrieve(gateway, added):
    await gateway.send_json({"type": "conversation.item.retrieve", "item_id": added["item"]["id"]})
    while (event := await gateway.receive_json())["type"] != "conversation.item.retrieved":
        assert event["type"] != "error", event
    return event["item"]


@pytest.mark.parametrize("client", ["openai", "pipecat", "livekit"])
async def test_three_spoken_turns_with_a_call_and_an_interruption(pods, client, tmp_path):
    for number, text in enumerate(TURNS):
        (tmp_path / f"turn-{number}.pcm").write_bytes(speech(text))
    tap = Tap(pods.url, tmp_path / "answering")
    app = web.Application()
    app.router.add_get("/v1/realtime", tap.accept)
    async with TestServer(app) as server:
        cities = json.loads(await run_client([*TALK, client], f"http://127.0.0.1:{server.port}", "granite", tmp_path))
        items = await tap.relay

    # LiveKit cancels a response that the interruption has already cancelled, and expects this.
    assert {event["error"]["code"] for event in tap.of_type("error")} <= {"response_cancel_not_active"}
    assert cities == ["Paris"]
    weather, _, capital = (transcript(pods, (tmp_path / f"heard-{n}.pcm").read_bytes()) for n in range(3))
    assert "23" in weather
    assert "Rome" in capital

    asked, story, asked_next, _ = (item["content"][0]["transcript"] for item in items[-4:])
    assert (asked, asked_next) == TURNS[1:]
    (cut,) = tap.of_type("conversation.item.truncated")
    deltas = tap.of_type("response.output_audio_transcript.delta")
    sent = "".join(delta["delta"] for delta in deltas if delta["item_id"] == cut["item_id"])
    assert sent.startswith(story)
    assert 3 <= len(story.split()) < len(sent.split())
