"""The items of a Responses request's `input`, and their conversion into a conversation's messages."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from quartet_server.contract.settings import ImageDetail
from quartet_server.gateway.agents.fields import FileOrLink, OpenSchema, as_parts, file_of
from quartet_server.gateway.agents.history import History
from quartet_server.gateway.agents.seals import unseal
from quartet_server.gateway.http.fetch import Link
from quartet_server.gateway.responses.tools import ResponsesTool, custom_arguments, flat_name
from quartet_server.gateway.text.conversation import Image, PastCall, Text

_PART_TYPES = "a part's type must be input_text, output_text, refusal or input_image. Send a file as its text or images"
ITEM_TAGS = {
    "input": (
        "an item's type must be message, reasoning, function_call, function_call_output, custom_tool_call, "
        "custom_tool_call_output or additional_tools"
    ),
    "content": _PART_TYPES,
    "output": _PART_TYPES,
    "tools": "a tool in a namespace must be of the type function or custom",
}
_DETAILS: dict[str, ImageDetail | None] = {"auto": None, "low": "low", "high": "high", "original": "high"}


class InputText(OpenSchema):
    """A part that is text, whoever wrote it."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def to_part(self) -> Text:
        return Text(self.text)


class InputRefusal(OpenSchema):
    """A part in which an assistant declined to answer."""

    type: Literal["refusal"]
    refusal: str

    def to_part(self) -> Text:
        return Text(self.refusal)


class InputImage(OpenSchema):
    """A part that is an image."""

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"file_id": ()}

    type: Literal["input_image"]
    image_url: FileOrLink
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @classmethod
    def _why_refused(cls, name: str) -> str:
        return "is not supported, since files are not stored. Send the image in `image_url`"

    def to_part(self) -> Image:
        return Image(file_of(self.image_url), _DETAILS[self.detail])


_Part = Annotated[InputText | InputRefusal | InputImage, Field(discriminator="type")]
_Parts = Annotated[
    list[_Part],
    Field(fail_fast=True),
    BeforeValidator(lambda value: as_parts(value, "input_text"), json_schema_input_type=str | list[_Part]),
]


class MessageItem(OpenSchema):
    """What a user, the assistant or the system said."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts = Field([])

    def add_to(self, history: History) -> None:
        history.say("system" if self.role == "developer" else self.role, [part.to_part() for part in self.content])


class ReasoningItem(OpenSchema):
    """An earlier thought. Clients differ in which of its forms they keep."""

    type: Literal["reasoning"]
    content: list[InputText] = Field([], fail_fast=True)
    encrypted_content: str = ""
    summary: list[InputText] = Field([], fail_fast=True)

    def add_to(self, history: History) -> None:
        written = "".join(part.text for part in self.content)
        history.think(written or unseal(self.encrypted_content) or "\n\n".join(part.text for part in self.summary))


class FunctionCallItem(OpenSchema):
    """An earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def add_to(self, history: History) -> None:
        history.call(PastCall(self.call_id, flat_name(self.namespace, self.name), self.arguments))


class CustomCallItem(OpenSchema):
    """An earlier call of a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""

    def add_to(self, history: History) -> None:
        history.call(PastCall(self.call_id, flat_name(self.namespace, self.name), custom_arguments(self.input)))


class CallOutputItem(OpenSchema):
    """The result of a call of either kind."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts = Field([])

    def add_to(self, history: History) -> None:
        history.give_result(self.call_id, [part.to_part() for part in self.output])


class AdditionalToolsItem(OpenSchema):
    """More tools. A chat template has one place for tools, so these join the request's."""

    type: Literal["additional_tools"]
    tools: list[ResponsesTool] = Field(fail_fast=True)


class ItemReference(OpenSchema):
    """The id of an item that the client takes to be stored."""

    type: Literal["item_reference"]
    id: str


SaidItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
Item = SaidItem | AdditionalToolsItem | ItemReference


def first_needed_reference(items: list[Item]) -> int | None:
    """Returns the position of the first reference without whose item the conversation would not make sense.

    Unless it is told not to, Vercel's AI SDK sends references in place of a thought, and of the remark that leads up to
    a call. It sends the call itself whole, so its loops can go on without those. A missing answer is another matter.
    """
    needed = None
    leads_to_call = False
    for position, item in reversed(list(enumerate(items))):
        if not isinstance(item, ItemReference):
            leads_to_call = isinstance(item, FunctionCallItem | CustomCallItem)
        elif not (item.id.startswith("rs_") or (item.id.startswith("msg_") and leads_to_call)):
            needed = position
    return needed


def links_in(items: Iterable[Item]) -> list[Link]:
    """Returns the files that must be fetched before the items are converted."""
    parts: list[InputText | InputRefusal | InputImage] = []
    for item in items:
        if isinstance(item, MessageItem | CallOutputItem):
            parts += item.content if isinstance(item, MessageItem) else item.output
    return [part.image_url for part in parts if isinstance(part, InputImage) and isinstance(part.image_url, Link)]
