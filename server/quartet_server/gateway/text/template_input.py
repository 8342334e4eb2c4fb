"""Puts a conversation in the form that transformers gives a chat template, with every text of the user's quoted."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from quartet_server.gateway.text.conversation import (
    ChatMessage,
    Conversation,
    PastCall,
    Recording,
    Text,
    ToolDefinition,
)
from quartet_server.gateway.text.forms.history import assistant_fields, shown_id
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.wire.errors import ServingError

_MAX_NESTING = 200  # well within Python's limit on recursion
_TOOLS_INTRODUCTION = "You can call these tools, each of which is given with the JSON Schema of its arguments:"
_EXAMPLE_CALL = ("the_tool", {"an_argument": "its value"})


class TemplateInput:
    """What a template leaves out of tools, calls and results is written as text, in the form that its model knows."""

    def __init__(self, model: ServedModel, conversation: Conversation, transcripts: Sequence[str] | None) -> None:
        self._model = model
        self._form = model.form
        self._conversation = conversation
        self._quote = model.tokenizer.quote
        self._transcripts = None if transcripts is None else iter(transcripts)
        self._tool_names = {call.id: call.name for message in conversation.messages for call in message.tool_calls}

    def tools(self) -> list[Any]:
        return [self._tool(tool) for tool in self._conversation.tools.shown]

    def variables(self) -> dict[str, Any]:
        """Templates have two names for the switch of thinking. The request's own variables come before all others."""
        reasoning = self._conversation.reasoning
        variables: dict[str, Any] = {}
        if reasoning.enabled is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), reasoning.enabled)
        if reasoning.effort and reasoning.enabled is not False:
            variables["reasoning_effort"] = reasoning.effort
        quoted: dict[str, Any] = self._quoted(variables | dict(self._conversation.template_variables))
        return quoted

    def messages(self) -> list[dict[str, Any]]:
        """Call this once, since each recording takes the next transcript."""
        messages = [(message, self._parts(message)) for message in self._conversation.messages]
        if self._conversation.tools.shown and not self._form.shows_tools:
            if messages[0][0].role != "system":
                messages.insert(0, (ChatMessage("system", []), []))
            messages[0][1].append(_text_part(self._tools_as_text()))
        return [self._message(message, parts) for message, parts in messages]

    def _tool(self, tool: ToolDefinition) -> Any:
        fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return self._quoted({"type": "function", "function": function}, depth=1)

    def _tools_as_text(self) -> str:
        assert self._form.calls
        tools = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools()]
        return "\n".join([_TOOLS_INTRODUCTION, *tools, "Write a call so:", self._form.calls.write([_EXAMPLE_CALL])])

    def _parts(self, message: ChatMessage) -> list[dict[str, str]]:
        # A system message may explain the markers, and templates look for a thought in an assistant's text.
        keeps_markers = message.role not in ("user", "tool")
        parts = []
        for part in message.parts:
            if isinstance(part, Text):
                parts.append(_text_part(self._quote(part.text, keeps_markers)))
            elif not isinstance(part, Recording):
                parts.append({"type": part.KIND})
            elif self._transcripts is not None:
                parts.append(_text_part(self._quote(next(self._transcripts))))
            else:
                parts.append({"type": self._model.card.audio_part})
        return parts

    def _message(self, message: ChatMessage, parts: list[dict[str, str]]) -> dict[str, Any]:
        form = self._form
        role = message.role
        calls = [self._quoted([call.id, call.name, _argument_values(call)]) for call in message.tool_calls]
        if calls and form.calls and not form.shows_calls:
            written = form.calls.write([(name, arguments) for _, name, arguments in calls])
            parts = [*(part for part in parts if part.get("text") != ""), _text_part(written)]
            calls = []
        if role == "tool" and not form.shows_results:
            role = "user"
            parts = [_text_part("<tool_response>"), *parts, _text_part("</tool_response>")]
        content = parts if self._model.takes_parts else "\n".join(map(self._as_text, parts))
        fields = {"role": role, "content": content}
        name = message.name or self._tool_names.get(message.tool_call_id or "")  # some templates name a result's tool
        if name:
            fields["name"] = self._quote(name)
        if message.tool_call_id:
            fields["tool_call_id"] = shown_id(form.quirks, self._quote(message.tool_call_id))
        if role == "assistant":
            fields |= assistant_fields(form.quirks, content, self._quoted(message.reasoning), calls)
        return fields

    def _as_text(self, part: dict[str, str]) -> str:
        card = self._model.card
        if part["type"] == "text":
            return part["text"]
        return {"image": card.image_token, "video": card.video_token}.get(part["type"], card.audio_token) or ""

    def _quoted(self, value: Any, depth: int = 0) -> Any:
        """Returns a JSON value with every text in it quoted."""
        if depth > _MAX_NESTING:
            message = (
                f"A tool call's arguments, or a template's variables, are nested more than {_MAX_NESTING} levels deep."
            )
            raise ServingError(400, message, param=self._conversation.field_names.messages)
        if isinstance(value, dict):
            return {self._quote(key): self._quoted(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quoted(item, depth + 1) for item in value]
        return self._quote(value) if isinstance(value, str) else value


def _argument_values(call: PastCall) -> object:
    """Returns the object that templates take. What a model once wrote wrongly is shown as the text that it was."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        return msgspec.json.decode(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
