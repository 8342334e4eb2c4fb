"""A client of the Realtime route, and a scripted worker that hears, answers and speaks.

Here a tone stands for speech, and the detector goes by loudness. tests/integration/test_realtime.py has the real one.
"""

import base64
import io
import json
import wave
from contextlib import asynccontextmanager

import numpy as np
import openai.types.realtime
from pydantic import TypeAdapter

from quartet_server.contract.report import ModelReport
from quartet_server.contract.settings import GatewayModel
from quartet_server.media.voice_activity import FRAME_SAMPLES
from quartet_server.wire import messages as wire
from tests.unit.gateway.agents.scripted_agent import MODEL, Agent
from tests.unit.gateway.scripted import Worker, gateway_before

RATE = 24_000
SPOKEN_MS_PER_CHARACTER = 100
MODELS = [
    GatewayModel(name=MODEL, transcribe_with="speech", speak_with="voice"),
    GatewayModel(name="speech"),
    GatewayModel(name="voice"),
]
WORDS = {1000: "cat", 2000: "mat", 3000: "", 4000: "dog"}
"""What a tone says, by its pitch."""

_SERVER_EVENTS = TypeAdapter(openai.types.realtime.RealtimeServerEvent)


def tone(word, seconds=0.4, rate=RATE):
    pitch = next(pitch for pitch in WORDS if WORDS[pitch] == word)
    return (8000 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype("<i2").tobytes()


def silence(seconds):
    return bytes(2 * int(seconds * RATE))


def words_in(recording):
    with wave.open(io.BytesIO(recording)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    blocks = samples[: len(samples) // 800 * 800].reshape(-1, 800)
    pitches = [round(20 * np.abs(np.fft.rfft(block)).argmax(), -3) for block in blocks if block.std() > 4000]
    return " ".join(WORDS[pitch] for pitch in dict.fromkeys(pitches))


class LoudnessDetector:
    def __init__(self):
        self._held = np.empty(0, np.float32)

    def push(self, samples):
        samples = np.concatenate([self._held, samples])
        whole = len(samples) // FRAME_SAMPLES * FRAME_SAMPLES
        self._held = samples[whole:]
        return (samples[:whole].reshape(-1, FRAME_SAMPLES).std(axis=1) > 0.05).astype(float).tolist()


class Talker(Agent):
    """Its voice takes as long as the text is, and its transcripts are the words of the tones."""

    def __init__(self, *answers, **options):
        super().__init__(*answers, **options)
        self.models["voice"] = ModelReport(state="ready", fingerprint="f")
        self.cards["voice"] = wire.Card("f", "speak", 1000, "", speech=wire.SpeechCard(RATE, {"amy": wire.Voice()}))

    @property
    def generations(self):
        return [generation for generation in super().generations if generation.model == MODEL]

    @property
    def spoken(self):
        return [request.text for request in self.seen["read"]]

    def _encode(self, request):
        if request.kind != "audio":
            yield from super()._encode(request)
            return
        words = words_in(request.data)
        media = [wire.MediaRef(words, 1)] if words else []
        yield "audio prepared", wire.Prepared(media, seconds=len(request.data) / 32000, spans=[(0, 1)] * len(media))
        yield "audio encoded", wire.Encoded()

    def _generate(self, request):
        if request.generation.model == MODEL:
            yield from super()._generate(request)
        else:
            yield from ((f"transcript {moment}", reply) for moment, reply in Worker._generate(self, request))

    def _read(self, request):
        samples = len(request.text) * SPOKEN_MS_PER_CHARACTER * RATE // 1000
        yield f"read {len(self.seen['read'])}", wire.Tokens([], sound=np.full(samples, 0.25, "<f4").tobytes())


class Call:
    """Checks every event against the `openai` package's types, and keeps them all in `events`."""

    def __init__(self, socket):
        self.socket = socket
        self.events = []

    async def send(self, kind, **fields):
        await self.socket.send_json({"type": kind, **fields})

    async def play(self, *sounds, piece=960):
        sound = b"".join(sounds)
        for start in range(0, len(sound), piece):
            await self.send("input_audio_buffer.append", audio=base64.b64encode(sound[start : start + piece]).decode())

    async def until(self, kind):
        """Returns the next event of this type. An error that comes first is a failure."""
        while True:
            message = await self.socket.receive(timeout=30)
            assert isinstance(message.data, str), message
            event = json.loads(message.data)
            if event["type"] != "response.reasoning_text.delta":
                _SERVER_EVENTS.validate_python(event)
            self.events.append(event)
            if event["type"] == kind:
                return event
            assert event["type"] != "error", event

    async def update(self, **session):
        await self.send("session.update", session=session)
        return (await self.until("session.updated"))["session"]

    async def write(self, text, **item):
        content = [{"type": "input_text", "text": text}]
        await self.send(
            "conversation.item.create", item={"type": "message", "role": "user", "content": content, **item}
        )

    async def response(self):
        return (await self.until("response.done"))["response"]

    async def ask(self, text, **response):
        await self.write(text)
        await self.send("response.create", response=response)
        return await self.response()

    async def settle(self):
        """Returns once the gateway has acted on all that was sent."""
        await self.update()

    async def closing(self):
        """Returns the close code and the reason, after reading any events that are left."""
        while isinstance((message := await self.socket.receive(timeout=30)).data, str):
            self.events.append(json.loads(message.data))
        return message.data, message.extra

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def sound(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.of_type("response.output_audio.delta"))


@asynccontextmanager
async def connect(gateway, query=f"model={MODEL}", **options):
    async with gateway.http.ws_connect(f"/v1/realtime?{query}", **options) as socket:
        call = Call(socket)
        await call.until("session.created")
        yield call


@asynccontextmanager
async def talking_gateway(*workers, **fields):
    async with gateway_before(*workers, **{"models": MODELS} | fields) as gateway:
        await gateway.shows("/readyz", '"ok"')
        yield gateway


@asynccontextmanager
async def calling(worker, query=f"model={MODEL}", **fields):
    async with talking_gateway(worker, **fields) as gateway:
        await gateway.shows("/v1/models/speech", "transcribe")
        async with connect(gateway, query) as call:
            call.gateway = gateway
            yield call


def said(response):
    part = response["output"][0]["content"][0]
    return part.get("transcript", part.get("text"))
