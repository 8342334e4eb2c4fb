"""The body of `POST /v1/chat/completions`."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal, NoReturn, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from quartet_server.contract.limits import MAX_MEDIA_ITEMS
from quartet_server.gateway.fields import Fields, Integer, random_seed, usable_temperature
from quartet_server.gateway.inline_files import from_base64, from_data_url
from quartet_server.wire.messages import Sampling

MAX_PARTS = 4096
MAX_STOPS = 32
MAX_STOP_LENGTH = 1000

P = TypeVar("P")


def _file(decode: Callable[[str], bytes]) -> BeforeValidator:
    def validate(value: object) -> bytes:
        if not isinstance(value, str):
            raise ValueError("input should be a string")
        return decode(value)

    return BeforeValidator(validate)


class _Part(Fields):
    HARMLESS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class TextPart(_Part):
    type: Literal["text"] = "text"
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Fields):
    url: Annotated[bytes, _file(from_data_url)]
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(_Part):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _allow_a_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class InputAudio(Fields):
    HARMLESS = frozenset({"format"})

    data: Annotated[bytes, _file(from_base64)]


class AudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: InputAudio


Part = TextPart | RefusalPart | ImagePart | AudioPart


class Message(Fields):
    HARMLESS = frozenset({"annotations", "parsed", "id", "cache_control"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = dict.fromkeys(
        ["tool_calls", "tool_call_id", "function_call", "audio"], ()
    )

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[Part, Field(discriminator="type")]] = Field(default=[], fail_fast=True)
    name: str | None = None
    refusal: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("input should be a string or a list of parts")
        parts = [value] if isinstance(value, str) else value
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]

    @property
    def parts(self) -> list[TextPart | ImagePart | AudioPart]:
        """At least one. What an assistant said in refusing is text like any other."""
        parts = [TextPart(text=part.refusal) if isinstance(part, RefusalPart) else part for part in self.content]
        return [*parts, TextPart(text=self.refusal or "")] if self.refusal or not parts else parts


class StreamOptions(Fields):
    HARMLESS = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class ChatRequest(Fields):
    HARMLESS = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"}
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "tools": (),
        "functions": (),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "n": (1,),
        "logit_bias": (),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "audio": (),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "moderation": (),
    }

    model: str
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Integer | None = Field(default=None, ge=1)
    max_completion_tokens: Integer | None = Field(default=None, ge=1)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS, fail_fast=True)
    seed: Integer = Field(default_factory=random_seed, ge=-(2**63), lt=2**64)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logprobs: bool = False
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    ignore_eos: bool = False
    disable_prompt_cache: bool = False
    return_token_ids: bool = False
    web_search_options: None = None

    @field_validator("web_search_options", mode="before")
    @classmethod
    def _refuse_search(cls, value: object) -> NoReturn:
        """Unlike the other options, this one asks for something even when it is empty."""
        raise ValueError("searching the web is not supported")

    @field_validator("top_logprobs")
    @classmethod
    def _need_logprobs(cls, value: int, info: ValidationInfo) -> int:
        if value and not info.data.get("logprobs"):
            raise ValueError("it needs `logprobs` to be true")
        return value

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_stop(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("messages", mode="before")
    @classmethod
    def _limit_parts(cls, value: object) -> object:
        """Before any is validated, which makes a kilobyte of each."""
        contents = [item.get("content") for item in value if isinstance(item, dict)] if isinstance(value, list) else []
        count = sum(len(content) if content and isinstance(content, list) else 1 for content in contents)
        if count > MAX_PARTS:
            raise ValueError(f"the messages have {count} parts in all, and the limit is {MAX_PARTS}")
        return value

    @field_validator("messages")
    @classmethod
    def _limit_media(cls, messages: list[Message]) -> list[Message]:
        count = sum(isinstance(part, ImagePart | AudioPart) for message in messages for part in message.content)
        if count > MAX_MEDIA_ITEMS:
            raise ValueError(f"there are {count} images and recordings, and the limit is {MAX_MEDIA_ITEMS}")
        return messages

    def parts(self, kind: type[P]) -> list[P]:
        return [part for message in self.messages for part in message.parts if isinstance(part, kind)]

    def token_limit(self, room: int) -> int:
        return min(self.max_completion_tokens or self.max_tokens or room, room)

    @property
    def sampling(self) -> Sampling:
        only_the_likeliest = self.top_p == 0
        return Sampling(
            seed=self.seed,
            temperature=0.0 if only_the_likeliest else usable_temperature(self.temperature),
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )
