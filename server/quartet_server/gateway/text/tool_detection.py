"""What a chat template can do with tools, found by having it show an example."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.tool_parser import FORMATS, HERMES, CallFormat, ToolCallParser
from quartet_server.wire.errors import ServingError

_NAME = "example_function"
_ARGUMENT = "example_argument"
_RESULT = "example_result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "An example.", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _NAME, "arguments": {"x": _ARGUMENT}}}


@dataclass(frozen=True)
class ToolSupport:
    """What a template puts in a prompt: the tools on offer, earlier calls, and their results."""

    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    call_format: CallFormat | None
    """How the model writes a call, or None if that is in no format that the gateway can read."""

    @classmethod
    def of(cls, template: ChatTemplate, takes_parts: bool) -> Self:
        def message(role: str, text: str, **fields: object) -> dict[str, Any]:
            return {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text, **fields}

        def render(*messages: dict[str, Any]) -> str:
            with suppress(ServingError):
                return template.render(messages, [_TOOL])
            return ""

        question = message("user", "Hello.")
        call = message("assistant", "", tool_calls=[_CALL])
        result = message("tool", _RESULT, tool_call_id=_CALL["id"])
        before_call = render(question)
        after_call = render(question, call, result)
        shows_calls = _ARGUMENT in after_call
        if shows_calls:
            call_format = next((known for known in FORMATS if _is_written_in(known, after_call)), None)
        else:  # some templates only tell the model how to write a call
            call_format = HERMES if HERMES.opener in before_call else None
        return cls(_NAME in before_call, shows_calls, _RESULT in after_call, call_format)


def _is_written_in(call_format: CallFormat, prompt: str) -> bool:
    """Says whether the example call in a prompt can be read back in this format."""
    end = prompt.index(_ARGUMENT)
    start = prompt.rfind('{"name"' if call_format.bare else call_format.opener, 0, end)
    if start < 0:
        return False
    _, calls = ToolCallParser(call_format, [_NAME]).push(prompt[start:])
    before_arguments = "[ARGS]" if call_format.named else f'"{call_format.arguments_key}"'
    return before_arguments in prompt[start:end] and any(_ARGUMENT in call.arguments for call in calls)
