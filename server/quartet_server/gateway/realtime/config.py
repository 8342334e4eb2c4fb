"""A session's settings, and those of them that one response may set for itself."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from quartet_server.gateway.agents.fields import OpenSchema, ToolName
from quartet_server.gateway.http.validation import Integer, limits_of
from quartet_server.gateway.sampling import random_seed, unsaid_options, usable_temperature
from quartet_server.gateway.text.conversation import (
    GenerationOptions,
    ReasoningOptions,
    Schema,
    SpeechOutput,
    ToolDefinition,
    ToolOptions,
    VoiceChoice,
)
from quartet_server.wire.messages import Sampling

THOUGHTS = "response.reasoning_text"

_SILENCE_MS_BY_EAGERNESS = {"low": 1200, "medium": 600, "auto": 600, "high": 300}
_GROUPS = ("audio", "input", "output")
"""An update changes the fields inside these one by one, and replaces any other field whole."""
_BETA_FIELDS = {
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "input_audio_format": "audio.input.format",
    "output_audio_format": "audio.output.format",
    "input_audio_transcription": "audio.input.transcription",
    "turn_detection": "audio.input.turn_detection",
    "max_response_output_tokens": "max_output_tokens",
}


class AudioFormat(OpenSchema):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 24000] | None = None

    def check(self) -> None:
        if self.rate not in (None, self.sample_rate):
            raise self.wrong("rate", f"{self.type} has {self.sample_rate} samples a second")

    @property
    def coding(self) -> str:
        return self.type.removeprefix("audio/")

    @property
    def sample_rate(self) -> int:
        return 24000 if self.coding == "pcm" else 8000

    @property
    def bytes_per_ms(self) -> int:
        return 48 if self.coding == "pcm" else 8


_PCM = AudioFormat(rate=24000)


class TranscriptionConfig(OpenSchema):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"keywords": (), "languages": ()}

    model: str | None = Field(default=None, max_length=256)
    language: str | None = Field(default=None, max_length=32)
    prompt: str = Field(default="", max_length=16384)


class TurnDetection(OpenSchema):
    """`semantic_vad` is the same detector, whose pause is as long as its `eagerness` says."""

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"idle_timeout_ms": ()}

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: Integer = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: Integer = Field(default=500, ge=0, le=10_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True

    @property
    def silence_ms(self) -> int:
        return self.silence_duration_ms if self.type == "server_vad" else _SILENCE_MS_BY_EAGERNESS[self.eagerness]

    def echo(self) -> dict[str, Any]:
        of_server_vad = {"threshold", "prefix_padding_ms", "silence_duration_ms"}
        return self.model_dump(exclude={"eagerness"} if self.type == "server_vad" else of_server_vad)


class AudioInput(OpenSchema):
    format: AudioFormat = _PCM
    transcription: TranscriptionConfig | None = None
    turn_detection: TurnDetection | None = None


class AudioOutput(OpenSchema):
    format: AudioFormat = _PCM
    voice: Annotated[
        str | None, BeforeValidator(lambda voice: voice.get("id") if isinstance(voice, dict) else voice)
    ] = Field(default=None, max_length=256)
    speed: float = Field(default=1.0, ge=0.25, le=4)


class AudioConfig(OpenSchema):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class RealtimeTool(OpenSchema):
    type: Literal["function"] = "function"
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class RealtimeToolChoice(OpenSchema):
    type: Literal["none", "auto", "required", "function"]
    name: str | None = None


class RealtimeReasoning(OpenSchema):
    effort: str | None = Field(default=None, pattern=r"^[a-z]{1,16}$")


class Truncation(OpenSchema):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"token_limits": ()}

    type: Literal["auto", "disabled", "retention_ratio"]
    retention_ratio: float = Field(default=0.5, ge=0, le=1)


_AS_TYPE = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class SessionConfig(OpenSchema):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = dict.fromkeys(("prompt", *_BETA_FIELDS), ())

    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(["text"], min_length=1, max_length=2)
    audio: AudioConfig = AudioConfig()
    tools: list[RealtimeTool] = Field([], fail_fast=True)
    tool_choice: Annotated[RealtimeToolChoice, _AS_TYPE] = RealtimeToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[
        Annotated[Integer, Field(ge=1)] | None, BeforeValidator(lambda value: None if value == "inf" else value)
    ] = None
    temperature: float = Field(default=0.8, ge=0, le=2)
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    reasoning: RealtimeReasoning = RealtimeReasoning()
    truncation: Annotated[Truncation, _AS_TYPE] = Truncation(type="auto")
    include: list[Literal["response.reasoning_text"]] = Field([], max_length=8)

    @classmethod
    def _why_refused(cls, name: str) -> str:
        if name in _BETA_FIELDS:
            return f"is a field of the beta protocol. Use `{_BETA_FIELDS[name]}`"
        return "is not supported, since prompts are not stored. Use `instructions`"

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_too_much(cls, values: Any, info: ValidationInfo) -> Any:
        limit = limits_of(info).schema_bytes
        if isinstance(values, dict) and len(msgspec.json.encode(values.get("tools"))) > limit:
            raise cls.wrong("tools", f"they take more than the limit of {limit} bytes")
        return values

    def check(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise self.wrong("tools", "two have the same name")
        if self.tool_choice.type == "function" and self.tool_choice.name not in names:
            raise self.wrong("tool_choice", "it names no function in `tools`")

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def generation_options(self) -> GenerationOptions:
        sampling = Sampling(random_seed() if self.seed is None else self.seed, usable_temperature(self.temperature))
        unsaid = unsaid_options(self.model_fields_set, top_p=1)
        return GenerationOptions(sampling, max_tokens=self.max_output_tokens, unsaid=unsaid)

    def tool_options(self) -> ToolOptions:
        choice = self.tool_choice
        return ToolOptions(
            [ToolDefinition(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            allowed_names={"none": set(), "function": {choice.name or ""}}.get(choice.type),
            required=choice.type in ("required", "function") and bool(self.tools),
            single_call=choice.type == "function" or not self.parallel_tool_calls,
        )

    def reasoning_options(self) -> ReasoningOptions:
        effort = self.reasoning.effort
        if effort == "none":
            return ReasoningOptions(enabled=False)
        return ReasoningOptions(enabled=True, effort=effort) if effort else ReasoningOptions()

    def speech_output(self) -> SpeechOutput | None:
        output = self.audio.output
        pace = 1000 * output.format.bytes_per_ms
        speech = SpeechOutput(VoiceChoice(output.voice), output.format.coding, False, output.speed, pace)
        return speech if self.speaks else None

    def echo(self) -> dict[str, Any]:
        """Returns the settings as a `session` object has them."""
        heard = self.audio.input
        audio_input = {
            "format": heard.format.model_dump(exclude_none=True),
            "transcription": heard.transcription and heard.transcription.model_dump(exclude_defaults=True),
            "noise_reduction": None,
            "turn_detection": heard.turn_detection and heard.turn_detection.echo(),
        }
        if self.type == "transcription":
            return {"type": self.type, "object": "realtime.transcription_session", "audio": {"input": audio_input}}
        choice, truncation = self.tool_choice, self.truncation
        return {
            "type": self.type,
            "object": "realtime.session",
            "model": self.model,
            "instructions": self.instructions,
            "output_modalities": ["audio" if self.speaks else "text"],
            "audio": {"input": audio_input, "output": self.audio.output.model_dump(exclude_none=True)},
            "tools": [tool.model_dump(exclude_none=True, exclude={"strict"}) for tool in self.tools],
            "tool_choice": choice.model_dump() if choice.type == "function" else choice.type,
            "max_output_tokens": self.max_output_tokens or "inf",
            "truncation": truncation.model_dump() if truncation.type == "retention_ratio" else truncation.type,
        }


def merged(values: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Applies an update to settings that are plain values. Null switches a field off, or gives it its default."""
    result = dict(values)
    for name, value in update.items():
        if name in _GROUPS and isinstance(value, dict):
            result[name] = merged(values.get(name, {}), value)
        elif value is not None or name not in (*_GROUPS, "type", "output_modalities"):
            result[name] = value
    return result
