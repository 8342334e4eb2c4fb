"""The messages of a Messages request, and their conversion into a conversation's."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from quartet_server.gateway.agents.fields import AS_STRING, FileOrLink, OpenSchema, as_parts, file_of
from quartet_server.gateway.agents.history import History, Part
from quartet_server.gateway.agents.seals import unseal
from quartet_server.gateway.http.fetch import Link
from quartet_server.gateway.http.inline_files import from_base64
from quartet_server.gateway.text.conversation import Image, PastCall, Text

CONTENT_TAGS = {
    "content": (
        "a block's type must be text, image, document, tool_use, tool_result, thinking or redacted_thinking, "
        "and in a tool's result one of the first three"
    )
}
# Claude Code begins its system prompt with this line. It differs in each request, so no prefix would ever be found.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


def _blocks(block: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: as_parts(value, "text"), json_schema_input_type=str | list[block])


def _decode(value: object) -> bytes:
    if not isinstance(value, str):
        raise ValueError("input should be a string")
    return from_base64(value)


class TextBlock(OpenSchema):
    """A block that is text."""

    type: Literal["text"]
    text: str

    def to_part(self) -> Text:
        return Text(self.text)

    def to_system_part(self) -> Text:
        return Text(_BILLING_HEADER.sub("", self.text))


class _Source(OpenSchema):
    @field_validator("type", mode="before", check_fields=False)
    @classmethod
    def _refuse_a_stored_file(cls, value: object) -> object:
        if value == "file":
            raise ValueError("files are not stored, so send the file's content")
        return value


class ImageSource(_Source):
    """An image's `source`. Its stated `media_type` is not trusted."""

    type: Literal["base64", "url"]
    data: Annotated[bytes | None, PlainValidator(_decode), AS_STRING] = None
    url: FileOrLink | None = None

    def check(self) -> None:
        if self.type == "url" and self.url is None:
            raise self.wrong("url", 'the type "url" needs it')
        if self.type == "base64" and self.data is None:
            raise self.wrong("data", 'the type "base64" needs it')

    @property
    def file(self) -> bytes | Link:
        return (self.url if self.type == "url" else self.data) or b""


class ImageBlock(OpenSchema):
    """A block that is an image."""

    type: Literal["image"]
    source: ImageSource

    def to_part(self) -> Image:
        return Image(file_of(self.source.file))


class DocumentSource(_Source):
    """A document's `source`."""

    type: Annotated[str, Field(json_schema_extra={"const": "text"})]
    data: str = ""

    def check(self) -> None:
        if self.type != "text":
            raise self.wrong("type", "a document must be plain text. Send a PDF as its text, or its pages as images")


class DocumentBlock(OpenSchema):
    """A block that is a plain text with a title."""

    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def to_part(self) -> Text:
        return Text("\n\n".join(filter(None, (self.title, self.context, self.source.data))))


class ThinkingBlock(OpenSchema):
    """An earlier thought. If it was not displayed, it is in the signature."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(OpenSchema):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})


_Shown = TextBlock | ImageBlock | DocumentBlock
_ResultBlock = Annotated[_Shown, Field(discriminator="type")]


class ToolResultBlock(OpenSchema):
    """The result of a call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultBlock], Field(fail_fast=True), _blocks(_ResultBlock)] = Field([])
    is_error: bool = False

    def to_parts(self) -> list[Part]:
        """Chat templates have no field for a failure, so it is said in words."""
        parts: list[Part] = [block.to_part() for block in self.content]
        return [Text("The tool failed."), *parts] if self.is_error else parts


_Block = Annotated[_Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]
SystemBlocks = Annotated[list[TextBlock], Field(fail_fast=True), _blocks(TextBlock)]


class AnthropicMessage(OpenSchema):
    """An item of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), _blocks(_Block)]

    def check(self) -> None:
        for number, block in enumerate(self.content):
            role = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if not isinstance(block, _Shown) and self.role != role:
                raise self.wrong(
                    f"content[{number}]", f'a {block.type} block belongs in a message of the role "{role}"'
                )

    def add_to(self, history: History) -> None:
        """Results go first, since chat templates want them right after their calls."""
        for block in sorted(self.content, key=lambda block: not isinstance(block, ToolResultBlock)):
            if isinstance(block, ToolResultBlock):
                history.give_result(block.tool_use_id, block.to_parts())
            elif isinstance(block, ToolUseBlock):
                history.call(PastCall(block.id, block.name, block.input))
            elif isinstance(block, ThinkingBlock):
                history.think(block.thinking or unseal(block.signature))
            else:
                history.say(self.role, [block.to_part()])


def links_in(messages: Iterable[AnthropicMessage]) -> Iterator[Link]:
    """Yields the files that must be fetched before the messages are converted."""
    for outer in (block for message in messages for block in message.content):
        for block in outer.content if isinstance(outer, ToolResultBlock) else [outer]:
            if isinstance(block, ImageBlock) and isinstance(block.source.file, Link):
                yield block.source.file
