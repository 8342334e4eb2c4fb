"""Has a chat template write example turns, whose parts are words that no template has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quartet_server.gateway.text.forms.description import json_type
from quartet_server.gateway.text.forms.history import assistant_fields
from quartet_server.gateway.text.template import ChatTemplate
from quartet_server.wire.errors import ServingError

QUESTION = "Qzquestion"
THOUGHT = "Qzthought"
ANSWER = "Qzanswer"
RESULT = "Qzresult"
NAMES = ("qzfirst", "qzsecond")
IDS = ("qzidentaa", "qzidentbb")  # Mistral's templates take only nine letters or digits
KEYS = ("qzkeya", "qzkeyb")
VALUES = ("qzvaluea", "qzvalueb")

ExampleCall = tuple[str, Mapping[str, Any]]


def tools_for(calls: Sequence[ExampleCall]) -> list[dict[str, Any]]:
    """Returns both example tools, with the parameters that these calls give them."""
    tools = []
    for name in NAMES:
        arguments = dict(calls).get(name) or {KEYS[0]: ""}
        properties = {key: {"type": json_type(value), "description": "Any."} for key, value in arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": []}
        tools.append({"name": name, "description": "An example.", "parameters": parameters})
    return tools


@dataclass(frozen=True)
class Examples:
    """Each method returns an empty text where the template refuses the example."""

    template: ChatTemplate
    takes_parts: bool
    quirks: frozenset[str] = frozenset()

    def prompt(self) -> str:
        """Returns the whole prompt for a question, with tools."""
        return self._render([], (), opens_answer=True)

    def prompt_end(self) -> str:
        return self.prompt().rpartition(QUESTION)[2]

    def turn(self, text: str = "", thought: str | None = None, calls: Sequence[ExampleCall] = ()) -> str:
        """Returns all that follows the question, when the assistant's turn is the last."""
        return self._render([self._assistant(text, thought, calls)], calls, opens_answer=False).rpartition(QUESTION)[2]

    def round_trip(self) -> str:
        """Returns all that follows the question, when a call and its result do."""
        calls = [(NAMES[0], {KEYS[0]: VALUES[0]})]
        result = {**self._message("tool", RESULT), "tool_call_id": IDS[0], "name": NAMES[0]}
        return self._render([self._assistant("", None, calls), result], calls, True).rpartition(QUESTION)[2]

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}

    def _assistant(self, text: str, thought: str | None, calls: Sequence[ExampleCall]) -> dict[str, Any]:
        message = self._message("assistant", text)
        with_ids = [(call_id, *call) for call_id, call in zip(IDS, calls, strict=False)]
        return message | assistant_fields(self.quirks, message["content"], thought, with_ids)

    def _render(self, messages: list[dict[str, Any]], calls: Sequence[ExampleCall], opens_answer: bool) -> str:
        tools = [{"type": "function", "function": tool} for tool in tools_for(calls)]
        try:
            return self.template.render([self._message("user", QUESTION), *messages], tools, opens_answer=opens_answer)
        except ServingError:
            return ""
