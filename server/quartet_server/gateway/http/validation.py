"""The rule for a request's fields: each is obeyed, is known to make no difference, or is refused by name."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from quartet_server.contract.limits import DEFAULT_LIMITS, Limits
from quartet_server.wire.errors import ServingError

_GREEDY_BELOW = 1e-5  # dividing by less overflows the logits
_UNSUPPORTED = "unsupported_parameter"


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]


def random_seed() -> int:
    return secrets.randbits(63)


Seed = Annotated[int, Field(default_factory=random_seed, ge=-(2**63), lt=2**64), BeforeValidator(_whole)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer."""
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that can, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        kept, known = {}, {field.alias or name for name, field in cls.model_fields.items()}
        for name, item in value.items():
            if item is None or name in cls.HARMLESS:
                continue
            if name in known:
                kept[name] = item
            elif item not in ("", [], {}, *cls.UNSUPPORTED.get(name, ())):
                raise PydanticCustomError(_UNSUPPORTED, "{problem}", {"name": name[:64], "problem": cls._problem(name)})
        return kept

    @model_validator(mode="after")
    def _checked(self) -> Self:
        self.check()
        return self

    def check(self) -> None:
        """Raises `wrong` where fields do not go together."""

    @staticmethod
    def wrong(name: str, problem: str) -> PydanticCustomError:
        return PydanticCustomError("wrong_field", "{problem}", {"name": name, "problem": problem})

    @classmethod
    def _problem(cls, name: str) -> str:
        if name not in cls.UNSUPPORTED:
            return "is not a known field"
        allowed = " or ".join(repr(value).replace("'", '"') for value in cls.UNSUPPORTED[name]).lower()
        return f"is not supported, except as {allowed}" if allowed else "is not supported"

    @classmethod
    def parse(cls, values: dict[str, Any], limits: Limits = DEFAULT_LIMITS) -> Self:
        try:
            return cls.model_validate(values, context=limits)
        except ValidationError as error:
            raise _refusal(error) from None


def usable_temperature(temperature: float) -> float:
    return 0.0 if temperature < _GREEDY_BELOW else temperature


def derived_seed(seed: int, number: int) -> int:
    """For one of a request's several generations. The first has the request's own."""
    digest = hashlib.blake2b(f"{seed % 2**64}/{number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) if number else seed


def limits_of(info: ValidationInfo) -> Limits:
    return info.context if isinstance(info.context, Limits) else DEFAULT_LIMITS


def _refusal(error: ValidationError) -> ServingError:
    first = error.errors(include_url=False, include_input=False)[0]
    context = first.get("ctx", {})
    # pydantic puts the tag of a union's member in the path, right after the index of the part that has it.
    path = [step for at, step in enumerate(first["loc"]) if at < 2 or first["loc"][at - 2] != "content"]
    if first["type"] in (_UNSUPPORTED, "wrong_field"):
        path.append(context["name"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    match first["type"]:
        case "unsupported_parameter":
            return ServingError(400, f"`{param}` {first['msg']}.", code=_UNSUPPORTED, param=param)
        case "missing":
            return ServingError(400, f"`{param}` is required.", code="missing_required_parameter", param=param)
        case "union_tag_invalid" | "union_tag_not_found":
            problem = "a part's type must be text, image_url, input_audio or audio_url"
        case "model_type" | "model_attributes_type":
            problem = "input should be an object"
        case "value_error":
            problem = str(context["error"])
        case _:
            problem = first["msg"][:1].lower() + first["msg"][1:]
    return ServingError(
        400, f"`{param}`: {problem}{'' if problem.endswith('.') else '.'}", code="invalid_value", param=param
    )
