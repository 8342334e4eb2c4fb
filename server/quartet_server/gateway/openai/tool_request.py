"""The fields of a chat request that shape its answer: tools, and the response's format."""

from typing import Annotated, Literal

from pydantic import Field, Json

from quartet_server.gateway.http.validation import RequestSchema
from quartet_server.gateway.text.conversation import Schema, TextPattern, ToolDefinition

MAX_GRAMMAR_CHARACTERS = 32_768


class Function(RequestSchema):
    """The `function` of a tool, or of a `tool_choice` that names one."""

    name: Annotated[str, Field(pattern=r"^[-\w.:]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(RequestSchema):
    """An item of `tools`."""

    HARMLESS = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function

    def to_definition(self) -> ToolDefinition:
        function = self.function
        return ToolDefinition(function.name, function.description, function.parameters, function.strict)


class AllowedTools(RequestSchema):
    """The subset of `tools` that a `tool_choice` allows."""

    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, fail_fast=True)


class ToolChoice(RequestSchema):
    """A request's `tool_choice`. A bare word, such as `auto`, becomes its `type`."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def check(self) -> None:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise self.wrong(name, f'it goes with the type "{name}", which needs it')

    @property
    def allowed_names(self) -> list[str] | None:
        """The names of the tools that the answer may call, or None if it may call them all."""
        if self.type == "none":
            return []
        if self.allowed_tools:
            return [tool.function.name for tool in self.allowed_tools.tools]
        return [self.function.name] if self.function else None

    @property
    def forces_call(self) -> bool:
        mode = self.allowed_tools.mode if self.allowed_tools else self.type
        return mode in ("required", "function")


class JsonSchema(RequestSchema):
    """The `json_schema` of a `response_format`."""

    # The schema is enforced whether or not it is strict, and is not in the prompt.
    HARMLESS = frozenset({"name", "description", "strict"})

    schema_: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(RequestSchema):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def check(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise self.wrong("json_schema", 'it goes with the type "json_schema", which needs it')

    @property
    def answer_schema(self) -> Schema | None:
        """The schema that the answer must match, or None for free text."""
        return None if self.type == "text" else (self.json_schema or JsonSchema()).schema_


class StructuredOutputs(RequestSchema):
    """vLLM's `structured_outputs`, which has one of these."""

    HARMLESS = frozenset({"disable_any_whitespace", "disable_fallback"})

    json_: Schema | Json[Schema] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)

    def check(self) -> None:
        given = [self.json_, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(value is not None for value in given) != 1:
            raise self.wrong("json", "exactly one of `json`, `json_object`, `regex`, `choice` and `grammar` is needed")

    @property
    def answer_schema(self) -> Schema | None:
        return {"type": "object"} if self.json_object else self.json_

    @property
    def pattern(self) -> TextPattern | None:
        if self.choice:
            return TextPattern("choice", self.choice)
        if self.regex is not None:
            return TextPattern("regex", [self.regex])
        return None if self.grammar is None else TextPattern("grammar", [self.grammar])
