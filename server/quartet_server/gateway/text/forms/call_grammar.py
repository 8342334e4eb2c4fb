"""The rules that hold tool calls to a model's own form, and their arguments to each tool's schema."""

from collections.abc import Sequence
from typing import Any

from quartet_server.gateway.text.conversation import Schema, ToolDefinition
from quartet_server.gateway.text.forms.description import CallForm, CallObject, JsonArguments, ListedArguments
from quartet_server.gateway.text.forms.lark import ANY_TEXT, LarkWriter, cannot_enforce, json_rule, literal
from quartet_server.gateway.text.forms.phrases import Phrase, is_marker, stripped, text_of
from quartet_server.gateway.text.forms.values import allowed_types, resolved

_NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
_MOST_COUNTED_CHARACTERS = 10_000


class CallGrammar:
    """Writes the rules for calls to some tools."""

    def __init__(self, form: CallForm, lark: LarkWriter, tools: Sequence[ToolDefinition], param: str) -> None:
        self._form = form
        self._lark = lark
        self._param = param
        self.json_rules: list[str] = []
        """The parts that hold the caller's schemas."""
        self._calls = {tool.name: lark.rule(self._call(tool)) for tool in tools}

    def calls(self, single: bool, opener: Phrase | None = None) -> str:
        """Returns the expression for all of an answer's calls. `opener` is what is left to write of the form's."""
        form = self._form
        first = self._any_call(form.opener * form.writes_opener if opener is None else opener)
        further = "" if single or form.between is None else f"{self._any_call(form.between)}*"
        return f"{first} {further} {self._lark.phrase(form.closer)}"

    def text_or_calls(self, single: bool, text_opener: Phrase) -> str:
        """Returns the expression for any text, except that one that opens a call has to go on with it."""
        form = self._form
        lark = self._lark
        opener = stripped(form.opener)
        opened_text = lark.phrase(text_opener)
        if not (form.trigger and form.writes_opener):
            starts = [opener[:2] if opener and form.writes_opener else ("{",)]
            return f"{opened_text} {lark.not_beginning(*starts)} | {self.calls(single)}"
        length = 1 if is_marker(opener[0]) else next(n for n in range(99) if form.trigger in text_of(opener[:n]))
        trigger = text_of(opener[:length])
        rest = self.calls(single, opener[length:] + form.opener[form.opener.index(opener[0]) + len(opener) :])
        if form.needs_opener:
            return f"{opened_text} {lark.without(trigger)} | {lark.through(trigger)} {rest}"
        # The other ways to begin a call must not pass as text, since the reader would take them as calls.
        starts = [("{",), ("[{",), *filter(None, [form.other_opener[:1]])]
        lead = lark.not_beginning(*starts, text=ANY_TEXT)
        alternatives = [lark.without(trigger, lark.not_beginning(*starts)), f"{lark.through(trigger, lead)} {rest}"]
        if form.other_opener:
            alternatives.append(self.calls(single, form.other_opener))
        return " | ".join(alternatives)

    def _any_call(self, lead: Phrase) -> str:
        return self._lark.rule(
            " | ".join(f"{self._lark.phrase(lead, name)} {rule}" for name, rule in self._calls.items())
        )

    def _call(self, tool: ToolDefinition) -> str:
        call = self._form.call
        schema = _arguments_schema(tool)
        if isinstance(call, CallObject):
            name = literal(tool.name)
            head = f'{{"{call.name_key}": {name}, "{call.arguments_key}": ' if call.name_key else f"{{{name}: "
            return f'{literal(head)} {self._json(schema, tool)} "}}"'
        head = f"{literal(tool.name)} {self._lark.phrase(call.after_name, tool.name)}"
        if isinstance(call, JsonArguments):
            return f"{head} {self._json(schema, tool)}"
        return f"{head} {self._listed(call, schema, tool)}"

    def _json(self, schema: Schema, tool: ToolDefinition) -> str:
        self.json_rules.append(json_rule(schema, self._param, tool.strict))
        return self._lark.rule(self.json_rules[-1])

    def _listed(self, form: ListedArguments, schema: Schema, tool: ToolDefinition) -> str:
        """The arguments come in the schema's order. Each has a rule as the first one given, and as a later one."""
        lark = self._lark
        self.json_rules.append(json_rule(schema, self._param, tool.strict))  # so that a wrong schema is refused
        top = resolved(schema, schema)
        properties = top.get("properties") if isinstance(top, dict) else None
        required = top.get("required") if isinstance(top, dict) else None
        as_first = as_later = '""'
        for key, value_schema in reversed(list(properties.items()) if isinstance(properties, dict) else []):
            value = self._value(form, value_schema if isinstance(value_schema, dict) else {}, schema, tool)
            entry = lark.rule(f"{lark.phrase((*form.before_key, key))} ({value})")
            is_optional = not (isinstance(required, list) and key in required)
            as_first = lark.rule(f"{entry} {as_later}" + f" | {as_first}" * is_optional)
            as_later = lark.rule(f"{lark.phrase(form.separator)} {entry} {as_later}" + f" | {as_later}" * is_optional)
        return as_first

    def _value(self, form: ListedArguments, schema: Schema, root: Schema, tool: ToolDefinition) -> str:
        """Returns the expression for all that follows a key. Only a string may be other than JSON."""
        lark = self._lark
        types = allowed_types(schema, root) or {"string", "object", "array", "number", "boolean", "null"}
        whole = {key: value for key, value in root.items() if key in ("$defs", "definitions")} | dict(schema)
        after_value = lark.phrase(form.after_value)
        has_json_strings = form.quote in ("'", '"')
        alternatives = []
        if "string" in types and not has_json_strings:
            start = lark.text(text_of(form.before_value["string"]) + (form.quote or ""))
            end = (form.quote or "") + text_of(form.after_value)
            alternatives.append(f"{start} {self._string(_string_schema(schema, root), end, tool)}")
            types = types - {"string"}
            whole = {**whole, "type": sorted(types)}
        if types:
            starts = " | ".join(sorted({lark.phrase(form.before_value.get(name, ())) for name in types}))
            alternatives.append(f"({starts}) {self._json(whole, tool)} {after_value}")
        return " | ".join(alternatives)

    def _string(self, schema: Schema, end: str, tool: ToolDefinition) -> str:
        """Returns the expression for a string that has no escapes, with what ends it."""
        lark = self._lark
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list):
            return f"({' | '.join(literal(text) for text in choices if isinstance(text, str))}) {lark.text(end)}"
        if tool.strict and ("pattern" in schema or "format" in schema):
            raise cannot_enforce(
                self._param, "this model writes a string argument bare, so not to a pattern or format."
            )
        least, most = (schema.get(key) for key in ("minLength", "maxLength"))
        if not any(isinstance(bound, int) and 0 < bound <= _MOST_COUNTED_CHARACTERS for bound in (least, most)):
            return lark.through(end)
        return lark.through(end, f"/(?s:.{{{_bound(least, 0)},{_bound(most, '')}}})/")


def _bound(value: Any, default: object) -> object:
    return value if isinstance(value, int) and 0 <= value <= _MOST_COUNTED_CHARACTERS else default


def _string_schema(schema: Schema, root: Schema) -> Schema:
    """Returns the one alternative of a schema that allows strings. If there are several, any string is allowed."""
    target = resolved(schema, root)
    options = target.get("anyOf") if isinstance(target, dict) else None
    if not isinstance(options, list):
        return target if isinstance(target, dict) else {}
    strings = [resolved(option, root) for option in options if "string" in allowed_types(option, root)]
    return strings[0] if len(strings) == 1 and isinstance(strings[0], dict) else {}


def _arguments_schema(tool: ToolDefinition) -> Schema:
    if not tool.parameters:
        return _NO_ARGUMENTS
    # A function takes the arguments that it names, though a schema allows others unless it says not.
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return {"type": "object", **closed, **tool.parameters}
