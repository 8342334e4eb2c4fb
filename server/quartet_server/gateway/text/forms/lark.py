"""Expressions in llguidance's Lark: for phrases, for free text up to one, and for JSON of a schema."""

import json

from quartet_server.gateway.text.conversation import Schema
from quartet_server.gateway.text.forms.phrases import Blank, Phrase, stripped, text_of
from quartet_server.gateway.text.schema_depth import reference_depth
from quartet_server.gateway.text.tokenizer import ModelTokenizer
from quartet_server.wire.errors import ServingError

MAX_REFERENCE_DEPTH = 256
ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"

# With free white space, a model that would rather write something else can put that off for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BLANKS = {Blank.ID: "/[a-zA-Z0-9_]{1,32}/", Blank.NUMBER: "/[0-9]{1,3}/"}


def cannot_enforce(param: str, cause: str) -> ServingError:
    return ServingError(400, f"`{param}`: a schema cannot be enforced: {cause}", code="invalid_schema", param=param)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Schema, param: str, strict: bool) -> str:
    """Returns the rule for JSON of a schema. Unless `strict`, keywords that cannot be enforced are passed over."""
    depth = reference_depth(schema)
    if depth > MAX_REFERENCE_DEPTH:
        raise cannot_enforce(param, f"it is {depth} `$ref`s deep, and the limit is {MAX_REFERENCE_DEPTH}.")
    options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class LarkWriter:
    """Collects a grammar's rules. A marker is written as its token wherever the tokenizer has one for it."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}

    @property
    def rules(self) -> list[str]:
        return [f"{name}{attributes}: {body}" for (body, attributes), name in self._names.items()]

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body."""
        return self._names.setdefault((body, attributes), f"rule{len(self._names)}")

    def text(self, text: str) -> str:
        return " ".join(map(_expression, self._tokenizer.split_at_added(text))) or '""'

    def phrase(self, atoms: Phrase, name: str = "") -> str:
        """Returns the expression for a phrase, in a call to the tool of this name."""
        place = next((place for place, atom in enumerate(atoms) if isinstance(atom, Blank) and atom in _BLANKS), None)
        if place is None:
            return self.text(text_of(atoms, name))
        blank = _BLANKS[Blank(atoms[place])]
        return f"{self.phrase(atoms[:place], name)} {blank} {self.phrase(atoms[place + 1 :], name)}"

    def through(self, end: str, text: str = ANY_TEXT) -> str:
        """Returns the expression for any `text`, up to the first `end` and with it."""
        first, *others = self._tokenizer.split_at_added(end)
        rest = " ".join(map(_expression, others))
        if isinstance(first, int):
            return f"{text} {_expression(first)} {rest}"
        if others:  # only text comes before a token, so that tells where it ends
            return f"{self._terminal(f'{text} {literal(first)}')} {rest}"
        return self.rule(f"{text} {literal(first)}", "[lazy]")

    def without(self, marker: str, text: str = SOME_TEXT) -> str:
        """Returns the expression for any `text` that does not spell this marker."""
        return self._terminal(f"{text} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def not_beginning(self, *starts: Phrase, text: str = SOME_TEXT) -> str:
        """Returns the expression for any `text` that begins with none of the phrases."""
        refused = " | ".join(literal(text_of(stripped(start))) for start in starts)
        return self._terminal(rf"{text} & ~(/\s*/ ({refused}) {ANY_TEXT})")

    def _terminal(self, body: str) -> str:
        return self._names.setdefault((body, ""), f"TEXT{len(self._names)}")


def _expression(piece: str | int) -> str:
    return literal(piece) if isinstance(piece, str) else f"<[{piece}]>"
