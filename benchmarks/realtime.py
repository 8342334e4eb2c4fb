"""Measures the wait from the end of a turn's pause to the answer's first sound, on /v1/realtime and with REST calls.

The REST client transcribes the turn, streams a chat until its first sentence is whole, and asks for that sentence's
sound. It is told for nothing when the pause has ended. Both hold the same conversations, at the pace of speech.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import re
import statistics
import time
import wave

import aiohttp
import numpy as np
import psutil
from processor_time import spread
from servers import LAYOUTS, TEXT_MODEL, Running, quartet

MODELS = (
    {"name": "chat", "uri": f"hf://{TEXT_MODEL}", "transcribeWith": "whisper", "speakWith": "voice"},
    {"name": "whisper", "uri": "hf://openai/whisper-tiny"},
    {"name": "voice", "uri": "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium"},
)
INSTRUCTIONS = "You are a voice assistant. Answer briefly."
COUNTRIES = ("France", "Japan", "Brazil", "Canada", "Egypt", "India", "Spain", "Norway")
QUESTIONS = ("What is the capital of {}?", "What do people eat in {}?", "When should I visit {}?")
ANSWER_TOKENS = 40
RATE = 24_000
FRAME_SECONDS = 0.02
FRAME_BYTES = 960
PAUSE_SECONDS = 0.5
SPEECH_LEVEL = 300
SENTENCE_END = re.compile(r"[.!?](\s|$)")
IDLE_SESSIONS = 100


async def sound_of(http: aiohttp.ClientSession, text: str) -> bytes:
    """Returns Piper's reading of a text, without the silence at its end."""
    async with http.post("/v1/audio/speech", json=speech_request(text)) as response:
        samples = np.frombuffer(await response.read(), "<i2")
    return samples[: np.flatnonzero(np.abs(samples) > SPEECH_LEVEL)[-1]].tobytes()


def speech_request(text: str) -> dict[str, str]:
    return {"model": "voice", "input": text, "voice": "alloy", "response_format": "pcm"}


async def listen(answered_at: float, sound_bytes: int) -> None:
    await asyncio.sleep(answered_at + sound_bytes / 2 / RATE - time.perf_counter())


async def over_realtime(http: aiohttp.ClientSession, turns: list[bytes], waits: list[float]) -> None:
    unsaid = bytearray()
    said_at = 0.0

    async def send_sound() -> None:
        nonlocal said_at
        due = time.perf_counter()
        while True:
            due += FRAME_SECONDS
            await asyncio.sleep(due - time.perf_counter())
            frame = bytes(unsaid[:FRAME_BYTES])
            del unsaid[:FRAME_BYTES]
            said_at = due if frame else said_at
            audio = base64.b64encode(frame.ljust(FRAME_BYTES, b"\0")).decode()
            await socket.send_json({"type": "input_audio_buffer.append", "audio": audio})

    async with http.ws_connect("/v1/realtime?model=chat") as socket:
        session = {"instructions": INSTRUCTIONS, "temperature": 0, "max_output_tokens": ANSWER_TOKENS}
        await socket.send_json({"type": "session.update", "session": session})
        microphone = asyncio.create_task(send_sound())
        for turn in turns:
            unsaid += turn
            answered_at, sound_bytes = 0.0, 0
            while (event := await socket.receive_json())["type"] != "response.done":
                assert event["type"] != "error", event
                if event["type"] == "response.output_audio.delta":
                    answered_at = answered_at or time.perf_counter()
                    sound_bytes += len(base64.b64decode(event["delta"]))
            assert sound_bytes, event
            waits.append(answered_at - said_at - PAUSE_SECONDS)
            await listen(answered_at, sound_bytes)
        microphone.cancel()


