"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import asdict
from typing import ClassVar, Literal

from pydantic import Field, field_validator
from starlette.responses import PlainTextResponse, Response

from quartet_server.gateway.http.body import take_form
from quartet_server.gateway.http.exchange import Exchange, event, json_response
from quartet_server.gateway.http.validation import Fields, usable_temperature
from quartet_server.gateway.pipelines.subtitles import Segment, subtitles
from quartet_server.gateway.pipelines.transcription import Options, Transcription
from quartet_server.gateway.routing.dispatch import Dispatcher


class TranscriptionRequest(Fields):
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
        if "word" in self.timestamp_granularities:
            raise self.wrong("timestamp_granularities", "words are not timed, only segments")
        if self.timestamp_granularities and not self.timed:
            raise self.wrong("timestamp_granularities", "it needs a `response_format` with times, such as verbose_json")
        if self.stream and self.timed:
            raise self.wrong("stream", "events hold only text, so it needs the `response_format` json or text")

    @property
    def timed(self) -> bool:
        return self.response_format not in ("json", "text")


async def create_transcription(dispatcher: Dispatcher, exchange: Exchange, translate: bool = False) -> None:
    form = await take_form(exchange.headers, exchange.body)
    # A form has no null, so clients send an empty field for it.
    request = TranscriptionRequest.parse({name: value for name, value in form.items() if value != ""})
    exchange.model = dispatcher.catalog.settings(request.model).name
    options = Options(
        exchange.limits.transcription_seconds,
        request.language,
        request.prompt,
        usable_temperature(request.temperature),
        translate,
        request.timed,
        not request.disable_prompt_cache,
    )
    transcription, segments, texts = Transcription(dispatcher, request.model, request.file, options), [], []
    async with aclosing(transcription.pieces()) as pieces:
        async for piece in pieces:
            if isinstance(piece, Segment):
                segments.append(piece)
            elif request.stream:
                await exchange.stream(event({"type": "transcript.text.delta", "delta": piece}))
            texts.append(piece.text if isinstance(piece, Segment) else piece)
    text = "".join(texts).strip()
    if request.stream:
        await exchange.end_stream(event({"type": "transcript.text.done", "text": text}) + b"data: [DONE]\n\n")
    else:
        await exchange.respond(_response(request.response_format, transcription, text, segments, translate))


def _response(form: str, transcription: Transcription, text: str, segments: list[Segment], translate: bool) -> Response:
    if form == "text":
        return PlainTextResponse(text + "\n")
    if form in ("srt", "vtt"):
        return PlainTextResponse(
            subtitles(segments, web=form == "vtt"), media_type="text/vtt" if form == "vtt" else None
        )
    body: dict[str, object] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(transcription.seconds)}}
    if form == "verbose_json":
        body |= {
            "task": "translate" if translate else "transcribe",
            "language": "english" if translate else transcription.language,
            "duration": round(transcription.seconds, 2),
            "segments": [{"id": number, **asdict(segment)} for number, segment in enumerate(segments)],
        }
    return json_response(body)
