"""The grammar, in llguidance's Lark, that holds an answer to its conversation's tools and format."""

import re
from dataclasses import dataclass

from llguidance.gbnf_to_lark import any_to_lark

from quartet_server.gateway.text.conversation import Conversation, TextPattern
from quartet_server.gateway.text.forms.call_grammar import CallGrammar
from quartet_server.gateway.text.forms.description import AnswerForm, ThoughtForm
from quartet_server.gateway.text.forms.lark import LarkWriter, cannot_enforce, json_rule, literal
from quartet_server.gateway.text.forms.phrases import stripped, text_of
from quartet_server.gateway.text.tokenizer import ModelTokenizer

_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
_GAP = r"/\s{0,4}/"


@dataclass(frozen=True)
class Grammar:
    """A grammar that has not been compiled yet. `schema_check` finds out whether it can be."""

    answer: str
    """The expression for what follows any thought."""
    lark: LarkWriter
    json_rules: dict[str, list[str]]
    """The parts that hold the caller's schemas or patterns, by the field that they came in."""

    def text(self, thought: ThoughtForm | None = None, is_thinking: bool = False) -> str:
        """Returns the whole grammar. Given the form of a `thought`, the model is free to finish one, or to have one."""
        lark = self.lark
        start = lark.rule(self.answer)
        if thought:
            rest = f"{lark.through(text_of(stripped(thought.closer)))} {_GAP}"
            opener = lark.text(text_of(thought.opener))
            start = f"{rest} {start}" if is_thinking else f"({opener} {rest})? {start}"
        return "\n".join([f"start: {start}", *lark.rules])


def grammar_of(conversation: Conversation, form: AnswerForm, tokenizer: ModelTokenizer) -> Grammar | None:
    """Returns None where the model may write what it likes, so that its answer is the one that transformers gives."""
    tools = conversation.tools
    names = conversation.field_names
    allowed = tools.allowed
    has_format = conversation.response_schema is not None or conversation.pattern is not None
    limits_calls = any(tool.strict for tool in allowed) or 0 < len(allowed) < len(tools.definitions)
    if not (has_format or tools.required or limits_calls):
        return None
    lark = LarkWriter(tokenizer)
    alternatives = []
    json_rules = {}
    if has_format:
        if conversation.pattern:
            answer = _pattern_rule(conversation.pattern, names.response_schema)
        else:
            answer = json_rule(conversation.response_schema or {}, names.response_schema, strict=True)
        json_rules[names.response_schema] = [answer]
        if not tools.required:
            alternatives.append(f"{lark.phrase(form.text_opener)} {lark.rule(answer)} {lark.phrase(form.text_closer)}")
    if allowed and form.calls:
        calls = CallGrammar(form.calls, lark, allowed, names.tools)
        json_rules[names.tools] = calls.json_rules
        if has_format or tools.required:
            alternatives.append(calls.calls(tools.single_call))
        else:
            alternatives.append(calls.text_or_calls(tools.single_call, form.text_opener))
    return Grammar(" | ".join(alternatives), lark, json_rules)


def _pattern_rule(pattern: TextPattern, param: str) -> str:
    if pattern.kind == "choice":
        return " | ".join(map(literal, pattern.texts))
    (source,) = pattern.texts
    if pattern.kind == "regex":
        escaped = re.sub(r"(?s)\\.|[/\n\r]", lambda found: _ESCAPES.get(found[0], found[0]), source)
        return f"/{escaped}/"
    try:
        return f"%lark {{\n{any_to_lark(source)}\n}}"
    except Exception as error:  # the converter raises plain `Exception`s
        raise cannot_enforce(param, f"it is neither Lark nor GBNF: {str(error)[:200]}") from error