async def over_rest(http: aiohttp.ClientSession, turns: list[bytes], waits: list[float]) -> None:
    async def read_aloud(text: str) -> tuple[float, int]:
        async with http.post("/v1/audio/speech", json=speech_request(text)) as response:
            first = await response.content.readany()
            return time.perf_counter(), len(first + await response.read())

    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for turn in turns:
        await asyncio.sleep(len(turn) / 2 / RATE + PAUSE_SECONDS)
        started = time.perf_counter()
        form = aiohttp.FormData({"model": "whisper"})
        form.add_field("file", as_wav(turn), filename="turn.wav")
        async with http.post("/v1/audio/transcriptions", data=form) as response:
            messages.append({"role": "user", "content": (await response.json())["text"]})

        answer, first_sentence, reading = "", "", None
        chat = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS, "stream": True}
        async with http.post("/v1/chat/completions", json=chat) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer += json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"].get("content") or ""
                if reading is None and SENTENCE_END.search(answer):
                    first_sentence = answer
                    reading = asyncio.create_task(read_aloud(answer))
        answered_at, sound_bytes = await (reading or read_aloud(answer))
        waits.append(answered_at - started)
        if reading and (rest := answer.removeprefix(first_sentence).strip()):
            sound_bytes += (await read_aloud(rest))[1]
        messages.append({"role": "assistant", "content": answer})
        await listen(answered_at, sound_bytes)


def as_wav(sound: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(sound)
    return file.getvalue()


async def measure(url: str, way: str, countries: list[str]) -> list[float]:
    """Holds one conversation about each country, all at once, and returns every turn's wait."""
    waits: list[float] = []
    converse = over_realtime if way == "realtime" else over_rest

    async def session(country: str, turns: list[bytes]) -> None:
        await asyncio.sleep(random.Random(country).uniform(0, 2 * (len(countries) - 1)))
        await converse(http, turns, waits)

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        turns = [[await sound_of(http, question.format(country)) for question in QUESTIONS] for country in countries]
        await asyncio.gather(*map(session, countries, turns))
    return waits


async def idle_session_bytes(server: Running) -> float:
    """Each session has sent a second of silence, so that it has its decoder and its detector."""
    (gateway,) = (
        process for process in psutil.Process(server.pid).children() if "quartet_server.gateway" in process.cmdline()
    )
    before = gateway.memory_info().rss
    async with aiohttp.ClientSession(server.url) as http:
        sockets = [await http.ws_connect("/v1/realtime?model=chat") for _ in range(IDLE_SESSIONS)]
        for socket in sockets:
            await socket.send_json(
                {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(2 * RATE)).decode()}
            )
            await socket.send_json({"type": "session.update", "session": {}})
            while (await socket.receive_json())["type"] != "session.updated":
                pass
        return float(gateway.memory_info().rss - before) / IDLE_SESSIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layout", choices=LAYOUTS, default="split")
    arguments = parser.parse_args()
    waits: dict[tuple[int, str], list[float]] = {}
    idle = []
    for number in range(arguments.rounds):
        for way in ("realtime", "rest"):
            # A new server for each, so that neither finds the other's prompts in a cache.
            with quartet(LAYOUTS[arguments.layout], *MODELS) as server:
                asyncio.run(measure(server.url, way, ["Peru"]))
                countries = random.Random(number).sample(COUNTRIES, 5)
                for at_once in (countries[:1], countries[1:]):
                    waits.setdefault((len(at_once), way), []).extend(asyncio.run(measure(server.url, way, at_once)))
                if way == "realtime":
                    idle.append(asyncio.run(idle_session_bytes(server)) / 1e6)
    print("| Sessions | Realtime (s) | Three REST calls (s) | Ratio |\n|---|---|---|---|")
    for sessions in (1, 4):
        realtime, rest = waits[sessions, "realtime"], waits[sessions, "rest"]
        ratio = statistics.median(realtime) / statistics.median(rest)
        print(f"| {sessions} | {spread(realtime, 2)} | {spread(rest, 2)} | {ratio:.2f} |")
    print(f"An idle session: {spread(idle, 2)} MB")


if __name__ == "__main__":
    main()
