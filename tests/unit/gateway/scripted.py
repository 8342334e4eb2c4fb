"""The real gateway over loopback, before workers that speak the protocol and fail or stall on cue."""

import asyncio
import socket
import struct
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import aiohttp
import msgspec
import openai
from aiohttp import web

from quartet_server.contract.report import FEATURES, REPORT_PATH, WIRE_VERSION, ModelReport, WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import GatewayModel, GatewaySettings
from quartet_server.gateway.app import start
from quartet_server.runtime.connections import HttpServer
from quartet_server.wire import messages as wire
from quartet_server.wire.frames import frame
from tests.unit.gateway.tokenizers_for_tests import byte_level

TOKENIZER = byte_level()
ANSWER = "the cat sat 日本語 on the mat"
END = TOKENIZER.token_to_id("<|end|>")
TEMPLATE = "{% for part in messages[-1].content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
TRANSCRIPTION = wire.TranscriptionCard(TOKENIZER.token_to_id("<|start|>"), None, {})
CARDS = {
    "org/chat": wire.Card("f", "chat", 100, TOKENIZER.to_str(), TEMPLATE, image_token="<image>"),
    "speech": wire.Card("f", "transcribe", 100, TOKENIZER.to_str(), transcription=TRANSCRIPTION),
}
MODELS = [GatewayModel(name="org/chat", image_detail="low", transcribe_with="speech"), GatewayModel(name="speech")]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (the conditions are on plain state, which has no events)
            await asyncio.sleep(0.005)


class Worker:
    """A pod that runs the given stages, or all of them.

    `cues` maps a moment, such as "token 3" or "image encoded", to what happens at it: an event to wait for, a frame to
    send instead, or "die". `reached` counts the moments. `seen` has each route's requests, and `open` its open calls.
    """

    def __init__(self, *stages):
        self.stages = list(stages or Role)
        self.models = {name: ModelReport(state="ready", fingerprint="f") for name in CARDS}
        self.cards = dict(CARDS)
        self.answer = TOKENIZER.encode(ANSWER).ids
        self.cues = {}
        self.reached = Counter()
        self.seen = defaultdict(list)
        self.open = Counter()
        self.request_ids = defaultdict(set)
        self.leases_at_generate = []
        """How many encode calls were open when each generation arrived."""
        self.alive = True
        self.draining = False
        self.wire = WIRE_VERSION
        self.features = list(FEATURES)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=0)
        app.router.add_get(REPORT_PATH, self._report)
        app.router.add_post("/v1/{route}", self._call)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self.listener).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _report(self, request):
        report = WorkerReport(
            pod=self.address,
            role=self.stages[-1],
            stages=self.stages,
            draining=self.draining,
            wire=self.wire,
            features=self.features,
            devices=[],
            models=self.models,
        )
        return web.Response(text=report.model_dump_json(), status=200 if self.alive else 500)

    async def _call(self, request):
        route = request.match_info["route"]
        kind = next(kind for kind in wire.Request.__args__ if request.path == kind.PATH)
        message = msgspec.msgpack.decode(await request.read(), type=kind)
        self.seen[route].append(message)
        self.request_ids[route].add(request.headers["x-request-id"])
        if route == "generate":
            self.leases_at_generate.append(self.open["encode"])
        self.open[route] += 1
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            for moment, reply in getattr(self, f"_{route}")(message):
                self.reached[moment] += 1
                cue = self.cues.get(moment)
                if isinstance(cue, asyncio.Event):
                    await cue.wait()
                elif cue == "die":
                    self.alive = False
                    request.transport.close()
                    return response
                await response.write(frame(cue if isinstance(cue, wire.Failure | wire.Paused) else reply))
            await asyncio.Event().wait()  # only the caller ends a call, so one that it forgets stays in `open`
        finally:
            self.open[route] -= 1

    def _card(self, request):
        yield "card", self.cards[request.model]

    def _encode(self, request):
        """An image has a row for each byte. A recording has a window for each word, which says that word."""
        media = [wire.MediaRef(request.data.hex(), len(request.data), TOKENIZER.token_to_id("<image>"))]
        if request.kind == "audio":
            media = [wire.MediaRef(word, 1) for word in request.data.decode().split()]
        yield f"{request.kind} prepared", wire.Prepared(media, "<image>" * len(request.data), seconds=1.5)
        yield f"{request.kind} encoded", wire.Encoded()

    def _score(self, request):
        """An input's one number is its length."""
        yield "scores", wire.Scores([struct.pack("<f", len(ids)) for ids in request.ids])

    def _generate(self, request):
        generation = request.generation
        answer = TOKENIZER.encode(" " + generation.media[0].key).ids if generation.model == "speech" else self.answer
        ids = [*answer, END]
        done = len(generation.generated)
        assert generation.generated == ids[:done]
        for count, token in enumerate(ids[done : generation.max_tokens], done + 1):
            finish = None
            if token == END or token in generation.stop_tokens:
                finish = "stop"
            elif count == generation.max_tokens:
                finish = "length"
            logprobs = [] if generation.top_logprobs is None else [wire.Logprobs(-count, [(END, float("-inf"))])]
            of_prompt = _prompt_logprobs(generation) if count == 1 and generation.scores_prompt else b""
            yield f"token {count}", wire.Tokens([token], finish, logprobs=logprobs, prompt_logprobs=of_prompt)


def _prompt_logprobs(generation):
    """The prompt's tokens have -1, -2 and so on, and the likeliest in each place is the end token, at -0.5."""
    top = generation.prompt_logprobs
    rows = ((-place, *[-0.5] * top, *[END] * top) for place in range(1, len(generation.prompt)))
    return b"".join(struct.pack(f"<{1 + top}f{top}i", *row) for row in rows)


class Reply(NamedTuple):
    status: int
    text: str


class Gateway:
    """A running gateway, with an OpenAI client and a plain HTTP session for it."""

    def __init__(self, service, client, http):
        self.url = str(client.base_url).removesuffix("/v1/")
        self.service = service
        self.client = client
        self.http = http

    async def get(self, path):
        async with self.http.get(path) as response:
            return Reply(response.status, await response.text())

    async def shows(self, path, text):
        """Waits until the page at `path` holds the text."""
        async with asyncio.timeout(30):
            while text not in (await self.get(path)).text:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def sees(self, *workers):
        """Waits until the gateway has a report from each worker."""
        for worker in workers:
            await self.shows("/status", f'"pod":"{worker.address}"')


def settings_for(workers, models=MODELS, **fields):
    return GatewaySettings(models=models, workers={Role.DECODE: [worker.address for worker in workers]}, **fields)


@asynccontextmanager
async def gateway_before(*workers, **fields):
    """Runs the workers, and a gateway in front of them that has these fields in its settings."""
    settings = settings_for(workers, **fields)
    async with AsyncExitStack() as stack:
        for worker in workers:
            await stack.enter_async_context(worker.serving())
        service = await stack.enter_async_context(start(settings, "token"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = HttpServer(service.app, service.stall_seconds)
        serving = asyncio.create_task(server.serve([listener]))
        stack.push_async_callback(lambda: serving)
        stack.callback(setattr, server, "should_exit", True)
        client = await stack.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0))
        yield Gateway(service, client, await stack.enter_async_context(aiohttp.ClientSession(url)))
