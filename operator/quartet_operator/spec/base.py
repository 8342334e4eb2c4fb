"""The base class of every object in the resource's schema, and the field types that several of them share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from quartet_operator.spec.rules import matching

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1

DNS_LABEL_PATTERN = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
OBJECT_NAME_PATTERN = rf"{DNS_LABEL_PATTERN}(\.{DNS_LABEL_PATTERN})*"

Device = Literal["cpu", "cuda"]
Count = Annotated[int, Field(ge=1, le=INT32_MAX)]
ObjectName = Annotated[
    str, Field(max_length=253), matching(OBJECT_NAME_PATTERN, "must be the name of an object in the same namespace")
]
Url = Annotated[str, Field(max_length=512), matching("https?://[^ /]+(/[^ ]*)?", "must be an http or https URL")]


class SchemaObject(BaseModel):
    """An object of the resource's schema, which pydantic validates as the API server would.

    The docstring under each field becomes its description in the CRD, in `kubectl explain` and in docs/resource.md.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,  # the API server converts nothing either
        alias_generator=to_camel,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """Treats a field whose value is null as left out, as the API server does."""
        if not isinstance(value, dict):
            return value
        known_keys = {field.alias for field in cls.model_fields.values()}
        return {key: item for key, item in value.items() if item is not None or key not in known_keys}
