"""From a request's tools and response format to the grammar, in llguidance's Lark, that holds its answer to them."""

import json
import re

from llguidance import LLMatcher, LLParserLimits

from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.openai.tool_request import Function, Schema
from quartet_server.gateway.text.tokenizer import ChatTokenizer
from quartet_server.gateway.text.tool_parser import HERMES, CallFormat
from quartet_server.wire.errors import ServingError

# With free white space, a model that would rather write something else can put that off for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


def grammar_of(request: ChatRequest, form: CallFormat, vocabulary: ChatTokenizer) -> str | None:
    """None where the model may write what it likes, so that its answer is the one that transformers gives."""
    functions, wanted, forced = request.functions, request.response_format.wanted, request.tool_choice.forced
    if wanted is None and not forced and not any(function.strict for function in functions):
        return None
    starts, rules = [], []
    if wanted is not None:
        rules.append(f"answer: {_json(wanted, 'response_format', strict=True)}")
        starts += [] if forced else ["answer"]
    if functions:
        calls = _Calls(form, vocabulary)
        rules += calls.rules(functions, request.one_call)
        free = wanted is None and not forced
        starts.append("free" if free else "opener calls")
        rules += calls.free_text() if free else []
    return "\n".join([f"start: {' | '.join(starts)}", *rules])


class _Calls:
    def __init__(self, form: CallFormat, vocabulary: ChatTokenizer) -> None:
        self._form = form
        self._vocabulary = vocabulary

    def rules(self, functions: list[Function], one: bool) -> list[str]:
        """`calls` is all that follows the first `opener`."""
        form, rules = self._form, []
        for number, function in enumerate(functions):
            # A function takes the arguments that it names, though a schema allows others unless it says not.
            closed = {"additionalProperties": False} if "properties" in (function.parameters or {}) else {}
            schema = {"type": "object", **closed, **function.parameters} if function.parameters else _NO_ARGUMENTS
            rules.append(f"arguments{number}: {_json(schema, 'tools', function.strict)}")
            if form.named:
                rules.append(f"call{number}: {_text(function.name)} {self._marker('[ARGS]')} arguments{number}")
            else:
                head = f'{{"name": "{function.name}", "{form.arguments}": '
                rules.append(f'call{number}: {_text(head)} arguments{number} "}}"')
        first, more = "call", '"; " call' if form.bare else "opener call"
        if form is HERMES:
            first = rf'"\n" call "\n" {self._marker(form.closer)}'
            more = rf'"\n" opener {first}'
        elif form.listed:
            first, more = '" "? "[" call', '", " call'
        calls = f"{first} {'' if one else f'({more})*'} {_text(']') if form.listed else ''}"
        return [
            f"opener: {_text('') if form.bare else self._marker(form.opener)}",
            f"calls: {calls}",
            f"call: {' | '.join(f'call{number}' for number in range(len(functions)))}",
            *rules,
        ]

    def free_text(self) -> list[str]:
        """Any text, but one that opens a call has to go on with it."""
        opener = _text(self._form.opener)
        if self._form.bare:
            return [r"free: /\s*[^{\s](?s:.*)/ | calls"]
        plain = f"PLAIN: /(?s:.+)/ & ~(/(?s:.*)/ {opener} /(?s:.*)/)"
        if self._marker(self._form.opener) != opener:
            return ["free: PLAIN | PLAIN? opener calls", plain]
        return ["free: PLAIN | opened calls", f"opened[lazy]: /(?s:.*)/ {opener}", plain]

    def _marker(self, text: str) -> str:
        token = self._vocabulary.added_token(text)
        return _text(text) if token is None else f"<[{token}]>"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Schema, param: str, strict: bool) -> str:
    """Where it need not be strict, the keywords that cannot be enforced are passed over."""
    options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
    rule = f"%json {json.dumps({**schema, 'x-guidance': options})}"
    if problem := LLMatcher.validate_grammar(f"start: {rule}", limits=LLParserLimits(verbose_errors=False)):
        cause = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", problem.splitlines()[0])[:300]
        raise ServingError(400, f"`{param}`: a schema cannot be enforced: {cause}", code="invalid_schema", param=param)
    return rule
