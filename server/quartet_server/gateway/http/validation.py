"""The rule for a request's fields: each is obeyed, is known to make no difference, or is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from quartet_server.contract.limits import DEFAULT_LIMITS, Limits
from quartet_server.gateway.sampling import random_seed
from quartet_server.wire.errors import ServingError

FORM = "multipart/form-data"

_UNSUPPORTED = "unsupported_parameter"
_WRONG_FIELD = "wrong_field"


def _whole_float_as_int(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]
Seed = Annotated[int, Field(default_factory=random_seed, ge=-(2**63), lt=2**64), BeforeValidator(_whole_float_as_int)]


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("input should be 1 or more, or -1 for as many as fit")
    return count


TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Truncation = Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(_whole_float_as_int), AfterValidator(_not_zero)]
"""vLLM's `truncate_prompt_tokens`."""


def _drop_docstring(schema: dict[str, Any]) -> None:
    """Keeps a class's docstring, which is for readers of this code, out of the OpenAPI description."""
    schema.pop("description", None)


class RequestSchema(BaseModel):
    """The base of a request's body and of every object in it. The subclasses' names are public, in `/openapi.json`."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=_drop_docstring
    )

    MEDIA_TYPE: ClassVar[str] = "application/json"
    HISTORY_FIELD: ClassVar[str] = ""
    """The field that holds a conversation's messages, if the body has one."""
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    """The fields that cannot change the answer, and are passed over."""
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """The fields that could change it and are refused, each with the values that ask for nothing and so are not."""
    PASSES_OVER_UNKNOWN: ClassVar[bool] = False
    """A field that is named nowhere is taken to be harmless."""
    TAGGED_LISTS: ClassVar[Mapping[str, str]] = {}
    """The lists anywhere in the body whose items are a tagged union, each with what to say of a wrong tag."""

    @classmethod
    def parse(cls, values: dict[str, Any], limits: Limits = DEFAULT_LIMITS) -> Self:
        """Validates a body. Its first fault is raised as a 400 that names the field."""
        try:
            return cls.model_validate(values, context=limits)
        except ValidationError as error:
            raise _refusal(error, cls.TAGGED_LISTS) from None

    def flag(self, name: str, default: bool) -> bool:
        """Returns a boolean field, or `default` in place of the field's own if the request has left it out."""
        return bool(getattr(self, name)) if name in self.model_fields_set else default

    def check(self) -> None:
        """Raises `wrong` where fields do not go together. Subclasses override this."""

    @staticmethod
    def wrong(name: str, problem: str) -> PydanticCustomError:
        """Returns the error for a field of this object."""
        return PydanticCustomError(_WRONG_FIELD, "{problem}", {"name": name, "problem": problem})

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, item in value.items():
            if item is None or name in cls.HARMLESS:
                continue
            if name in known:
                kept[name] = item
            elif cls.PASSES_OVER_UNKNOWN and name not in cls.UNSUPPORTED:
                continue
            elif item not in ("", [], {}, *cls.UNSUPPORTED.get(name, ())):
                details = {"name": name[:64], "problem": cls._why_refused(name)}
                raise PydanticCustomError(_UNSUPPORTED, "{problem}", details)
        return kept

    @model_validator(mode="after")
    def _checked(self) -> Self:
        self.check()
        return self

    @classmethod
    def _why_refused(cls, name: str) -> str:
        if name not in cls.UNSUPPORTED:
            return "is not a known field"
        allowed = " or ".join(repr(value).replace("'", '"') for value in cls.UNSUPPORTED[name]).lower()
        return f"is not supported, except as {allowed}" if allowed else "is not supported"


def limits_of(info: ValidationInfo) -> Limits:
    """Returns the limits that `parse` was given, for a validator."""
    return info.context if isinstance(info.context, Limits) else DEFAULT_LIMITS


def _refusal(error: ValidationError, tagged_lists: Mapping[str, str]) -> ServingError:
    fault = error.errors(include_url=False, include_input=False)[0]
    details = fault.get("ctx", {})
    location = fault["loc"]
    # pydantic puts the tag of a union's member in the path, right after the index of the item that has it.
    path = [step for depth, step in enumerate(location) if depth < 2 or location[depth - 2] not in tagged_lists]
    if fault["type"] in (_UNSUPPORTED, _WRONG_FIELD):
        path.append(details["name"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    match fault["type"]:
        case "unsupported_parameter":
            return ServingError(400, f"`{param}` {fault['msg']}.", code=_UNSUPPORTED, param=param)
        case "missing":
            return ServingError(400, f"`{param}` is required.", code="missing_required_parameter", param=param)
        case "union_tag_invalid" | "union_tag_not_found":
            problem = tagged_lists[str(location[-2])]
        case "model_type" | "model_attributes_type":
            problem = "input should be an object"
        case "value_error":
            problem = str(details["error"])
        case _:
            problem = fault["msg"][:1].lower() + fault["msg"][1:]
    full_stop = "" if problem.endswith(".") else "."
    return ServingError(400, f"`{param}`: {problem}{full_stop}", code="invalid_value", param=param)
