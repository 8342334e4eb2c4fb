"""JSON Schemas that cost a compiler far more than their size suggests."""


def holding(reference):
    return {"type": "object", "properties": {"a": reference}, "required": ["a"]}


def chain(length, link=holding):
    """Definitions of which each refers to the next, in the way that `link` says. It has `length` references."""
    definitions = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(1, length)}
    return {"$ref": "#/$defs/d1", "$defs": {**definitions, f"d{length}": {"type": "null"}}}


def anchor_chain(length):
    """A chain whose references are by name. Only the compiler follows those, and a long one overflows its stack."""
    links = {
        f"d{number}": {"$anchor": f"d{number}", **holding({"$ref": f"#d{number + 1}"})} for number in range(length)
    }
    return {"$ref": "#d0", "$defs": {**links, "last": {"$anchor": f"d{length}"}}}


def wide(count):
    return {"type": "object", "properties": {f"property_{number}": {"type": "string"} for number in range(count)}}


BILLION_LETTERS = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
"""It compiles at once, and the work begins with its first mask."""


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
