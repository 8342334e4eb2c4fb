"""The body of `POST /v1/chat/completions`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NoReturn, TypeVar

import msgspec
from pydantic import Field, ValidationInfo, field_validator, model_validator

from quartet_server.gateway.http.validation import Fields, Integer, limits_of
from quartet_server.gateway.openai.chat_messages import MediaPart, Message
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.openai.speech_request import VoiceName
from quartet_server.gateway.openai.tool_request import Function, ResponseFormat, Tool, ToolChoice

MAX_PARTS = 4096

P = TypeVar("P")


class AudioOptions(Fields):
    voice: VoiceName | None = None
    format: Literal["wav", "mp3", "aac", "flac", "opus", "pcm16"] = "wav"


class ChatRequest(GenerationRequest):
    HARMLESS = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"}
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "functions": (),
        "function_call": ("none", "auto"),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "moderation": (),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: Integer | None = Field(default=None, ge=1)
    max_completion_tokens: Integer | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    modalities: list[Literal["text", "audio"]] = Field(["text"], fail_fast=True)
    audio: AudioOptions | None = None
    web_search_options: None = None

    @field_validator("web_search_options", mode="before")
    @classmethod
    def _refuse_search(cls, value: object) -> NoReturn:
        """Unlike the other options, this one asks for something even when it is empty."""
        raise ValueError("searching the web is not supported")

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
    )
    @classmethod
    def _allow_a_word(cls, value: object) -> object:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_too_much(cls, body: Any, info: ValidationInfo) -> Any:
        """Before any part is validated, which makes a kilobyte of each and decodes its file."""
        limits, messages = limits_of(info), body.get("messages")
        messages = [it for it in messages if isinstance(it, dict)] if isinstance(messages, list) else []
        parts = [part for it in messages for part in _listed(it.get("content")) or [None]]
        if (count := len(parts) + sum(len(_listed(it.get("tool_calls"))) for it in messages)) > MAX_PARTS:
            raise cls.wrong("messages", f"the messages have {count} parts in all, and the limit is {MAX_PARTS}")
        kinds = [part.get("type") for part in parts if isinstance(part, dict)]
        if (count := sum(map(kinds.count, ("image_url", "input_audio", "audio_url")))) > limits.media_items:
            raise cls.wrong(
                "messages", f"there are {count} images and recordings, and the limit is {limits.media_items}"
            )
        sizes = {name: len(msgspec.json.encode(body.get(name))) for name in ("tools", "response_format", "tool_choice")}
        if (size := sum(sizes.values())) > limits.schema_bytes:
            problem = f"the schemas take {size} bytes, and the limit is {limits.schema_bytes}"
            raise cls.wrong(max(sizes, key=sizes.__getitem__), problem)
        return body

    def check(self) -> None:
        names = [tool.function.name for tool in self.tools]
        if self.top_logprobs and not self.logprobs:
            raise self.wrong("top_logprobs", "it needs `logprobs` to be true")
        if len(set(names)) < len(names):
            raise self.wrong("tools", "two have the same name")
        if not set(self.tool_choice.names or ()) <= set(names) or (self.tool_choice.forced and not names):
            raise self.wrong("tool_choice", "it asks for a tool that is not in `tools`")
        if self.ignore_eos and (self.functions or self.response_format.wanted is not None):
            raise self.wrong("ignore_eos", "it cannot go with `tools` or a `response_format`")
        if self.audio and "audio" not in self.modalities:
            raise self.wrong("audio", 'it needs "audio" in `modalities`')

    @property
    def functions(self) -> list[Function]:
        """Those that the answer may call."""
        names = [] if self.tool_choice.type == "none" else self.tool_choice.names
        return [tool.function for tool in self.tools if names is None or tool.function.name in names]

    @property
    def one_call(self) -> bool:
        return self.tool_choice.type == "function" or not self.parallel_tool_calls

    def parts(self, kind: type[P]) -> list[P]:
        return [part for message in self.messages for part in message.parts if isinstance(part, kind)]

    @property
    def media(self) -> list[MediaPart]:
        return self.parts(MediaPart)

    def token_limit(self, room: int) -> int:
        return min(self.max_completion_tokens or self.max_tokens or room, room)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
