"""The messages of a chat request."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import Field, PlainValidator, WithJsonSchema, field_validator

from quartet_server.gateway.http.fetch import Link, web_url
from quartet_server.gateway.http.inline_files import from_base64, from_data_url
from quartet_server.gateway.http.validation import Fields


def _file(decode: Callable[[str], bytes]) -> PlainValidator:
    def validate(value: object) -> bytes | Link:
        if not isinstance(value, str):
            raise ValueError("input should be a string")
        return (
            Link(web_url(value)) if value[:24].lstrip().lower().startswith(("http://", "https://")) else decode(value)
        )

    return PlainValidator(validate)


_STRING = WithJsonSchema({"type": "string"})
FileUrl = Annotated[bytes | Link, _file(from_data_url), _STRING]


class _Part(Fields):
    HARMLESS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class TextPart(_Part):
    type: Literal["text"] = "text"
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str


class MediaPart(_Part):
    @property
    def source(self) -> bytes | Link:
        raise NotImplementedError

    @property
    def file(self) -> bytes:
        return self.source.data if isinstance(self.source, Link) else self.source

    @field_validator("image_url", "audio_url", mode="before", check_fields=False)
    @classmethod
    def _allow_a_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class ImageUrl(Fields):
    url: FileUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(MediaPart):
    type: Literal["image_url"]
    image_url: ImageUrl

    @property
    def source(self) -> bytes | Link:
        return self.image_url.url


class AudioPart(MediaPart):
    pass


class InputAudio(Fields):
    HARMLESS = frozenset({"format"})

    data: Annotated[bytes | Link, _file(from_base64), _STRING]


class InputAudioPart(AudioPart):
    type: Literal["input_audio"]
    input_audio: InputAudio

    @property
    def source(self) -> bytes | Link:
        return self.input_audio.data


class AudioUrl(Fields):
    url: FileUrl


class AudioUrlPart(AudioPart):
    type: Literal["audio_url"]
    audio_url: AudioUrl

    @property
    def source(self) -> bytes | Link:
        return self.audio_url.url


Part = TextPart | RefusalPart | ImagePart | InputAudioPart | AudioUrlPart


class CalledFunction(Fields):
    HARMLESS = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = ""

    @property
    def values(self) -> object:
        """Templates take an object. What a model once wrote wrongly is shown as the text that it was."""
        try:
            return msgspec.json.decode(self.arguments or "{}") if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            return self.arguments


class ToolCall(Fields):
    HARMLESS = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class SpokenAnswer(Fields):
    HARMLESS = frozenset({"id", "data", "expires_at", "finish_reason"})

    transcript: str | None = None


class Message(Fields):
    HARMLESS = frozenset({"annotations", "parsed", "id", "cache_control"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[Part, Field(discriminator="type")]] = Field(default=[], fail_fast=True)
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    audio: SpokenAnswer | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _as_parts(cls, value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("input should be a string or a list of parts")
        parts = [value] if isinstance(value, str) else value
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]

    def check(self) -> None:
        if self.audio and self.audio.transcript is None and not self.content:
            raise self.wrong("audio", "answers are not stored, so send the `content` or the `transcript` with its id")
        if self.tool_calls and self.role != "assistant":
            raise self.wrong("tool_calls", "only an assistant's message has them")

    @property
    def parts(self) -> list[TextPart | MediaPart]:
        """At least one. What an assistant said aloud, or in refusing, is text like any other."""
        parts = [TextPart(text=part.refusal) if isinstance(part, RefusalPart) else part for part in self.content]
        said = self.refusal or (self.audio.transcript if self.audio and not parts else None)
        return [*parts, TextPart(text=said or "")] if said or not parts else [*parts]
