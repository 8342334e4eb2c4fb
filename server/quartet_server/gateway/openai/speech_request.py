"""The body of `POST /v1/audio/speech`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from quartet_server.gateway.http.validation import RequestSchema, Seed, limits_of
from quartet_server.gateway.text.conversation import VoiceChoice

OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905


def _allow_an_id_object(value: object) -> object:
    return value["id"] if isinstance(value, dict) and value.keys() == {"id"} else value


VoiceName = Annotated[str, BeforeValidator(_allow_an_id_object)]


def voice_choice(name: str | None) -> VoiceChoice:
    """Converts a request's `voice`. OpenAI's names stand for the default voice, since its clients must name one."""
    return VoiceChoice(name, or_default=name is None or name in OPENAI_VOICES)


class SpeechRequest(RequestSchema):
    """A text to speak, and how."""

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
        limit = limits_of(info).speech_characters
        if len(text) > limit:
            raise ValueError(f"it has {len(text)} characters, and the limit is {limit}")
        if not any(map(str.isalnum, text)):
            raise ValueError("it has no words to say")
        return text
