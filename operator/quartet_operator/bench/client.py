"""One timed request of each kind."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import aiohttp

from quartet_operator.bench import inputs
from quartet_operator.bench.workloads import Kind, Workload

EMBEDDED_AT_ONCE = 8
PCM_BYTES_A_SECOND = 48_000


class BenchError(Exception):
    pass


@dataclass
class Call:
    """Its times are from `time.perf_counter`."""

    start: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """Of each part of the answer."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    sound_seconds: float = 0.0
    error: str | None = None

    def note(self) -> None:
        self.arrivals.append(time.perf_counter())

    def count(self, usage: dict[str, int] | None) -> None:
        if usage:
            self.prompt_tokens, self.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)


Request = Callable[[Call], Awaitable[None]]


@dataclass
class Server:
    name: str
    url: str
    """Up to `/v1`."""
    model: str | None = None
    audio: bytes = b""
    template_tokens: int = 0
    """What a chat's prompt has besides its words."""

    @classmethod
    def at(cls, url: str, model: str | None = None, audio: bytes = b"") -> "Server":
        whole = url if "://" in url else f"http://{url}"
        return cls(url, whole.rstrip("/").removesuffix("/v1") + "/v1", model, audio)


class Client:
    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self._session = session
        self.server = server

    async def choose_model(self, workload: Workload) -> None:
        """The first that can do it, as far as the server says."""
        if self.server.model is None:
            async with self._session.get(f"{self.server.url}/models") as response:
                models = [it for it in (await _body(response))["data"] if _suits(it, workload)]
            if not models:
                raise BenchError("it lists no model for this workload. Name one with --model")
            self.server.model = models[0]["id"]

    def request(self, workload: Workload, random: Random) -> Request:
        """Its inputs are made now, so that making them is not timed."""
        images = [
            {"url": inputs.data_url("image/jpeg", inputs.image(random)), "detail": "low"}
            for _ in range(workload.images)
        ]
        match workload.kind:
            case "chat":
                text = inputs.words(random, workload.prompt_tokens - self.server.template_tokens)
                parts = [*({"type": "image_url", "image_url": it} for it in images), {"type": "text", "text": text}]
                return partial(self._chat, parts if images else text, workload.output_tokens)
            case "transcribe":
                return partial(self._transcribe, inputs.recording(random, self.server.audio))
            case "speak":
                return partial(self._speak, inputs.sentences(random))
            case "embed":
                texts = [inputs.words(random, workload.prompt_tokens) for _ in range(EMBEDDED_AT_ONCE)]
                return partial(self._whole, "embeddings", {"input": texts, "encoding_format": "base64"})
            case "visual":
                return partial(
                    self._whole, "encode", {"content": [{"type": "image_url", "image_url": it} for it in images]}
                )
            case "audio":
                url = inputs.data_url("audio/wav", inputs.recording(random, self.server.audio))
                return partial(self._whole, "encode", {"content": [{"type": "audio_url", "audio_url": {"url": url}}]})

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._session.post(f"{self.server.url}/{route}", json={"model": self.server.model, **body})

    async def _chat(self, content: object, tokens: int, call: Call) -> None:
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        finished = False
        async with self._post("chat/completions", body) as response:
            await _check(response)
            async for line in response.content:
                if line.startswith(b"data:") and b"{" in line:
                    if (chunk := json.loads(line.removeprefix(b"data:"))).get("error"):
                        raise BenchError(_message(chunk))
                    call.count(chunk.get("usage"))
                    for choice in chunk["choices"]:
                        finished |= bool(choice.get("finish_reason"))
                        delta = choice.get("delta", {})
                        if delta.get("content") or delta.get("reasoning_content") or (finished and not call.arrivals):
                            call.note()
        if not finished:
            raise BenchError("a stream ended before its answer did")
        call.output_tokens = call.output_tokens or len(call.arrivals)

    async def _transcribe(self, file: bytes, call: Call) -> None:
        form = aiohttp.FormData({"model": self.server.model, "temperature": "0"})
        form.add_field("file", file, filename="speech.wav")
        async with self._session.post(f"{self.server.url}/audio/transcriptions", data=form) as response:
            if not (await _body(response))["text"].strip():
                raise BenchError("the transcript is empty")
        call.note()

    async def _speak(self, text: str, call: Call) -> None:
        async with self._post("audio/speech", {"input": text, "voice": "alloy", "response_format": "pcm"}) as response:
            await _check(response)
            async for chunk in response.content.iter_any():
                call.note()
                call.sound_seconds += len(chunk) / PCM_BYTES_A_SECOND
        if not call.arrivals:
            raise BenchError("the speech is empty")

    async def _whole(self, route: str, body: dict[str, Any], call: Call) -> None:
        async with self._post(route, body) as response:
            call.count((await _body(response)).get("usage"))
        call.note()


def _suits(model: dict[str, Any], workload: Workload) -> bool:
    tasks: dict[Kind, str] = {"visual": "chat", "audio": "transcribe"}
    sees = not workload.images or "image" in model.get("input_modalities", ["image"])
    return sees and model.get("task") in (None, tasks.get(workload.kind, workload.kind))


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        try:
            cause = _message(await response.json(content_type=None))
        except (ValueError, TypeError, KeyError):
            cause = response.reason or ""
        raise BenchError(f"HTTP {response.status}: {cause}")


async def _body(response: aiohttp.ClientResponse) -> Any:
    await _check(response)
    return await response.json(content_type=None)


def _message(body: Any) -> str:
    return str(body["error"]["message"] if isinstance(body["error"], dict) else body["error"])
