"""Holds a spoken conversation through one client, with its default settings.

The user says `turn-N.pcm` of the working folder at its own pace, and speaks over the second answer. What the client
plays after each turn is saved as `heard-N.pcm`, and the arguments that the tool got are printed as JSON.
"""

import asyncio
import base64
import json
import os
import sys
import time
from pathlib import Path

MODEL = os.environ["MODEL"]
BASE_URL = os.environ["OPENAI_BASE_URL"]
RATE = 24_000
FRAME_SECONDS = 0.02
FRAME_BYTES = 960
DESCRIPTION = "Gets the current weather in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
cities = []


def get_weather(city):
    cities.append(city)
    return "Sunny, 23 degrees."


class User:
    """Has a microphone and a loudspeaker. The file `answering` is there while the server has more to say."""

    def __init__(self):
        self._turns = [Path(f"turn-{turn}.pcm").read_bytes() for turn in range(3)]
        self._unsaid = bytearray()
        self._heard = [bytearray()]
        self._heard_at = 0
        self._next_frame_at = None

    async def frame(self):
        self._next_frame_at = (self._next_frame_at or time.monotonic()) + FRAME_SECONDS
        await asyncio.sleep(self._next_frame_at - time.monotonic())
        frame = bytes(self._unsaid[:FRAME_BYTES])
        del self._unsaid[:FRAME_BYTES]
        return frame.ljust(FRAME_BYTES, b"\0")

    async def hear(self, sound):
        self._heard[-1] += sound
        self._heard_at = time.monotonic()
        await asyncio.sleep(len(sound) / 2 / RATE)

    async def converse(self):
        for turn, sound in enumerate(self._turns):
            self._unsaid += sound
            await self._until(lambda: not self._unsaid)
            self._heard.append(bytearray())
            if turn == 1:
                await self._until(lambda: len(self._heard[-1]) > 2 * 2 * RATE)
            else:
                await self.hear_out()

    def save_answers(self):
        for turn, sound in enumerate(self._heard[1:]):
            Path(f"heard-{turn}.pcm").write_bytes(sound)

    async def hear_out(self):
        await self._until(
            lambda: self._heard[-1] and not Path("answering").exists() and time.monotonic() > self._heard_at + 1
        )

    @staticmethod
    async def _until(check):
        async with asyncio.timeout(120):
            while not check():  # noqa: ASYNC110
                await asyncio.sleep(FRAME_SECONDS)


class Playback:
    """Plays sound that arrives faster than it plays."""

    def __init__(self, user, on_end=lambda: None):
        self.seconds = 0
        self._frames = asyncio.Queue()
        self.task = asyncio.create_task(self._play(user, on_end))

    def add(self, sound):
        for start in range(0, len(sound), FRAME_BYTES):
            self._frames.put_nowait(sound[start : start + FRAME_BYTES])

    def end(self):
        self._frames.put_nowait(None)

    async def _play(self, user, on_end):
        while frame := await self._frames.get():
            await user.hear(frame)
            self.seconds += len(frame) / 2 / RATE
        on_end()


async def openai(user):
    from openai import AsyncOpenAI

    async def send_sound():
        while True:
            await call.input_audio_buffer.append(audio=base64.b64encode(await user.frame()).decode())

    async def follow():
        playback = item_id = None
        async for event in call:
            if event.type == "response.content_part.added":
                playback, item_id = Playback(user), event.item_id
            elif event.type == "response.output_audio.delta":
                playback.add(base64.b64decode(event.delta))
            elif event.type == "response.output_audio.done":
                playback.end()
            elif event.type == "input_audio_buffer.speech_started" and playback and playback.task.cancel():
                heard_ms = int(1000 * playback.seconds)
                await call.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=heard_ms)
            elif event.type == "response.done" and event.response.output:
                item = event.response.output[-1]
                if item.type == "function_call":
                    output = get_weather(**json.loads(item.arguments))
                    result = {"type": "function_call_output", "call_id": item.call_id, "output": output}
                    await call.conversation.item.create(item=result)
                    await call.response.create()

    async with AsyncOpenAI().realtime.connect(model=MODEL) as call, asyncio.TaskGroup() as group:
        tool = {"type": "function", "name": "get_weather", "description": DESCRIPTION, "parameters": PARAMETERS}
        await call.session.update(session={"type": "realtime", "tools": [tool]})
        tasks = [group.create_task(send_sound()), group.create_task(follow())]
        await user.converse()
        for task in tasks:
            task.cancel()


