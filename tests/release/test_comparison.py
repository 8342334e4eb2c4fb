"""The comparisons notice each kind of break, and let additions pass."""

import copy

import pytest

from tests.release.comparison import inline_references, losses, narrowings
from tests.release.observe.commands import parse_help
from tests.release.observe.serving import field_types
from tests.release.releases import RELEASES

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def rules(*expressions, **properties):
    return fields(**properties) | {"x-kubernetes-validations": [{"rule": rule} for rule in expressions]}


NARROWER = {
    "a field is removed": (fields(a=TEXT, b=TEXT), fields(a=TEXT), "/b: is gone"),
    "a nested field is removed": (
        fields(a={"items": fields(b=TEXT)}),
        fields(a={"items": fields()}),
        "/a/*/b: is gone",
    ),
    "a field becomes required": (fields(a=TEXT), fields(["a"], a=TEXT), "a is now required"),
    "a new field is required": (fields(), fields(["a"], a=TEXT), "a is now required"),
    "an enum value is removed": ({"enum": ["a", "b"]}, {"enum": ["a"]}, "the value 'b' is gone"),
    "an enum becomes a constant": ({"enum": ["a", "b"]}, {"const": "a"}, "the value 'b' is gone"),
    "free text becomes an enum": (TEXT, TEXT | {"enum": ["a"]}, "only ['a'] are now allowed"),
    "a default changes": ({"default": 1}, {"default": 2}, "was 1, is 2"),
    "a default is removed": ({"default": 1}, {}, "/default: is gone"),
    "a type changes": (TEXT, NUMBER, "the type string is now integer"),
    "a number must be whole": ({"type": "number"}, NUMBER, "the type number is now integer"),
    "null is refused": ({"type": ["string", "null"]}, TEXT, "the type null is now string"),
    "a union loses a member": ({"anyOf": [TEXT, NUMBER]}, {"anyOf": [TEXT]}, "the type integer is now string"),
    "a union's member loses a field": ({"oneOf": [TEXT, fields(a=TEXT)]}, {"oneOf": [TEXT, fields()]}, "/a: is gone"),
    "a minimum rises": ({"minimum": 0}, {"minimum": 1}, "minimum was 0, is 1"),
    "a maximum falls": ({"maxItems": 64}, {"maxItems": 8}, "maxItems was 64, is 8"),
    "a bound appears": (TEXT, TEXT | {"maxLength": 9}, "maxLength was None, is 9"),
    "a bound of pydantic's falls": ({"le": 20}, {"le": 10}, "maximum was 20, is 10"),
    "a pattern changes": ({"pattern": "a|b"}, {"pattern": "a"}, "pattern is now 'a'"),
    "an unknown keyword appears": (NUMBER, NUMBER | {"multipleOf": 2}, "multipleOf is now 2"),
    "a map is closed": (fields(), fields() | {"additionalProperties": False}, "additionalProperties are now refused"),
    "a map's values narrow": (fields(), fields() | {"additionalProperties": TEXT}, "the type any is now string"),
    "unknown fields are pruned": ({"x-kubernetes-preserve-unknown-fields": True}, {}, "unknown-fields is gone"),
    "a rule appears": (rules(), rules("self.a > 1"), "new or changed: self.a > 1"),
    "a rule on an old field appears": (rules(a=TEXT), rules("!has(self.a) || false", a=TEXT), "new or changed"),
}
NO_NARROWER = {
    "a field is added": (fields(a=TEXT), fields(a=TEXT, b=TEXT)),
    "a field becomes optional": (fields(["a"], a=TEXT), fields(a=TEXT | {"default": ""})),
    "an enum value is added": ({"enum": ["a"]}, {"enum": ["b", "a"]}),
    "an enum becomes free text": (TEXT | {"enum": ["a"]}, TEXT),
    "a type joins a union": (TEXT, {"anyOf": [NUMBER, TEXT]}),
    "fractions are allowed": (NUMBER, {"type": "number"}),
    "bounds widen or go": ({"minimum": 1, "maximum": 2}, {"minimum": 0}),
    "a bound gets its standard name": ({"ge": 1}, {"minimum": 1}),
    "the prose changes": (TEXT | {"description": "Old."}, TEXT | {"description": "New.", "title": "A"}),
    "a rule goes": (rules("self.a > 1"), rules()),
    "a rule on a new field appears": (rules(), rules("!has(self.b) || self.b > 1", b=NUMBER)),
}
LOST = {
    "a key": ({"a": {"b": 1}}, {"a": {}}, "/a/b: is gone"),
    "a value": ({"type": "counter"}, {"type": "gauge"}, "/type: was 'counter', is 'gauge'"),
    "a type": ({"a": True}, {"a": 1}, "/a: was True, is 1"),
    "an item": ({"a": ["x", "y"]}, {"a": ["x"]}, "/a: 'y' is gone"),
    "a key of an item": ([{"a": 1, "b": 2}], [{"a": 1}], ": {'a': 1, 'b': 2} is gone"),
}


