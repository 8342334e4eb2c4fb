"""What a chat template can do with tools, found by having it show an example."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.gateway.text.tool_parser import FORMATS, HERMES, CallFormat, CallReader
from quartet_server.wire.errors import ServingError

_NAME, _ARGUMENT, _RESULT = "example_function", "example_argument", "example_result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "An example.", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _NAME, "arguments": {"x": _ARGUMENT}}}


@dataclass(frozen=True)
class ToolSupport:
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    form: CallFormat | None

    @classmethod
    def of(cls, template: ChatTemplate, in_parts: bool) -> Self:
        def message(role: str, text: str, **more: object) -> dict[str, Any]:
            return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text, **more}

        def shown(*messages: dict[str, Any]) -> str:
            with suppress(ServingError):
                return template.render(messages, [_TOOL])
            return ""

        offer = shown(question := message("user", "Hello."))
        call, result = message("assistant", "", tool_calls=[_CALL]), message("tool", _RESULT, tool_call_id=_CALL["id"])
        used = shown(question, call, result)
        if _ARGUMENT in used:
            form = next((form for form in FORMATS if _is_written_in(form, used)), None)
        else:  # some only tell the model how to write a call
            form = HERMES if HERMES.opener in offer else None
        return cls(_NAME in offer, _ARGUMENT in used, _RESULT in used, form)


def _is_written_in(form: CallFormat, text: str) -> bool:
    end = text.index(_ARGUMENT)
    start = text.rfind('{"name"' if form.bare else form.opener, 0, end)
    _, calls = CallReader(form, [_NAME]).push(text[start:]) if start >= 0 else ("", [])
    marked = ("[ARGS]" if form.named else f'"{form.arguments}"') in text[start:end]
    return marked and any(_ARGUMENT in call.arguments for call in calls)
