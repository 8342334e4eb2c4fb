"""The events that a client sends."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from quartet_server.contract.limits import Limits
from quartet_server.gateway import pools
from quartet_server.gateway.agents.fields import OpenSchema, ToolName
from quartet_server.gateway.http.body import measure_json, take_json
from quartet_server.gateway.http.inline_files import from_base64, from_data_url
from quartet_server.gateway.http.limits import BODY_COPIES
from quartet_server.gateway.http.validation import Integer
from quartet_server.gateway.memory import MemoryAccount
from quartet_server.wire.errors import ServingError

MAX_PARTS = 256
INLINE_BYTES = 24 << 10  # the usual event is a little sound, which is parsed sooner than a thread is woken

T = TypeVar("T")

Id = Annotated[str, Field(min_length=1, max_length=256)]


def _decoded_with(decode: Callable[[str], bytes]) -> BeforeValidator:
    def validate(value: object) -> bytes:
        if not isinstance(value, str):
            raise ValueError("input should be a string")
        return decode(value)

    return BeforeValidator(validate)


Sound = Annotated[bytes, _decoded_with(from_base64)]


class ContentPart(OpenSchema):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"]
    text: str = ""
    audio: Sound = b""
    transcript: str | None = None
    image_url: Annotated[bytes, _decoded_with(from_data_url)] = b""
    detail: Literal["auto", "low", "high"] = "auto"

    def check(self) -> None:
        if self.type == "input_image" and not self.image_url:
            raise self.wrong("image_url", "an image needs it, as a data URL")
        if self.type == "input_audio" and not self.audio and self.transcript is None:
            raise self.wrong("audio", "either it or `transcript` is required")


class ClientItem(OpenSchema):
    type: Literal["message", "function_call", "function_call_output", "item_reference"] = "message"
    id: Id | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: list[ContentPart] = Field([], max_length=MAX_PARTS, fail_fast=True)
    call_id: Id | None = None
    name: ToolName | None = None
    arguments: str = "{}"
    output: str = ""

    def check(self) -> None:
        needs = {"message": "role", "function_call": "name", "function_call_output": "call_id", "item_reference": "id"}
        if getattr(self, needs[self.type]) is None:
            raise self.wrong(needs[self.type], f'an item of the type "{self.type}" needs it')
        has_media = any(part.type in ("input_audio", "input_image") for part in self.content)
        if has_media and self.role != "user":
            raise self.wrong("content", "only a user's message can have sound or an image")


class ResponseOptions(OpenSchema):
    """What a `response` has besides the settings that it shares with a session."""

    conversation: Literal["auto", "none"] = "auto"
    input: list[ClientItem] | None = Field(default=None, max_length=MAX_PARTS, fail_fast=True)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        default=None, max_length=16
    )


class SessionUpdate(OpenSchema):
    session: dict[str, Any]


class Append(OpenSchema):
    audio: Sound


class Commit(OpenSchema):
    pass


class Clear(OpenSchema):
    pass


class CreateItem(OpenSchema):
    item: ClientItem
    previous_item_id: Id | None = None


class RetrieveItem(OpenSchema):
    item_id: Id


class DeleteItem(OpenSchema):
    item_id: Id


class TruncateItem(OpenSchema):
    item_id: Id
    content_index: Integer = Field(default=0, ge=0)
    audio_end_ms: Integer = Field(ge=0, lt=2**53)


class CreateResponse(OpenSchema):
    settings: dict[str, Any] = Field({}, alias="response")


class CancelResponse(OpenSchema):
    response_id: Id | None = None


ClientEvent = (SessionUpdate | Append | Commit | Clear | CreateResponse | CancelResponse) | (
    CreateItem | RetrieveItem | DeleteItem | TruncateItem
)

_EVENTS: dict[str, type[ClientEvent]] = {
    "session.update": SessionUpdate,
    "input_audio_buffer.append": Append,
    "input_audio_buffer.commit": Commit,
    "input_audio_buffer.clear": Clear,
    "conversation.item.create": CreateItem,
    "conversation.item.retrieve": RetrieveItem,
    "conversation.item.delete": DeleteItem,
    "conversation.item.truncate": TruncateItem,
    "response.create": CreateResponse,
    "response.cancel": CancelResponse,
}


async def decode(message: str | bytes, limits: Limits, memory: MemoryAccount) -> dict[str, Any]:
    """Returns a message as plain values, having charged what they and their files will take."""
    if isinstance(message, bytes):
        raise ServingError(400, "An event is JSON in a text frame, with its sound in base64.", code="invalid_json")
    size = len(message)
    memory.charge(BODY_COPIES * size, "The event")
    body = bytearray(message, "utf-8")
    cost = await _sized(size, measure_json, body)
    memory.charge(max(0, cost.kept + cost.passing - size), "The event")
    return await _sized(size, take_json, body, limits.json_depth)


async def parse(values: dict[str, Any], size: int, limits: Limits) -> ClientEvent:
    kind = values.get("type")
    if not isinstance(kind, str) or kind not in _EVENTS:
        raise ServingError(400, f"`type` must be one of {', '.join(_EVENTS)}.", code="invalid_value", param="type")
    event: ClientEvent = await _sized(size, _EVENTS[kind].parse, values, limits)
    return event


async def _sized(size: int, work: Callable[..., T], *arguments: object) -> T:
    return work(*arguments) if size <= INLINE_BYTES else await pools.parsing.run(size, work, *arguments)