async def pipecat(user):
    from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
    from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
    from pipecat.frames.frames import InputAudioRawFrame, LLMRunFrame
    from pipecat.pipeline.pipeline import Pipeline
    from pipecat.pipeline.worker import PipelineWorker
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
    from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
    from pipecat.transports.base_input import BaseInputTransport
    from pipecat.transports.base_output import BaseOutputTransport
    from pipecat.transports.base_transport import TransportParams
    from pipecat.workers.runner import WorkerRunner

    started = asyncio.Event()

    class Microphone(BaseInputTransport):
        async def start(self, frame):
            await super().start(frame)
            await self.set_transport_ready(frame)
            self.create_task(self._listen())

        async def _listen(self):
            while True:
                await self.push_audio_frame(InputAudioRawFrame(await user.frame(), RATE, 1))

    class Loudspeaker(BaseOutputTransport):
        async def start(self, frame):
            await super().start(frame)
            await self.set_transport_ready(frame)
            started.set()

        async def write_audio_frame(self, frame):
            await user.hear(frame.audio)
            return True

    async def on_call(call):
        await call.result_callback(get_weather(**call.arguments))

    model = OpenAIRealtimeLLMService(
        api_key=os.environ["OPENAI_API_KEY"],
        base_url=f"ws{BASE_URL.removeprefix('http')}/realtime",
        settings=OpenAIRealtimeLLMService.Settings(model=MODEL),
    )
    model.register_function("get_weather", on_call)
    tool = FunctionSchema("get_weather", DESCRIPTION, PARAMETERS["properties"], PARAMETERS["required"])
    history = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "Hello."}], ToolsSchema([tool])))
    sound = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    worker = PipelineWorker(
        Pipeline([Microphone(sound), history.user(), model, Loudspeaker(sound), history.assistant()])
    )
    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await started.wait()
    await worker.queue_frames([LLMRunFrame()])  # Pipecat sends its tools with a first response, which is a greeting
    await user.hear_out()
    await user.converse()
    await runner.cancel()
    await running


async def livekit(user):
    import aiohttp
    from livekit import rtc
    from livekit.agents import Agent, AgentSession, function_tool
    from livekit.agents.voice import io
    from livekit.plugins.openai.realtime import RealtimeModel

    class Microphone(io.AudioInput):
        async def __anext__(self):
            return rtc.AudioFrame(await user.frame(), RATE, 1, FRAME_BYTES // 2)

    class Loudspeaker(io.AudioOutput):
        playback = None

        async def capture_frame(self, frame):
            await super().capture_frame(frame)
            if self.playback is None:
                self.playback = Playback(user, self._finish)
                self.on_playback_started(created_at=time.time())
            self.playback.add(bytes(frame.data))

        def flush(self):
            super().flush()
            if self.playback:
                self.playback.end()

        def clear_buffer(self):
            if self.playback:
                self.playback.task.cancel()
                self._finish(interrupted=True)

        def _finish(self, interrupted=False):
            seconds, self.playback = self.playback.seconds, None
            self.on_playback_finished(playback_position=seconds, interrupted=interrupted)

    @function_tool(name="get_weather", description=DESCRIPTION)
    async def tool(city: str) -> str:
        return get_weather(city)

    async with aiohttp.ClientSession() as http:
        session = AgentSession(llm=RealtimeModel(model=MODEL, http_session=http))
        session.input.audio = Microphone(label="microphone")
        capabilities = io.AudioOutputCapabilities(pause=False)
        session.output.audio = Loudspeaker(label="loudspeaker", capabilities=capabilities, sample_rate=RATE)
        await session.start(Agent(instructions="", tools=[tool]))
        await user.converse()
        await session.aclose()


user = User()
asyncio.run(globals()[sys.argv[1]](user))
user.save_answers()
print(json.dumps(cities))
