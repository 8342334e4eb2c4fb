"""The body of `POST /v1/audio/speech`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from quartet_server.gateway.http.validation import Fields, Seed, limits_of

VoiceName = Annotated[str, BeforeValidator(lambda it: it["id"] if isinstance(it, dict) and it.keys() == {"id"} else it)]


class SpeechRequest(Fields):
    HARMLESS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"instructions": ()}

    model: str
    input: str
    voice: VoiceName | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(default=1.0, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"
    seed: Seed

    @field_validator("input")
    @classmethod
    def _need_words(cls, text: str, info: ValidationInfo) -> str:
        if len(text) > (limit := limits_of(info).speech_characters):
            raise ValueError(f"it has {len(text)} characters, and the limit is {limit}")
        if not any(map(str.isalnum, text)):
            raise ValueError("it has no words to say")
        return text
