"""The fields of `spec.aliases`."""

from typing import Annotated

from pydantic import Field

from quartet_operator.spec.base import DNS_LABEL_PATTERN, ObjectName, SchemaObject
from quartet_operator.spec.models import ModelName
from quartet_operator.spec.rules import Rule, matching

MAX_ALIASES = 256  # the API server prices the rule that compares them by the square of this
MAX_TARGETS = 16
MAX_WEIGHT = 1_000_000


class TargetSpec(SchemaObject):
    """An entry of an alias's `to` names a model that answers a share of its requests."""

    model: ModelName
    """Names a model or an adapter. It cannot name an alias, so that aliases never form a loop."""
    weight: Annotated[int, Field(ge=0, le=MAX_WEIGHT)] = 1
    """The target's share of the conversations is its weight over the sum of the weights. With 0 it gets none."""
    deployment: (
        Annotated[str, Field(max_length=63), matching(DNS_LABEL_PATTERN, "must be the name of a ModelDeployment")]
        | None
    ) = None
    """Names the ModelDeployment in this namespace that has the model. By default it is this one."""
    key_secret: ObjectName | None = None
    """Names a Secret that holds an API key of that ModelDeployment: in its only entry, or else in the entry that is
    named as this resource. The key is followed as it changes."""


_KEY_NEEDS_DEPLOYMENT = Rule(
    "keySecret is for a target in another ModelDeployment; name that with `deployment`",
    "!has(self.keySecret) || has(self.deployment)",
    lambda target: target.key_secret is None or target.deployment is not None,
)


class AliasSpec(SchemaObject):
    """An entry of `spec.aliases` is a name that stands for one or more models."""

    name: ModelName
    """Requests give this name as their model. If a model of this resource has it too, they get the alias."""
    to: Annotated[
        list[Annotated[TargetSpec, _KEY_NEEDS_DEPLOYMENT]],
        Field(min_length=1, max_length=MAX_TARGETS),
        Rule(
            "every weight is 0, so nothing would answer",
            "self.exists(a, a.weight > 0)",
            lambda targets: any(target.weight for target in targets),
        ),
    ]
    """Lists the targets."""


AliasList = Annotated[
    list[AliasSpec],
    Field(max_length=MAX_ALIASES),
    Rule(
        "two aliases have the same name",
        "self.all(a, self.exists_one(b, a.name == b.name))",
        lambda aliases: len({alias.name for alias in aliases}) == len(aliases),
    ),
]
