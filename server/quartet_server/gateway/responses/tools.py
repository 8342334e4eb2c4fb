"""The tools of a Responses request. A model knows only functions, so each kind of tool is shown to it as those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Discriminator, Field, Tag

from quartet_server.gateway.agents.fields import OpenSchema, ToolName
from quartet_server.gateway.text.conversation import Schema, ToolDefinition

_INPUT = "input"
_CUSTOM_PARAMETERS: Schema = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


def flat_name(namespace: str | None, name: str) -> str:
    """Returns what the model calls a tool. A dot would not do, since some forms of call give it a meaning."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> dict[str, Any]:
    """Returns the arguments of the function that stands for a custom tool."""
    return {_INPUT: text}


def custom_input(arguments: str) -> str | None:
    """Returns a custom tool's input, or None if the model has not written one."""
    text = msgspec.json.decode(arguments).get(_INPUT)
    return text if isinstance(text, str) else None


class FunctionTool(OpenSchema):
    """A tool that takes JSON."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def to_definition(self, name: str, preface: str) -> ToolDefinition:
        return ToolDefinition(name, _paragraphs(preface, self.description), self.parameters, self.strict)


class CustomToolFormat(OpenSchema):
    """What a custom tool's input looks like. The model is told of a grammar, and is not held to it."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(OpenSchema):
    """A tool that takes one text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomToolFormat = CustomToolFormat(type="text")

    def to_definition(self, name: str, preface: str) -> ToolDefinition:
        grammar = self.format.definition
        rule = grammar and f"`{_INPUT}` must follow this {self.format.syntax} grammar:\n{grammar}"
        return ToolDefinition(name, _paragraphs(preface, self.description, rule), _CUSTOM_PARAMETERS)


class NamespaceTool(OpenSchema):
    """A group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(fail_fast=True)


class HostedTool(OpenSchema):
    """A tool that only OpenAI's models know, such as `web_search`. Codex always offers some, so they are left out."""

    type: str


def _tool_kind(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind) if kind in ("function", "custom", "namespace") else "hosted"


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


@dataclass(frozen=True)
class OfferedTool:
    """One tool, as the client and as the model know it."""

    namespace: str | None
    tool: FunctionTool | CustomTool
    definition: ToolDefinition


def offered_tools(tools: list[ResponsesTool]) -> Iterator[OfferedTool]:
    """Yields the tools that the model is shown. A namespace is described once, with its first tool."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for number, member in enumerate(tool.tools):
                preface = "" if number else tool.description
                yield OfferedTool(tool.name, member, member.to_definition(flat_name(tool.name, member.name), preface))
        elif not isinstance(tool, HostedTool):
            yield OfferedTool(None, tool, tool.to_definition(tool.name, ""))


class NamedTool(OpenSchema):
    """An item of the `tools` of a `tool_choice`."""

    type: str
    name: str | None = None
    namespace: str | None = None


class ResponsesToolChoice(OpenSchema):
    """A request's `tool_choice`. A bare word, such as `auto`, becomes its `type`."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    allowed: list[NamedTool] = Field([], alias="tools", fail_fast=True)

    def check(self) -> None:
        if self.names_one and not self.name:
            raise self.wrong("name", f'the type "{self.type}" needs it')

    @property
    def names_one(self) -> bool:
        return self.type in ("function", "custom")

    @property
    def forces_call(self) -> bool:
        return self.names_one or (self.mode if self.type == "allowed_tools" else self.type) == "required"

    @property
    def allowed_names(self) -> set[str] | None:
        """The model's names for the tools that the answer may call, or None if it may call them all."""
        if self.type in ("auto", "required"):
            return None
        if self.type == "none":
            return set()
        named = [self] if self.names_one else [tool for tool in self.allowed if tool.type in ("function", "custom")]
        return {flat_name(tool.namespace, tool.name or "") for tool in named}

    def echo(self) -> object:
        """Returns it as a response repeats it."""
        if self.type == "allowed_tools":
            tools = [tool.model_dump(exclude_none=True) for tool in self.allowed]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.names_one else self.type


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
