"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import asdict
from typing import ClassVar, Literal

from pydantic import Field, field_validator
from starlette.responses import PlainTextResponse, Response

from quartet_server.gateway.http.exchange import Exchange
from quartet_server.gateway.http.responses import json_response, sse_event
from quartet_server.gateway.http.validation import FORM, RequestSchema
from quartet_server.gateway.openai.streaming import END_OF_STREAM
from quartet_server.gateway.pipelines.subtitles import Segment, Word, subtitles
from quartet_server.gateway.pipelines.transcription import Transcription, TranscriptOptions
from quartet_server.gateway.routing.dispatch import Dispatcher
from quartet_server.gateway.sampling import usable_temperature


class TranscriptionRequest(RequestSchema):
    """The form of both routes. Its values are all text, so numbers and flags are not read strictly."""

    MEDIA_TYPE = FORM
    HARMLESS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "chunking_strategy": ("auto",),
        "include": (),
        "keywords": (),
        "languages": (),
        "known_speaker_names": (),
        "known_speaker_references": (),
    }

    model: str
    file: bytes
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field([], fail_fast=True)
    temperature: float = Field(default=0.0, ge=0, le=2, strict=False)
    stream: bool = Field(default=False, strict=False)
    vad_filter: bool | None = Field(default=None, strict=False)
    disable_prompt_cache: bool = Field(default=False, strict=False)

    @field_validator("file", mode="before")
    @classmethod
    def _explain_a_missing_upload(cls, value: object) -> object:
        if not isinstance(value, bytes):
            raise ValueError("input should be an uploaded file, such as curl sends for -F file=@speech.wav")
        return value

    @field_validator("timestamp_granularities", mode="before")
    @classmethod
    def _allow_one(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def check(self) -> None:
        if "word" in self.timestamp_granularities and self.response_format != "verbose_json":
            raise self.wrong("timestamp_granularities", "`word` needs the `response_format` verbose_json")
        if self.timestamp_granularities and not self.has_timestamps:
            raise self.wrong("timestamp_granularities", "it needs a `response_format` with times, such as verbose_json")
        if self.stream and self.has_timestamps:
            raise self.wrong("stream", "events hold only text, so it needs the `response_format` json or text")

    @property
    def has_timestamps(self) -> bool:
        return self.response_format not in ("json", "text")


async def transcribe(dispatcher: Dispatcher, exchange: Exchange) -> None:
    await _answer(dispatcher, exchange, to_english=False)


async def translate(dispatcher: Dispatcher, exchange: Exchange) -> None:
    await _answer(dispatcher, exchange, to_english=True)


async def _answer(dispatcher: Dispatcher, exchange: Exchange, to_english: bool) -> None:
    request = await exchange.read(TranscriptionRequest)
    options = TranscriptOptions(
        max_seconds=exchange.context.limits.transcription_seconds,
        language=request.language,
        hint=request.prompt,
        temperature=usable_temperature(request.temperature),
        translate=to_english,
        timestamps=request.has_timestamps,
        word_timestamps="word" in request.timestamp_granularities,
        vad_filter=request.vad_filter,
        use_cache=not request.disable_prompt_cache,
    )
    transcription = Transcription(dispatcher, exchange.context, request.model, request.file, options)
    segments = []
    words = []
    texts = []
    async with aclosing(transcription.stream()) as results:
        async for result in results:
            exchange.context.usage.audio_seconds = math.ceil(transcription.seconds)
            if isinstance(result, Segment):
                segments.append(result)
            elif isinstance(result, Word):
                words.append(result)
            else:
                texts.append(result)
                if request.stream:
                    await exchange.stream(sse_event({"type": "transcript.text.delta", "delta": result}))
    exchange.context.usage.audio_seconds = math.ceil(transcription.seconds)  # silence gives no result
    text = "".join(texts)
    if request.stream:
        await exchange.end_stream(sse_event({"type": "transcript.text.done", "text": text}) + END_OF_STREAM)
    else:
        await exchange.respond(_response(request, transcription, text, segments, words, to_english))


def _response(
    request: TranscriptionRequest,
    transcription: Transcription,
    text: str,
    segments: list[Segment],
    words: list[Word],
    to_english: bool,
) -> Response:
    response_format = request.response_format
    if response_format == "text":
        return PlainTextResponse(text + "\n")
    if response_format == "srt":
        return PlainTextResponse(subtitles(segments, web=False))
    if response_format == "vtt":
        return PlainTextResponse(subtitles(segments, web=True), media_type="text/vtt")
    body: dict[str, object] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(transcription.seconds)}}
    if response_format == "verbose_json":
        body |= {
            "task": "translate" if to_english else "transcribe",
            "language": "english" if to_english else transcription.language,
            "duration": round(transcription.seconds, 2),
            "segments": [{"id": number, **asdict(segment)} for number, segment in enumerate(segments)],
        }
    if "word" in request.timestamp_granularities:
        body["words"] = list(map(asdict, words))
    return json_response(body)
