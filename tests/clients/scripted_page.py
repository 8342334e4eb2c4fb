"""The real gateway and its page, before a scripted worker that sees, hears and speaks, over a link that can fail."""

import asyncio
from contextlib import asynccontextmanager, suppress
from unittest.mock import patch
from urllib.parse import urlsplit

import msgspec
import numpy as np
from aiohttp import web
from playwright.async_api import expect

from quartet_server.contract.report import ModelReport, WorkerReport
from quartet_server.contract.settings import GatewayModel
from quartet_server.gateway.routing import discovery
from quartet_server.wire import messages as wire
from quartet_server.wire.frames import frame
from tests.unit.gateway.agents.scripted_agent import TEMPLATE, Agent
from tests.unit.gateway.scripted import TOKENIZER, Worker, gateway_before

HEARD = "What is in this picture?"
VOICE_RATE = 24000
MODELS = [
    GatewayModel(name="speech"),
    GatewayModel(name="org/chat", transcribe_with="speech", speak_with="voice"),
    GatewayModel(name="text"),
    GatewayModel(name="voice"),
]


class Assistant(Agent):
    """Gives its answers in turn. It hears `heard` in any recording, and reads each sentence as a tone.

    `reported` replaces fields of the pod's report.
    """

    def __init__(self, *answers, context=200_000, sentence_seconds=0.1):
        super().__init__(*answers or ["A cat."], context=context)
        self.heard = HEARD
        self.sentence_seconds = sentence_seconds
        self.reported = {}
        voice = wire.SpeechCard(VOICE_RATE, {"only": wire.Voice()})
        self.cards["voice"] = wire.Card("f", "speak", 100, TOKENIZER.to_str(), speech=voice)
        self.cards["text"] = wire.Card("f", "chat", context, TOKENIZER.to_str(), TEMPLATE)
        self.models = {name: ModelReport(state="ready", fingerprint="f") for name in self.cards}

    @property
    def generations(self):
        return [generation for generation in super().generations if generation.model != "speech"]

    @property
    def recordings(self):
        return [request.data for request in self.seen["encode"] if request.kind == "audio"]

    def pause_at(self, moment):
        """Makes the worker wait at a moment, until the returned event is set."""
        self.cues[moment] = asyncio.Event()
        return self.cues[moment]

    async def _report(self, request):
        response = await super()._report(request)
        report = WorkerReport.model_validate_json(response.text).model_copy(update=self.reported)
        return web.Response(text=report.model_dump_json(), status=response.status)

    async def _call(self, request):
        if request.match_info["route"] != "read":
            return await super()._call(request)
        self.seen["read"].append(msgspec.msgpack.decode(await request.read(), type=wire.Read))
        tone = 0.1 * np.sin(np.arange(int(self.sentence_seconds * VOICE_RATE)) / 10)
        return web.Response(body=frame(wire.Tokens([], "stop", sound=tone.astype("<f4").tobytes())))

    def _encode(self, request):
        media = wire.MediaRef(self.heard, 1)
        if request.kind == "image":
            media = wire.MediaRef("photo", 1, TOKENIZER.token_to_id("<image>"))
        yield f"{request.kind} prepared", wire.Prepared([media], "<image>", seconds=1.5)
        yield f"{request.kind} encoded", wire.Encoded()

    def _generate(self, request):
        """A transcript's moments have names of their own, so that a cue such as "token 1" is the answer's."""
        if request.generation.model != "speech":
            return super()._generate(request)
        return ((f"heard {moment}", reply) for moment, reply in Worker._generate(self, request))


class Link:
    """The network between the browser and the gateway."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.url = None
        self._is_cut = False
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._writers = set()

    def cut(self):
        """Ends every connection, and each new one at once, as a server that has stopped does."""
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()

    def freeze(self):
        """Takes connections but passes nothing on, as a process that is suspended does."""
        self._flowing.clear()

    def restore(self):
        self._is_cut = False
        self._flowing.set()

    @asynccontextmanager
    async def serving(self):
        async with await asyncio.start_server(self._connect, "127.0.0.1", 0) as server:
            self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            try:
                yield self
            finally:
                self.restore()
                self.cut()

    async def _connect(self, from_browser, to_browser):
        from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", urlsplit(self.gateway.url).port)
        self._writers |= {to_browser, to_gateway}
        if self._is_cut:
            self.cut()
        await asyncio.gather(self._pass_on(from_browser, to_gateway), self._pass_on(from_gateway, to_browser))

    async def _pass_on(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        writer.close()


@asynccontextmanager
async def visiting(page, *workers, models=MODELS, **fields):
    """Opens the page of a gateway that has these fields in its settings, and yields the link to it."""
    with (
        patch.object(discovery, "REPORT_INTERVAL", 0.1),
        patch("quartet_server.wire.client.can_join", lambda *_: False),
    ):
        async with gateway_before(*workers, models=models, **fields) as gateway, Link(gateway).serving() as link:
            if "api_key_folder" in fields:
                await page.goto(link.url)
            else:
                for known in ('"speak"', '"transcribe"', '"transcribe_with"'):  # or the page would have to ask again
                    await gateway.shows("/v1/models", known)
                await page.goto(link.url)
                await is_ready(page)
            yield link


async def is_ready(page):
    """Waits until the page knows what each model does, and has chosen the one that hears."""
    await expect(page.locator("#model option[value=text]")).to_have_text("text")
    await expect(page.locator("#model option[value=speech], #model option[value=voice]")).to_have_count(0)
    await expect(page.locator("#model")).to_have_value("org/chat")
    await expect(page.locator("#record")).to_be_enabled()
