"""The bodies of `POST /v1/messages` and of its `count_tokens`, and their conversion into a `Conversation`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quartet_server.gateway.agents.fields import AgentRequest, OpenSchema, ToolName, nested_in, part_count
from quartet_server.gateway.agents.history import History
from quartet_server.gateway.anthropic.content import CONTENT_TAGS, AnthropicMessage, SystemBlocks
from quartet_server.gateway.http.validation import Integer, limits_of
from quartet_server.gateway.text.conversation import (
    Conversation,
    FieldNames,
    GenerationOptions,
    ReasoningOptions,
    Schema,
    ToolDefinition,
    ToolOptions,
)

MAX_STOPS = 32
MAX_STOP_LENGTH = 1000
FIELD_NAMES = FieldNames(
    messages="messages", tools="tools", tool_choice="tool_choice", response_schema="output_config.format", speech=""
)
_REFUSALS = {
    "thread": "is not supported, since conversations are not stored. Send the whole conversation in `messages`",
    "compaction": "is not supported. Ask the model for a summary in an ordinary message",
    "container": "is not supported, since nothing is stored and no code is run",
    "mcp_servers": "is not supported. Connect to them in the client, and send their tools in `tools`",
}
_SCHEMA_FIELDS = ("tools", "output_config", "output_format")


class AnthropicTool(OpenSchema):
    """An item of `tools`."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool = False

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_a_built_in_tool(cls, value: object) -> object:
        if value != "custom":
            raise ValueError("Anthropic's built-in tools are not supported. Describe the tool with an `input_schema`")
        return value


class AnthropicToolChoice(OpenSchema):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(OpenSchema):
    """A request's `thinking`. Any type but the first two, such as `adaptive`, leaves it to the model."""

    type: str
    budget_tokens: Integer | None = Field(default=None, ge=0, lt=2**31)
    display: str = "summarized"


class OutputFormat(OpenSchema):
    """The schema that the answer must match."""

    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(OpenSchema):
    """A request's `output_config`."""

    effort: str | None = Field(default=None, pattern=r"^[a-z]{1,16}$")
    format: OutputFormat | None = None


class CountTokensRequest(AgentRequest):
    """All of a request that bears on its prompt."""

    HISTORY_FIELD = "messages"
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = dict.fromkeys(_REFUSALS, ())
    TAGGED_LISTS: ClassVar[Mapping[str, str]] = CONTENT_TAGS

    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: SystemBlocks = Field([])
    tools: list[AnthropicTool] = Field([], fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """Where earlier SDKs put `output_config.format`."""

    @classmethod
    def _why_refused(cls, name: str) -> str:
        return _REFUSALS[name]

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_too_much(cls, body: Any, info: ValidationInfo) -> Any:
        limits = limits_of(info)
        messages = nested_in([body], "messages", "system")
        blocks = nested_in(messages, "content")
        in_results = nested_in(blocks, "content")
        count = part_count(messages, "content") + part_count(blocks, "content") - len(blocks)
        cls.check_parts("messages", count, blocks + in_results, "image", limits)
        cls.check_schemas({name: body.get(name) for name in _SCHEMA_FIELDS}, limits)
        return body

    def check(self) -> None:
        if not any(message.content for message in self.messages):
            raise self.wrong("messages", "none has any content")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise self.wrong("tools", "two have the same name")
        tools = self._tool_options()
        if tools.required and not tools.allowed:
            raise self.wrong("tool_choice", "it asks for a tool that is not in `tools`")

    def to_conversation(self) -> Conversation:
        """Converts the request, once its remote files have been fetched."""
        history = History()
        system = [block.to_system_part() for block in self.system]
        if any(part.text for part in system):
            history.say("system", system)
        for message in self.messages:
            message.add_to(history)
        messages = history.messages()
        output_format = self.output_config.format or self.output_format
        return Conversation(
            model=self.model,
            messages=messages,
            options=self._generation_options(),
            field_names=FIELD_NAMES,
            tools=self._tool_options(),
            response_schema=output_format.schema_ if output_format else None,
            reasoning=ReasoningOptions(
                enabled={"enabled": True, "disabled": False}.get(self.thinking.type),
                effort=self.output_config.effort,
                budget=self.thinking.budget_tokens,
            ),
            continues_last_message=bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )

    def _generation_options(self) -> GenerationOptions:
        return GenerationOptions(self.sampling)

    def _tool_options(self) -> ToolOptions:
        choice = self.tool_choice
        allowed_names: dict[str, list[str]] = {"none": [], "tool": [choice.name]}
        return ToolOptions(
            definitions=[
                ToolDefinition(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
            ],
            allowed_names=allowed_names.get(choice.type),
            required=choice.type in ("any", "tool"),
            single_call=choice.type == "tool" or choice.disable_parallel_tool_use,
            stream_arguments=True,
        )


class MessagesRequest(CountTokensRequest):
    """A request as Anthropic's clients send it."""

    max_tokens: Integer = Field(ge=1)
    stop_sequences: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOPS, fail_fast=True
    )

    def _generation_options(self) -> GenerationOptions:
        return GenerationOptions(
            self.sampling,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            streamed=self.stream,
            unsaid=self.unsaid_sampling,
        )
