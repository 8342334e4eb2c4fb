"""The status of a ModelDeployment. It holds states, not figures that move, so it is written seldom."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from quartet_operator.spec.resource import Fields


class _Observed(Fields):
    model_config = ConfigDict(extra="ignore", populate_by_name=True)


class Condition(_Observed):
    type: str
    """`Ready`, `Progressing` or `Degraded`."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, for a person."""
    observed_generation: int
    """The generation of the spec that it was judged for."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    """When `status` last changed."""


class RoleStatus(_Observed):
    name: str
    """A role, or `gateway`."""
    stages: list[str]
    """What these pods run: their own stage, and those of the roles that were left out."""
    replicas: int
    """The pods that are wanted."""
    ready_replicas: int
    """The pods that are ready."""
    gpus_per_pod: int
    """The GPU limit of each pod."""


class ModelStatus(_Observed):
    name: str
    """What requests call the model."""
    state: Literal["Pending", "Ready", "Failed"]
    """`Ready` when a gateway can answer for it, perhaps after loading it."""
    resident: bool = False
    """Whether each of its parts is in some pod's memory."""
    commit: str | None = None
    """That all pods use, for an `hf://` model."""
    message: str | None = None
    """The role on which it failed and why, or what it waits for, such as a download."""
    notes: list[str] | None = None
    """What works, but not as the spec asks: such as a `tensorParallel` that the model cannot be cut for."""


class Status(_Observed):
    observed_generation: int | None = None
    """The generation of the spec that the operator last saw."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    ready_pods: str | None = None
    """Ready pods out of those wanted, such as `5/5`."""
    ready_models: str | None = None
    """Ready models out of those listed."""
    resident_models: str | None = None
    """The names of the resident models."""
    conditions: Annotated[
        list[Condition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default_factory=list)
    """Whether requests are answered, and what is wrong."""
    roles: list[RoleStatus] = Field(default_factory=list)
    """Each group of pods."""
    models: list[ModelStatus] = Field(default_factory=list)
    """Each model."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: str) -> bool:
        return any(condition.type == kind and condition.status == "True" for condition in self.conditions)
