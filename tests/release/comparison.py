"""Compares what a release offered with what is offered now. Additions pass, and whatever is gone or tighter is named.

`losses` and `narrowings` return one line for each break, which begins with the path to it.
"""

import math
import re

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")

# pydantic writes its own name for a bound that follows a validator.
_PYDANTIC_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}

_PROSE = {"title", "description", "examples", "deprecated", "$schema", "$defs", "discriminator", "x-variable"}
_STRUCTURE = {"type", "enum", "const", "default", "required", "properties", "additionalProperties", "items"}
_RULES = "x-kubernetes-validations"
_PERMISSIONS = ("nullable", "x-kubernetes-int-or-string", "x-kubernetes-preserve-unknown-fields")
_UNDERSTOOD = {*_PROSE, *_STRUCTURE, _RULES, *_PERMISSIONS, *LOWER_BOUNDS, *UPPER_BOUNDS}


def losses(old, new, path=""):
    """Lists what `old` has and `new` lacks. A list counts as a set, and any other value must be equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        breaks = []
        for key, value in old.items():
            if key in new:
                breaks += losses(value, new[key], f"{path}/{key}")
            else:
                breaks.append(f"{path}/{key}: is gone")
        return breaks
    if isinstance(old, list) and isinstance(new, list):
        lost_items = [item for item in old if all(losses(item, candidate) for candidate in new)]
        return [f"{path}: {item!r} is gone" for item in lost_items]
    if old != new or isinstance(old, bool) != isinstance(new, bool):  # to Python, True equals 1
        return [f"{path}: was {old!r}, is {new!r}"]
    return []


def narrowings(old, new, path=""):
    """Lists where the JSON Schema `new` refuses what `old` accepted, or gives it another default.

    References must have been resolved with `inline_references`. Whether a changed pattern or CEL rule is looser cannot
    be worked out, so every one is listed, as is a change in any keyword that is not understood here.
    """
    breaks = []
    if "default" in old:
        breaks += losses({"default": old["default"]}, new, path)
    for old_form in _forms(old):
        # One of the new forms must take all of it. If none does, the nearest has the most to say about why.
        attempts = [_narrowings_of_form(old_form, new_form, path) for new_form in _forms(new)]
        breaks += min(attempts, key=lambda attempt: (any(": the type " in line for line in attempt), len(attempt)))
    return breaks


def inline_references(schema, document=None):
    """Replaces each `$ref` by what it points to in `document`, so that the names of classes do not matter."""
    document = document or schema
    if isinstance(schema, list):
        return [inline_references(item, document) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inlined = {key: inline_references(value, document) for key, value in schema.items() if key not in ("$ref", "$defs")}
    if "$ref" not in schema:
        return inlined
    target = document
    for step in schema["$ref"].split("/")[1:]:
        target = target[step]
    return inline_references(target, document) | inlined


def _forms(schema):
    """Splits a schema with `anyOf`, `oneOf` or several types into the plain schemas of which a value must match one."""
    for union in ("anyOf", "oneOf"):
        if union in schema:
            shared = {key: value for key, value in schema.items() if key != union}
            return [form for member in schema[union] for form in _forms(shared | member)]
    if isinstance(schema.get("type"), list):
        return [form for name in schema["type"] for form in _forms(schema | {"type": name})]
    return [{_PYDANTIC_BOUNDS.get(keyword, keyword): value for keyword, value in schema.items()}]


def _narrowings_of_form(old, new, path):
    is_wider_number = old.get("type") == "integer" and new.get("type") == "number"
    if "type" in new and new["type"] != old.get("type") and not is_wider_number:
        return [f"{path}: the type {old.get('type', 'any')} is now {new['type']}"]
    breaks = [*_lost_choices(old, new), *_tighter_bounds(old, new), *_new_rules(old, new)]
    breaks += [f"{name} is now required" for name in new.get("required", []) if name not in old.get("required", [])]
    breaks += [f"{keyword} is gone" for keyword in _PERMISSIONS if old.get(keyword) and not new.get(keyword)]
    for keyword, value in new.items():
        if keyword not in _UNDERSTOOD and value != old.get(keyword):
            breaks.append(f"{keyword} is now {value!r}")
    return [f"{path}: {problem}" for problem in breaks] + _narrowings_of_members(old, new, path)


def _narrowings_of_members(old, new, path):
    """Compares an object's fields, a map's values and a list's items."""
    breaks = []
    for name, field in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            breaks += narrowings(field, new["properties"][name], f"{path}/{name}")
        else:
            breaks.append(f"{path}/{name}: is gone")
    for keyword in ("items", "additionalProperties"):
        old_member = old.get(keyword, True)
        new_member = new.get(keyword, True)
        if old_member is False or new_member is True:
            continue
        if new_member is False:
            breaks.append(f"{path}: {keyword} are now refused")
        else:
            breaks += narrowings({} if old_member is True else old_member, new_member, f"{path}/*")
    return breaks


def _choices(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _lost_choices(old, new):
    if _choices(new) is None:
        return []
    if _choices(old) is None:
        return [f"only {_choices(new)} are now allowed"]
    return [f"the value {choice!r} is gone" for choice in _choices(old) if choice not in _choices(new)]


def _tighter_bounds(old, new):
    raised = [bound for bound in LOWER_BOUNDS if new.get(bound, -math.inf) > old.get(bound, -math.inf)]
    lowered = [bound for bound in UPPER_BOUNDS if new.get(bound, math.inf) < old.get(bound, math.inf)]
    return [f"{bound} was {old.get(bound)}, is {new[bound]}" for bound in raised + lowered]


def _new_rules(old, new):
    """A rule that begins with `!has(self.NEW_FIELD) ||` holds for all that is old, and so passes."""
    old_rules = [validation["rule"] for validation in old.get(_RULES, [])]
    breaks = []
    for validation in new.get(_RULES, []):
        guard = re.match(r"!has\(self\.(\w+)\) \|\| ", validation["rule"])
        is_about_new_field = guard and guard[1] not in old.get("properties", {})
        if validation["rule"] not in old_rules and not is_about_new_field:
            breaks.append(f"the rule is new or changed: {validation['rule']}")
    return breaks
