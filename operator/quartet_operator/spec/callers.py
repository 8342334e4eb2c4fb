"""The fields of `spec.gateway.callers`."""

from typing import Annotated

from pydantic import Field

from quartet_operator.spec.base import INT32_MAX, INT32_MIN, Count, SchemaObject
from quartet_operator.spec.models import MAX_MODELS, ModelName
from quartet_operator.spec.rules import Rule, matching

MAX_CALLERS = 256  # the API server prices the rule that compares them by the square of this


class CallerSpec(SchemaObject):
    """What the keys of one entry of `apiKeySecret` may do."""

    name: Annotated[
        str,
        Field(max_length=253),
        matching("[-._a-zA-Z0-9]+", "names an entry of a Secret, so it takes letters, digits, -, _ and ."),
    ]
    """Names the caller's entry in `apiKeySecret`."""
    requests_per_minute: Count | None = None
    """Limits the caller's requests to models in a minute, at each gateway pod. By default there is no limit."""
    tokens_per_minute: Count | None = None
    """Limits its prompt and completion tokens in a minute, at each gateway pod. By default there is no limit."""
    priority: Annotated[int, Field(ge=INT32_MIN, le=INT32_MAX)] = 0
    """The requests of a caller with a higher priority go first, and can preempt those of one with a lower."""
    models: Annotated[list[ModelName], Field(max_length=MAX_MODELS)] | None = None
    """Lists the models that the caller may use. By default it may use all, and with an empty list none."""


CallerList = Annotated[
    list[CallerSpec],
    Field(max_length=MAX_CALLERS),
    Rule(
        "two callers have the same name",
        "self.all(a, self.exists_one(b, a.name == b.name))",
        lambda callers: len({caller.name for caller in callers}) == len(callers),
    ),
]
