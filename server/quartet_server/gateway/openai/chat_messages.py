"""The messages of a chat request, and their conversion into a conversation's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, WithJsonSchema, field_validator

from quartet_server.contract.settings import ImageDetail
from quartet_server.gateway.http.fetch import Link, web_url
from quartet_server.gateway.http.inline_files import from_base64, from_data_url
from quartet_server.gateway.http.validation import Integer, RequestSchema
from quartet_server.gateway.text.conversation import ChatMessage, Image, MediaFile, PastCall, Recording, Text, Video

CONTENT_TAGS = {"content": "a part's type must be text, image_url, input_audio, audio_url or video_url"}
_DETAILS: dict[str, ImageDetail | None] = {"auto": None, "low": "low", "high": "high", "original": "high"}


def _file(decode: Callable[[str], bytes]) -> PlainValidator:
    """Returns a validator for a string that is either a web URL, to be fetched later, or a file to `decode`."""

    def validate(value: object) -> bytes | Link:
        if not isinstance(value, str):
            raise ValueError("input should be a string")
        if value[:24].lstrip().lower().startswith(("http://", "https://")):
            return Link(web_url(value))
        return decode(value)

    return PlainValidator(validate)


_STRING = WithJsonSchema({"type": "string"})
FileUrl = Annotated[bytes | Link, _file(from_data_url), _STRING]


class _Part(RequestSchema):
    HARMLESS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class TextPart(_Part):
    """A part of a message that is text."""

    type: Literal["text"] = "text"
    text: str

    def to_part(self) -> Text:
        return Text(self.text)


class RefusalPart(_Part):
    """A part in which an assistant declined to answer."""

    type: Literal["refusal"]
    refusal: str

    def to_part(self) -> Text:
        return Text(self.refusal)


class MediaPart(_Part):
    """The base of the parts that hold a file or its URL."""

    @property
    def source(self) -> bytes | Link:
        raise NotImplementedError

    @property
    def file(self) -> bytes:
        """The file's bytes. A remote one must have been fetched."""
        return self.source.data if isinstance(self.source, Link) else self.source

    @field_validator("image_url", "audio_url", "video_url", mode="before", check_fields=False)
    @classmethod
    def _allow_a_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class ImageUrl(RequestSchema):
    """An image part's `image_url`."""

    url: FileUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(MediaPart):
    """A part that is an image."""

    type: Literal["image_url"]
    image_url: ImageUrl

    @property
    def source(self) -> bytes | Link:
        return self.image_url.url

    def to_part(self) -> Image:
        return Image(self.file, _DETAILS[self.image_url.detail])


class AudioPart(MediaPart):
    """The base of the two kinds of part that hold a recording."""

    def to_part(self) -> Recording:
        return Recording(self.file)


class InputAudio(RequestSchema):
    """A recording as base64. Its stated `format` is not trusted."""

    HARMLESS = frozenset({"format"})

    data: Annotated[bytes | Link, _file(from_base64), _STRING]


class InputAudioPart(AudioPart):
    """A recording in OpenAI's form."""

    type: Literal["input_audio"]
    input_audio: InputAudio

    @property
    def source(self) -> bytes | Link:
        return self.input_audio.data


class AudioUrl(RequestSchema):
    """An audio part's `audio_url`."""

    url: FileUrl


class AudioUrlPart(AudioPart):
    """A recording in vLLM's form."""

    type: Literal["audio_url"]
    audio_url: AudioUrl

    @property
    def source(self) -> bytes | Link:
        return self.audio_url.url


class FrameSampling(RequestSchema):
    """Which frames of a video the model sees."""

    fps: float | None = Field(default=None, gt=0, le=1000, allow_inf_nan=False)
    num_frames: Integer | None = Field(default=None, ge=1, le=1 << 31)
    max_frames: Integer | None = Field(default=None, ge=1, le=1 << 31)

    def applied_to(self, video: Video) -> Video:
        """Gives a video these options, unless it has its own. Beside a rate, `num_frames` is a bound, as in vLLM."""
        if video.fps or video.frames or video.most_frames:
            return video
        if self.fps:
            return replace(video, fps=self.fps, most_frames=self.max_frames or self.num_frames)
        return replace(video, frames=self.num_frames, most_frames=self.max_frames)


def _video_file(url: str) -> bytes:
    if url[:32].lstrip().lower().startswith("data:video/jpeg"):
        raise ValueError("a list of frames is not taken: send a video file, or each frame as an image_url")
    return from_data_url(url)


class VideoUrl(FrameSampling):
    """A video part's `video_url`. Its options are SGLang's."""

    url: Annotated[bytes | Link, _file(_video_file), _STRING]
    detail: Literal["auto", "low", "high", "original"] = "auto"


class VideoPart(MediaPart):
    """A part that is a video."""

    type: Literal["video_url"]
    video_url: VideoUrl

    @property
    def source(self) -> bytes | Link:
        return self.video_url.url

    def to_part(self) -> Video:
        return self.video_url.applied_to(Video(self.file, _DETAILS[self.video_url.detail]))


Part = TextPart | RefusalPart | ImagePart | InputAudioPart | AudioUrlPart | VideoPart


def links_in(parts: Iterable[Part]) -> list[Link]:
    """Returns the files that must be fetched before the parts are converted."""
    return [part.source for part in parts if isinstance(part, MediaPart) and isinstance(part.source, Link)]


class CalledFunction(RequestSchema):
    """The `function` of an earlier tool call."""

    HARMLESS = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(RequestSchema):
    """An item of an assistant's `tool_calls`."""

    HARMLESS = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class SpokenAnswer(RequestSchema):
    """The `audio` of an earlier answer, as a client sends it back."""

    HARMLESS = frozenset({"id", "data", "expires_at", "finish_reason"})

    transcript: str | None = None


class Message(RequestSchema):
    """An item of `messages`."""

    HARMLESS = frozenset({"annotations", "parsed", "id", "cache_control"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[Part, Field(discriminator="type")]] = Field(default=[], fail_fast=True)
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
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

    def to_message(self, sampling: FrameSampling) -> ChatMessage:
        """Converts the message. What an assistant said aloud, or in refusing, is text like any other."""
        parts: list[Text | MediaFile] = [part.to_part() for part in self.content]
        parts = [sampling.applied_to(part) if isinstance(part, Video) else part for part in parts]
        if self.refusal:
            parts.append(Text(self.refusal))
        if not parts:
            transcript = self.audio.transcript if self.audio else None
            parts.append(Text(transcript or ""))
        return ChatMessage(
            role="system" if self.role == "developer" else self.role,
            parts=parts,
            name=self.name,
            tool_calls=[PastCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content or self.reasoning,
        )