@pytest.mark.parametrize(("old", "new", "complaint"), NARROWER.values(), ids=NARROWER)
def test_a_narrower_schema_is_a_break(old, new, complaint):
    [line] = narrowings(old, new)
    assert complaint in line
    assert narrowings(old, old) == []


@pytest.mark.parametrize(("old", "new"), NO_NARROWER.values(), ids=NO_NARROWER)
def test_a_wider_schema_is_no_break(old, new):
    assert narrowings(old, new) == []


@pytest.mark.parametrize(("old", "new", "complaint"), LOST.values(), ids=LOST)
def test_a_loss_is_named(old, new, complaint):
    assert losses(old, new) == [complaint]


def test_additions_and_another_order_are_no_loss():
    assert losses({"a": ["x", {"b": 1}]}, {"a": [{"b": 1, "c": 2}, "y", "x"], "d": 3}) == []


def test_a_renamed_class_is_no_break_but_a_change_inside_it_is():
    def schema(class_name, definition):
        document = fields(a={"$ref": f"#/$defs/{class_name}"}) | {"$defs": {class_name: definition}}
        return inline_references(document)

    assert narrowings(schema("Old", fields(b=TEXT)), schema("New", fields(b=TEXT))) == []
    assert narrowings(schema("Old", fields(b=TEXT)), schema("New", fields())) == ["/a/b: is gone"]


def test_removing_any_one_field_of_the_released_crd_is_noticed():
    old = RELEASES[0].crd()["versions"][0]["schema"]["openAPIV3Schema"]
    new = copy.deepcopy(old)

    def remove_each_field(schema):
        properties = schema.get("items", schema).get("properties", {})
        count = len(properties)
        for name in list(properties):
            field = properties.pop(name)
            [line] = narrowings(old, new)
            assert line.endswith(f"/{name}: is gone")
            properties[name] = field
            count += remove_each_field(field)
        return count

    assert remove_each_field(new) > 150


def test_a_page_of_typer_is_read():
    page = (
        "Usage: quartet serve [OPTIONS] {URL}\n\n"
        "Arguments:\n"
        "  URL <str>  A server.  [required]\n\n"
        "Options:\n"
        "  -p, --port <int range>  Any free\n"
        "                          port.  [default: 8000; 0<=x<=65535]\n"
        "  --key <str>             [env var: KEY]\n"
        "  --quiet                 Print less.\n"
    )
    port = TEXT | {"default": "8000", "minimum": 0, "maximum": 65535}
    assert parse_help(page) == {
        "properties": {
            "argument 1": TEXT,
            "-p": port,
            "--port": port,
            "--key": TEXT | {"x-variable": "KEY"},
            "--quiet": {"type": "boolean"},
        },
        "required": ["argument 1"],
    }


def test_a_page_of_argparse_is_read():
    page = "usage: pod --settings FILE [--fd FD]\n\noptions:\n  --settings FILE  a JSON file\n  --fd FD\n"
    assert parse_help(page) == {"properties": {"--settings": TEXT, "--fd": TEXT}, "required": ["--settings"]}


def test_answers_are_reduced_to_their_fields_and_types():
    first_event = {"object": "chunk", "choices": [{"text": "a"}], "usage": None}
    last_event = {"object": "chunk", "choices": [], "usage": {"tokens": 1}}
    assert field_types(first_event, last_event) == {
        "$": ["object"],
        "$.object": ["'chunk'"],
        "$.choices": ["array"],
        "$.choices[]": ["object"],
        "$.choices[].text": ["string"],
        "$.usage": ["object"],
        "$.usage.tokens": ["number"],
    }
