"""The fields of a chat request that shape its answer: tools, and the response's format."""

from typing import Annotated, Any, Literal

from pydantic import Field

from quartet_server.gateway.http.validation import Fields

Schema = dict[str, Any]


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[-\w.:]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Fields):
    HARMLESS = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function

    @property
    def shown(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude={"strict"}, exclude_none=True)}


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, fail_fast=True)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def check(self) -> None:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise self.wrong(name, f'it goes with the type "{name}", which needs it')

    @property
    def names(self) -> list[str] | None:
        """Of the tools that it allows, if not all."""
        if self.allowed_tools:
            return [tool.function.name for tool in self.allowed_tools.tools]
        return [self.function.name] if self.function else None

    @property
    def forced(self) -> bool:
        return (self.allowed_tools.mode if self.allowed_tools else self.type) in ("required", "function")


class JsonSchema(Fields):
    # The schema is enforced whether or not it is strict, and is not in the prompt.
    HARMLESS = frozenset({"name", "description", "strict"})

    schema_: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def check(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise self.wrong("json_schema", 'it goes with the type "json_schema", which needs it')

    @property
    def wanted(self) -> Schema | None:
        return None if self.type == "text" else (self.json_schema or JsonSchema()).schema_
