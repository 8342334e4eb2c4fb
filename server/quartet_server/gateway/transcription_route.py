"""`POST /v1/audio/transcriptions`."""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, field_validator
from starlette.responses import PlainTextResponse

from quartet_server.gateway.body import take_form
from quartet_server.gateway.dispatch import Dispatcher
from quartet_server.gateway.exchange import Exchange, json_response
from quartet_server.gateway.fields import Fields, usable_temperature
from quartet_server.gateway.transcription import transcribe


class TranscriptionRequest(Fields):
    HARMLESS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "stream": ("false", "False"),
        "chunking_strategy": ("auto",),
        "timestamp_granularities": (),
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
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(default=0.0, ge=0, le=2, strict=False)
    disable_prompt_cache: bool = Field(default=False, strict=False)

    @field_validator("file", mode="before")
    @classmethod
    def _explain_a_missing_upload(cls, value: object) -> object:
        if not isinstance(value, bytes):
            raise ValueError("input should be an uploaded file, such as curl sends for -F file=@speech.wav")
        return value


async def create_transcription(dispatcher: Dispatcher, exchange: Exchange) -> None:
    form = await take_form(exchange.headers, exchange.body)
    # A form has no null, so clients send an empty field for it.
    request = TranscriptionRequest.parse({name: value for name, value in form.items() if value != ""})
    exchange.model = dispatcher.catalog.settings(request.model).name
    text, seconds = await transcribe(
        dispatcher,
        request.model,
        request.file,
        language=request.language,
        hint=request.prompt,
        temperature=usable_temperature(request.temperature),
        cache=not request.disable_prompt_cache,
    )
    if request.response_format == "text":
        await exchange.respond(PlainTextResponse(text + "\n"))
    else:
        await exchange.respond(
            json_response({"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}})
        )
