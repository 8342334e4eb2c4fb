"""The body of `POST /v1/chat/completions`, and its conversion into a `Conversation`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, NoReturn

import msgspec
from pydantic import Field, ValidationInfo, field_validator, model_validator

from quartet_server.gateway.http.validation import Integer, RequestSchema, limits_of
from quartet_server.gateway.openai.chat_messages import CONTENT_TAGS, FrameSampling, Message
from quartet_server.gateway.openai.generation_request import GenerationRequest
from quartet_server.gateway.openai.speech_request import VoiceName, voice_choice
from quartet_server.gateway.openai.tool_request import ResponseFormat, StructuredOutputs, Tool, ToolChoice
from quartet_server.gateway.text.conversation import (
    Conversation,
    FieldNames,
    ReasoningOptions,
    SpeechOutput,
    ToolOptions,
)
from quartet_server.gateway.text.defaults import OWN_VARIABLES

MAX_PARTS = 4096
FIELD_NAMES = FieldNames(
    messages="messages",
    tools="tools",
    tool_choice="tool_choice",
    response_schema="response_format",
    speech="modalities",
)
_MEDIA_PART_TYPES = ("image_url", "input_audio", "audio_url", "video_url")
_SCHEMA_FIELDS = ("tools", "response_format", "tool_choice", "structured_outputs", "chat_template_kwargs")


class AudioOptions(RequestSchema):
    """A request's `audio`, which says how the answer is spoken."""

    voice: VoiceName | None = None
    format: Literal["wav", "mp3", "aac", "flac", "opus", "pcm16"] = "wav"


class MediaOptions(RequestSchema):
    """vLLM's `media_io_kwargs`, which applies to each video that has no options of its own."""

    video: FrameSampling = FrameSampling()


class ChatRequest(GenerationRequest):
    """A chat request as OpenAI's clients send it."""

    HISTORY_FIELD = "messages"
    HARMLESS = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"}
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "functions": (),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "moderation": (),
    }
    TAGGED_LISTS: ClassVar[Mapping[str, str]] = CONTENT_TAGS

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
    media_io_kwargs: MediaOptions = MediaOptions()
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: Integer | None = Field(default=None, ge=0)
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    structured_outputs: StructuredOutputs | None = None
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
        """Checks the limits before any part is validated, which makes a kilobyte of each and decodes its file."""
        limits = limits_of(info)
        messages = [message for message in _as_list(body.get("messages")) if isinstance(message, dict)]
        # A message whose content is not a list of parts counts as one part.
        parts = [part for message in messages for part in _as_list(message.get("content")) or [None]]
        part_count = len(parts) + sum(len(_as_list(message.get("tool_calls"))) for message in messages)
        if part_count > MAX_PARTS:
            raise cls.wrong("messages", f"the messages have {part_count} parts in all, and the limit is {MAX_PARTS}")

        media_count = sum(isinstance(part, dict) and part.get("type") in _MEDIA_PART_TYPES for part in parts)
        if media_count > limits.media_items:
            problem = f"there are {media_count} images, recordings and videos, and the limit is {limits.media_items}"
            raise cls.wrong("messages", problem)

        sizes = {name: len(msgspec.json.encode(body.get(name))) for name in _SCHEMA_FIELDS}
        total_size = sum(sizes.values())
        if total_size > limits.schema_bytes:
            largest = max(sizes, key=lambda name: sizes[name])
            raise cls.wrong(largest, f"the schemas take {total_size} bytes, and the limit is {limits.schema_bytes}")
        return body

    def check(self) -> None:
        self.check_min_tokens(self.max_completion_tokens or self.max_tokens)
        names = {tool.function.name for tool in self.tools}
        has_format = self.response_format.answer_schema is not None
        if has_format and self.structured_outputs:
            raise self.wrong("structured_outputs", "it cannot go with a `response_format`")
        if self.continue_final_message and self.add_generation_prompt:
            raise self.wrong("continue_final_message", "it cannot go with `add_generation_prompt`")
        for name in OWN_VARIABLES & self.chat_template_kwargs.keys():
            raise self.wrong("chat_template_kwargs", f"`{name}` cannot be set there")
        if self.top_logprobs and not self.logprobs:
            raise self.wrong("top_logprobs", "it needs `logprobs` to be true")
        if len(names) < len(self.tools):
            raise self.wrong("tools", "two have the same name")
        if not names.issuperset(self.tool_choice.allowed_names or ()) or (self.tool_choice.forces_call and not names):
            raise self.wrong("tool_choice", "it asks for a tool that is not in `tools`")
        if self.ignore_eos and (self._tool_options().allowed or has_format or self.structured_outputs):
            raise self.wrong("ignore_eos", "it cannot go with `tools` or a `response_format`")
        if self.audio and not self.wants_audio:
            raise self.wrong("audio", 'it needs "audio" in `modalities`')

    @property
    def wants_audio(self) -> bool:
        return "audio" in self.modalities

    def to_conversation(self) -> Conversation:
        """Converts the request, once its remote files have been fetched."""
        structured = self.structured_outputs
        return Conversation(
            model=self.model,
            messages=[message.to_message(self.media_io_kwargs.video) for message in self.messages],
            options=self.generation_options(
                max_tokens=self.max_completion_tokens or self.max_tokens,
                top_logprobs=self.top_logprobs if self.logprobs else None,
            ),
            field_names=replace(FIELD_NAMES, response_schema="structured_outputs") if structured else FIELD_NAMES,
            tools=self._tool_options(),
            response_schema=structured.answer_schema if structured else self.response_format.answer_schema,
            speech=self._speech_output() if self.wants_audio else None,
            reasoning=self._reasoning_options(),
            continues_last_message=self.continue_final_message,
            opens_answer=self.add_generation_prompt is not False,
            template_variables=self.chat_template_kwargs,
            pattern=structured.pattern if structured else None,
        )

    def _reasoning_options(self) -> ReasoningOptions:
        """The template's own switch counts before the effort, as in vLLM. A budget of nothing switches thinking off."""
        enabled = self.chat_template_kwargs.get("enable_thinking")
        if not isinstance(enabled, bool):
            enabled = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        effort = None if self.reasoning_effort == "none" else self.reasoning_effort
        return ReasoningOptions(self.thinking_token_budget != 0 and enabled, effort, self.thinking_token_budget)

    def _tool_options(self) -> ToolOptions:
        return ToolOptions(
            definitions=[tool.to_definition() for tool in self.tools],
            allowed_names=self.tool_choice.allowed_names,
            required=self.tool_choice.forces_call,
            single_call=self.tool_choice.type == "function" or not self.parallel_tool_calls,
        )

    def _speech_output(self) -> SpeechOutput:
        audio = self.audio or AudioOptions()
        file_format = "pcm" if audio.format == "pcm16" else audio.format
        return SpeechOutput(voice_choice(audio.voice), file_format, whole_file=not self.stream)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
