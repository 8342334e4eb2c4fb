"""The status of a ModelDeployment. It holds states and no figures that move, so the operator seldom has to write it."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from quartet_operator.spec.base import SchemaObject


class _StatusObject(SchemaObject):
    """An object of the status. It is built in Python too, and may be read with fields from another release."""

    model_config = ConfigDict(extra="ignore", populate_by_name=True)


class Condition(_StatusObject):
    """A condition says whether one thing is true of the resource, and why."""

    type: str
    """The type is `Ready`, `Progressing` or `Degraded`."""
    status: Literal["True", "False"]
    """Says whether the condition holds."""
    reason: str
    """Gives the cause in one word, for programs to read."""
    message: str
    """Gives the cause in full, for a person to read."""
    observed_generation: int
    """The condition was evaluated for this generation of the spec."""
    last_transition_time: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    """The condition's `status` last changed at this time."""


class RoleStatus(_StatusObject):
    """An entry of `status.roles` describes the pods of one role, or those of the gateway."""

    name: str
    """Names the role, or is `gateway`."""
    stages: list[str]
    """Lists the stages that these pods run: their own, and those of the roles that the spec leaves out."""
    replicas: int
    """The role should have this many pods."""
    ready_replicas: int
    """This many of the role's pods are ready."""
    gpus_per_pod: int
    """Each pod has a limit of this many GPUs."""


class AdapterStatus(_StatusObject):
    """An entry of a model's `adapters` describes one LoRA adapter."""

    name: str
    """Requests ask for the adapter by this name."""
    state: Literal["Pending", "Ready", "Failed"]
    """An adapter is `Ready` when a pod has fetched it, and found that it fits its model."""
    commit: str | None = None
    """All pods use this version of a downloaded adapter."""
    message: str | None = None
    """Says on which role the adapter failed, and why."""


class ModelStatus(_StatusObject):
    """An entry of `status.models` describes one model."""

    name: str
    """Requests ask for the model by this name."""
    state: Literal["Pending", "Ready", "Failed"]
    """A model is `Ready` when a gateway can answer requests for it, even if it must be loaded first."""
    resident: bool = False
    """A model is resident when each of its parts is in the memory of some pod."""
    commit: str | None = None
    """All pods use this version of a downloaded model: a commit of the hub, an image's digest, or a hash of the
    objects' ETags."""
    message: str | None = None
    """Says on which role the model failed and why, or what it is waiting for, such as a download."""
    notes: list[str] | None = None
    """Lists what works, but not as the spec asks, such as a `tensorParallel` that the model cannot be sharded for,
    and any sampling that the checkpoint recommends and requests do not get."""
    adapters: list[AdapterStatus] | None = None
    """Describes each of the model's adapters."""


class AliasStatus(_StatusObject):
    """An entry of `status.aliases` describes one alias."""

    name: str
    """Requests ask for the alias by this name."""
    state: Literal["Pending", "Ready", "Failed"]
    """An alias is `Ready` when one of its targets that has a weight can answer."""
    message: str | None = None
    """Says why a target cannot answer. The other targets get its requests meanwhile."""


class Status(_StatusObject):
    """The status is what the operator last observed of the pods and the models."""

    observed_generation: int | None = None
    """The operator last saw this generation of the spec."""
    url: str | None = None
    """OpenAI clients inside the cluster use this as their base URL."""
    ready_pods: str | None = None
    """Counts the ready pods out of those that there should be, such as `5/5`."""
    ready_models: str | None = None
    """Counts the ready models out of those that the spec lists."""
    resident_models: str | None = None
    """Names the models that are in memory."""
    conditions: Annotated[
        list[Condition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default_factory=list)
    """The conditions say whether requests are answered, whether a rollout is under way, and what is wrong."""
    roles: list[RoleStatus] = Field(default_factory=list)
    """Describes each group of pods."""
    models: list[ModelStatus] = Field(default_factory=list)
    """Describes each model."""
    aliases: list[AliasStatus] | None = None
    """Describes each alias."""

    def condition(self, kind: str) -> Condition | None:
        """The condition of this type, if the status has one."""
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: str) -> bool:
        """Whether the condition of this type is `True`."""
        return any(condition.type == kind and condition.status == "True" for condition in self.conditions)
