"""Sends one request of each kind to an OpenAI-compatible server, and times its answer."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import aiohttp

from quartet_operator.bench import inputs
from quartet_operator.bench.workloads import RequestKind, Workload

TEXTS_PER_EMBEDDING_REQUEST = 8
PCM_BYTES_PER_SECOND = 48_000  # OpenAI's `pcm` format has 16-bit samples at 24 kHz

_TASK_OF_ENCODER: dict[RequestKind, str] = {"visual": "chat", "audio": "transcribe"}
"""The task of the models whose encoder each encoder-only workload measures."""


class BenchError(Exception):
    """A server's answer cannot be measured."""


@dataclass
class RequestTiming:
    """What was measured of one request. The times are from `time.perf_counter`."""

    start: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each chunk of the answer arrived. An answer that is not streamed is one chunk."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    audio_seconds: float = 0.0
    error: str | None = None

    @property
    def time_to_first_chunk(self) -> float:
        return self.arrivals[0] - self.start

    @property
    def end(self) -> float:
        """When the last chunk arrived, or the start if none did."""
        return self.arrivals[-1] if self.arrivals else self.start

    @property
    def latency(self) -> float:
        return self.end - self.start

    def record_arrival(self) -> None:
        self.arrivals.append(time.perf_counter())

    def record_usage(self, usage: dict[str, int] | None) -> None:
        if usage:
            self.prompt_tokens = usage.get("prompt_tokens", 0)
            self.output_tokens = usage.get("completion_tokens", 0)


PreparedRequest = Callable[[RequestTiming], Awaitable[None]]
"""Sends a request whose inputs are already made, and records its answer in the given timing."""


@dataclass
class Server:
    """A server to measure, and what is known of it."""

    name: str
    url: str
    """The base URL, which ends in `/v1`."""
    model: str | None = None
    """With None, the first model that suits the workload is used."""
    audio: bytes = b""
    """The recording that the transcribe and audio workloads send."""
    template_tokens: int = 0
    """The tokens that the chat template adds to a prompt."""

    @classmethod
    def at(cls, url: str, model: str | None = None, audio: bytes = b"") -> "Server":
        """The server at a URL as a user gives it, with or without its scheme and `/v1`."""
        with_scheme = url if "://" in url else f"http://{url}"
        return cls(url, with_scheme.rstrip("/").removesuffix("/v1") + "/v1", model, audio)


class Client:
    """Prepares the requests for one server."""

    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self._session = session
        self.server = server

    async def choose_model(self, workload: Workload) -> None:
        """Unless the user named a model, chooses the first that the server lists as able to do the workload."""
        if self.server.model is not None:
            return
        async with self._session.get(f"{self.server.url}/models") as response:
            listing = await _json_body(response)
        models = [model for model in listing["data"] if _suits(model, workload)]
        if not models:
            raise BenchError("it lists no model for this workload. Name one with --model")
        self.server.model = models[0]["id"]

    def prepare(self, workload: Workload, random: Random) -> PreparedRequest:
        """Makes the inputs of one request now, so that making them is not timed."""
        image_parts = [_image_part(random) for _ in range(workload.images)]
        match workload.kind:
            case "chat":
                text = inputs.words(random, workload.prompt_tokens - self.server.template_tokens)
                content = [*image_parts, {"type": "text", "text": text}] if image_parts else text
                return partial(self._chat, content, workload.output_tokens)
            case "transcribe":
                return partial(self._transcribe, inputs.recording(random, self.server.audio))
            case "speak":
                return partial(self._speak, inputs.sentences(random))
            case "embed":
                texts = [inputs.words(random, workload.prompt_tokens) for _ in range(TEXTS_PER_EMBEDDING_REQUEST)]
                return partial(self._unstreamed, "embeddings", {"input": texts, "encoding_format": "base64"})
            case "visual":
                return partial(self._unstreamed, "encode", {"content": image_parts})
            case "audio":
                url = inputs.data_url("audio/wav", inputs.recording(random, self.server.audio))
                audio_part = {"type": "audio_url", "audio_url": {"url": url}}
                return partial(self._unstreamed, "encode", {"content": [audio_part]})

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._session.post(f"{self.server.url}/{route}", json={"model": self.server.model, **body})

    async def _chat(self, content: object, max_tokens: int, timing: RequestTiming) -> None:
        body = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        finished = False
        async with self._post("chat/completions", body) as response:
            await _raise_for_status(response)
            async for line in response.content:
                if not line.startswith(b"data:") or b"{" not in line:  # a blank line, a comment or [DONE]
                    continue
                chunk = json.loads(line.removeprefix(b"data:"))
                if chunk.get("error"):
                    raise BenchError(_error_message(chunk))
                timing.record_usage(chunk.get("usage"))
                for choice in chunk["choices"]:
                    finished |= bool(choice.get("finish_reason"))
                    delta = choice.get("delta", {})
                    has_text = delta.get("content") or delta.get("reasoning_content")
                    if has_text or (finished and not timing.arrivals):  # an answer with no text arrives at its end
                        timing.record_arrival()
        if not finished:
            raise BenchError("a stream ended before its answer did")
        if not timing.output_tokens:  # the server gave no usage
            timing.output_tokens = len(timing.arrivals)

    async def _transcribe(self, file: bytes, timing: RequestTiming) -> None:
        form = aiohttp.FormData({"model": self.server.model, "temperature": "0"})
        form.add_field("file", file, filename="speech.wav")
        async with self._session.post(f"{self.server.url}/audio/transcriptions", data=form) as response:
            transcript = await _json_body(response)
        if not transcript["text"].strip():
            raise BenchError("the transcript is empty")
        timing.record_arrival()

    async def _speak(self, text: str, timing: RequestTiming) -> None:
        async with self._post("audio/speech", {"input": text, "voice": "alloy", "response_format": "pcm"}) as response:
            await _raise_for_status(response)
            async for chunk in response.content.iter_any():
                timing.record_arrival()
                timing.audio_seconds += len(chunk) / PCM_BYTES_PER_SECOND
        if not timing.arrivals:
            raise BenchError("the speech is empty")

    async def _unstreamed(self, route: str, body: dict[str, Any], timing: RequestTiming) -> None:
        async with self._post(route, body) as response:
            answer = await _json_body(response)
        timing.record_usage(answer.get("usage"))
        timing.record_arrival()


def _image_part(random: Random) -> dict[str, Any]:
    url = inputs.data_url("image/jpeg", inputs.image(random))
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def _suits(model: dict[str, Any], workload: Workload) -> bool:
    """Whether an entry of `/v1/models` can do the workload. A server that does not say is taken to be able."""
    if workload.images and "image" not in model.get("input_modalities", ["image"]):
        return False
    task = _TASK_OF_ENCODER.get(workload.kind, workload.kind)
    return model.get("task") in (None, task)


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    try:
        cause = _error_message(await response.json(content_type=None))
    except (ValueError, TypeError, KeyError):
        cause = response.reason or ""
    raise BenchError(f"HTTP {response.status}: {cause}")


async def _json_body(response: aiohttp.ClientResponse) -> Any:
    await _raise_for_status(response)
    return await response.json(content_type=None)


def _error_message(body: Any) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error)
