"""The body of `POST /v1/responses`, and its conversion into a `Conversation`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quartet_server.gateway.agents.fields import AgentRequest, OpenSchema, nested_in, part_count
from quartet_server.gateway.agents.history import History
from quartet_server.gateway.http.validation import Integer, limits_of
from quartet_server.gateway.responses.items import (
    ITEM_TAGS,
    AdditionalToolsItem,
    Item,
    SaidItem,
    first_needed_reference,
)
from quartet_server.gateway.responses.tools import OfferedTool, ResponsesTool, ResponsesToolChoice, offered_tools
from quartet_server.gateway.text.conversation import (
    Conversation,
    FieldNames,
    GenerationOptions,
    ReasoningOptions,
    Schema,
    Text,
    ToolOptions,
)

FIELD_NAMES = FieldNames(
    messages="input", tools="tools", tool_choice="tool_choice", response_schema="text.format", speech=""
)
SEND_IT_ALL = "Send the whole conversation in `input`, as clients do when `store` is false"
_NO_LOGPROBS = "is not supported here. /v1/chat/completions gives log-probabilities"
_REFUSALS = {
    "previous_response_id": f"is not supported, since responses are not stored. {SEND_IT_ALL}",
    "conversation": f"is not supported, since conversations are not stored. {SEND_IT_ALL}",
    "prompt": "is not supported, since prompts are not stored. Send its text in `instructions`",
    "background": "is not supported, since responses are not stored. Set `stream` to follow a long one",
    "top_logprobs": _NO_LOGPROBS,
    "moderation": "is not supported",
}
_PART_LISTS = ("content", "output", "summary")
_Items = list[Annotated[Item, Field(discriminator="type")]]


class TextFormat(OpenSchema):
    """The `format` of a request's `text`. A schema is enforced whether or not it is strict."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = Field(default="response", max_length=128)
    schema_: Schema | None = Field(default=None, alias="schema")

    def check(self) -> None:
        if self.type == "json_schema" and self.schema_ is None:
            raise self.wrong("schema", 'the type "json_schema" needs it')

    @property
    def answer_schema(self) -> Schema | None:
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.schema_}[self.type]

    def echo(self) -> dict[str, object]:
        """Returns it as a response repeats it."""
        details = {"name": self.name, "schema": self.schema_} if self.type == "json_schema" else {}
        return {"type": self.type, **details}


class TextOptions(OpenSchema):
    """A request's `text`."""

    format: TextFormat = TextFormat(type="text")


class ResponsesReasoning(OpenSchema):
    """A request's `reasoning`. The thought is always given whole, so `summary` makes no difference."""

    effort: str | None = Field(default=None, pattern=r"^[a-z]{1,16}$")

    def to_options(self) -> ReasoningOptions:
        if self.effort == "none":
            return ReasoningOptions(enabled=False)
        return ReasoningOptions(enabled=True, effort=self.effort) if self.effort else ReasoningOptions()


class ResponsesRequest(AgentRequest):
    """A request as the clients of OpenAI's Responses API send it."""

    HISTORY_FIELD = "input"
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = dict.fromkeys(_REFUSALS, (False,))
    TAGGED_LISTS: ClassVar[Mapping[str, str]] = ITEM_TAGS

    input: _Items = Field([], fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(default=None, ge=1)
    tools: list[ResponsesTool] = Field([], fail_fast=True)
    tool_choice: ResponsesToolChoice = ResponsesToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )

    @classmethod
    def _why_refused(cls, name: str) -> str:
        return _REFUSALS[name]

    @field_validator("input", mode="before", json_schema_input_type=str | _Items)
    @classmethod
    def _as_typed_items(cls, value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("input should be a string or a list of items")
        items = [{"role": "user", "content": value}] if isinstance(value, str) else value
        return [_with_type(item) for item in items]

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["none", "auto", "required"] | ResponsesToolChoice
    )
    @classmethod
    def _allow_a_word(cls, value: object) -> object:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_too_much(cls, body: Any, info: ValidationInfo) -> Any:
        limits = limits_of(info)
        items = nested_in([body], "input")
        cls.check_parts("input", part_count(items, *_PART_LISTS), nested_in(items, *_PART_LISTS), "input_image", limits)
        schemas = {name: body.get(name) for name in ("tools", "text", "tool_choice")}
        cls.check_schemas({**schemas, "input": nested_in(items, "tools")}, limits)
        return body

    def check(self) -> None:
        position = first_needed_reference(self.input)
        if position is not None:
            raise self.wrong(f"input[{position}]", f"items are not stored, so none can be referred to. {SEND_IT_ALL}")
        if not self.instructions and not any(isinstance(item, SaidItem) for item in self.input):
            raise self.wrong("input", "there must be a message")
        if "message.output_text.logprobs" in self.include:
            raise self.wrong("include", f"message.output_text.logprobs {_NO_LOGPROBS}")
        names = {tool.definition.name for tool in self.offered}
        if len(names) < len(self.offered):
            raise self.wrong("tools", "two have the same name")
        allowed = self.tool_choice.allowed_names
        if not names.issuperset(allowed or ()) or (self.tool_choice.forces_call and not self._tool_options().allowed):
            raise self.wrong("tool_choice", "it asks for a tool that is not a function or a custom tool in `tools`")

    @cached_property
    def offered(self) -> list[OfferedTool]:
        added = [tool for item in self.input if isinstance(item, AdditionalToolsItem) for tool in item.tools]
        return list(offered_tools(self.tools + added))

    def to_conversation(self) -> Conversation:
        """Converts the request, once its remote files have been fetched."""
        history = History()
        if self.instructions:
            history.say("system", [Text(self.instructions)])
        for item in self.input:
            if isinstance(item, SaidItem):
                item.add_to(history)
        return Conversation(
            model=self.model,
            messages=history.messages(),
            options=GenerationOptions(
                self.sampling, max_tokens=self.max_output_tokens, streamed=self.stream, unsaid=self.unsaid_sampling
            ),
            field_names=FIELD_NAMES,
            tools=self._tool_options(),
            response_schema=self.text.format.answer_schema,
            reasoning=self.reasoning.to_options(),
        )

    def _tool_options(self) -> ToolOptions:
        return ToolOptions(
            definitions=[tool.definition for tool in self.offered],
            allowed_names=self.tool_choice.allowed_names,
            required=self.tool_choice.forces_call,
            single_call=self.tool_choice.names_one or not self.parallel_tool_calls,
            stream_arguments=True,
        )


def _with_type(item: object) -> object:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return {**item, "type": "item_reference" if "id" in item and "role" not in item else "message"}
