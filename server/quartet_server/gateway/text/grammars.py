"""The grammar, in llguidance's Lark, that holds an answer to its conversation's tools and response schema."""

import json
from dataclasses import dataclass

from quartet_server.gateway.text.conversation import Conversation, Schema, ToolDefinition
from quartet_server.gateway.text.schema_depth import reference_depth
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.gateway.text.tool_parser import HERMES, CallFormat
from quartet_server.wire.errors import ServingError

MAX_REFERENCE_DEPTH = 256

# With free white space, a model that would rather write something else can put that off for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Grammar:
    """A grammar that has not been compiled yet. `schema_check` finds out whether it can be."""

    text: str
    json_rules: dict[str, list[str]]
    """The parts of the text that hold the caller's schemas, by the field that they came in."""


def cannot_enforce(param: str, cause: str) -> ServingError:
    return ServingError(400, f"`{param}`: a schema cannot be enforced: {cause}", code="invalid_schema", param=param)


def grammar_of(conversation: Conversation, call_format: CallFormat, tokenizer: ModelTokenizer) -> Grammar | None:
    """Returns None where the model may write what it likes, so that its answer is the one that transformers gives."""
    tools = conversation.tools.allowed
    schema = conversation.response_schema
    call_required = conversation.tools.required
    allows_free_text = schema is None and not call_required
    if allows_free_text and not any(tool.strict for tool in tools):
        return None
    alternatives = []
    rules = []
    json_rules = {}
    if schema is not None:
        answer = _json_rule(schema, conversation.field_names.response_schema, strict=True)
        json_rules[conversation.field_names.response_schema] = [answer]
        rules.append(f"answer: {answer}")
        if not call_required:
            alternatives.append("answer")
    if tools:
        call_grammar = _CallGrammar(call_format, tokenizer, conversation.field_names.tools)
        rules += call_grammar.call_rules(tools, conversation.tools.single_call)
        json_rules[conversation.field_names.tools] = call_grammar.json_rules
        if allows_free_text:
            alternatives.append("free")
            rules += call_grammar.free_text_rules()
        else:
            alternatives.append("opener calls")
    return Grammar("\n".join([f"start: {' | '.join(alternatives)}", *rules]), json_rules)


class _CallGrammar:
    """Writes the rules for tool calls in one family's format."""

    def __init__(self, call_format: CallFormat, tokenizer: ModelTokenizer, param: str) -> None:
        self._format = call_format
        self._tokenizer = tokenizer
        self._param = param
        self.json_rules: list[str] = []
        """The rule for the arguments of each tool that `call_rules` was given."""

    def call_rules(self, tools: list[ToolDefinition], single_call: bool) -> list[str]:
        """Defines `opener`, and `calls`, which is all that follows the first opener."""
        opener = _literal("") if self._format.bare else self._marker(self._format.opener)
        first_call, next_call = self._call_sequence()
        further_calls = "" if single_call else f"({next_call})*"
        ending = _literal("]") if self._format.listed else ""
        return [
            f"opener: {opener}",
            f"calls: {first_call} {further_calls} {ending}",
            f"call: {' | '.join(f'call{number}' for number in range(len(tools)))}",
            *(rule for number, tool in enumerate(tools) for rule in self._tool_rules(number, tool)),
        ]

    def free_text_rules(self) -> list[str]:
        """Defines `free`, which is any text, except that one that opens a call has to go on with it."""
        if self._format.bare:
            return [r"free: /\s*[^{\s](?s:.*)/ | calls"]
        opener = _literal(self._format.opener)
        plain = f"PLAIN: /(?s:.+)/ & ~(/(?s:.*)/ {opener} /(?s:.*)/)"
        if self._marker(self._format.opener) != opener:  # the opener is a token of its own
            return ["free: PLAIN | PLAIN? opener calls", plain]
        return ["free: PLAIN | opened calls", f"opened[lazy]: /(?s:.*)/ {opener}", plain]

    def _call_sequence(self) -> tuple[str, str]:
        """Returns the expressions for the first call and for each one after it."""
        if self._format is HERMES:
            first_call = rf'"\n" call "\n" {self._marker(self._format.closer)}'
            return first_call, rf'"\n" opener {first_call}'
        if self._format.listed:
            return '" "? "[" call', '", " call'
        if self._format.bare:
            return "call", '"; " call'
        return "call", "opener call"

    def _tool_rules(self, number: int, tool: ToolDefinition) -> list[str]:
        arguments = f"arguments{number}"
        if self._format.named:
            call = f"{_literal(tool.name)} {self._marker('[ARGS]')} {arguments}"
        else:
            head = f'{{"name": "{tool.name}", "{self._format.arguments_key}": '
            call = f'{_literal(head)} {arguments} "}}"'
        json_rule = _json_rule(_arguments_schema(tool), self._param, tool.strict)
        self.json_rules.append(json_rule)
        return [f"{arguments}: {json_rule}", f"call{number}: {call}"]

    def _marker(self, text: str) -> str:
        """Returns a marker's token if the tokenizer has one for it, and otherwise its text."""
        token = self._tokenizer.added_token(text)
        return _literal(text) if token is None else f"<[{token}]>"


def _arguments_schema(tool: ToolDefinition) -> Schema:
    if not tool.parameters:
        return _NO_ARGUMENTS
    # A function takes the arguments that it names, though a schema allows others unless it says not.
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return {"type": "object", **closed, **tool.parameters}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: Schema, param: str, strict: bool) -> str:
    """Returns the rule for JSON of a schema. Unless `strict`, keywords that cannot be enforced are passed over."""
    depth = reference_depth(schema)
    if depth > MAX_REFERENCE_DEPTH:
        raise cannot_enforce(param, f"it is {depth} `$ref`s deep, and the limit is {MAX_REFERENCE_DEPTH}.")
    options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"
