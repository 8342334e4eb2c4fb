"""The fields that every group of pods has, and those of the four worker roles."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any

from pydantic import Field
from pydantic.alias_generators import to_camel

from quartet_operator.spec.base import Count, Device, SchemaObject
from quartet_operator.spec.duration import Duration
from quartet_operator.spec.quantity import BytesOrZero, Quantity, amount
from quartet_operator.spec.rules import Rule
from quartet_server.contract.settings import (
    MAX_WAITING,
    SEGMENT_TOKENS,
    STALL_SECONDS,
    Admission,
    Dtype,
    EncoderQuantization,
)

_RESOURCE_NAMES = ["cpu", "memory", "ephemeral-storage"]

ResourceList = Annotated[
    dict[str, Quantity],
    Field(max_length=8),
    Rule(
        "takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,"
        " and other resources go in podTemplate",
        f"self.all(name, name in {_RESOURCE_NAMES})",
        lambda amounts: all(name in _RESOURCE_NAMES for name in amounts),
    ),
]


class ResourceRequirements(SchemaObject):
    """A container's resource requests and limits, without GPUs."""

    requests: ResourceList = {}
    """The scheduler reserves this `cpu`, `memory` and `ephemeral-storage` for each pod."""
    limits: ResourceList = {}
    """Each pod may use at most this much. A worker sizes its threads by `cpu` and its caches by `memory`."""


def _requests_fit_limits(resources: ResourceRequirements) -> bool:
    in_both = resources.requests.keys() & resources.limits.keys()
    return all(amount(resources.requests[name]) <= amount(resources.limits[name]) for name in in_both)


_REQUESTS_FIT_LIMITS = Rule(
    "a request is above its limit",
    f"!has(self.requests) || !has(self.limits) || {_RESOURCE_NAMES}.all(name,"
    " !(name in self.requests && name in self.limits)"
    # A malformed quantity has an error of its own.
    " || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name]))"
    " || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))",
    _requests_fit_limits,
)


class PodMetadata(SchemaObject):
    """The part of a pod's metadata that a `podTemplate` may add to."""

    labels: dict[str, str] = {}
    """These labels are added to the pods."""
    annotations: dict[str, str] = {}
    """These annotations are added to the pods."""


class PodTemplate(SchemaObject):
    """A patch for the pod templates that the operator makes."""

    metadata: PodMetadata = PodMetadata()
    """Adds labels and annotations to the pods."""
    spec: dict[str, Any] = {}
    """Takes any part of a Kubernetes pod spec, such as `nodeSelector` or `tolerations`. Quartet's container is named
    `main`."""


class PodGroupSpec(SchemaObject):
    """The fields that the gateway and the worker roles share. Each becomes one Deployment, or a StatefulSet."""

    replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """Sets the number of pods, or with `nodes` the number of groups of pods."""
    resources: Annotated[ResourceRequirements, _REQUESTS_FIT_LIMITS] = ResourceRequirements()
    """Sets the CPU and memory requests and limits of each pod."""
    pod_template: PodTemplate = PodTemplate()
    """Patches these pods with a strategic merge, as `kubectl patch` would. It is applied after `spec.podTemplate`."""


class ScalingBounds(SchemaObject):
    """The fields that the autoscaling of a worker role and that of the gateway share."""

    min_replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """There are never fewer pods than this."""
    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """There are never more pods than this."""
    scale_down_delay: Duration = "5m"
    """A pod is stopped only after fewer pods have been enough for this long."""
    external: bool = False
    """Leaves the Deployment's replica count to a HorizontalPodAutoscaler (HPA) or to KEDA."""


class AutoscalingSpec(ScalingBounds):
    """The bounds and targets by which one role is scaled."""

    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """The role never has fewer pods than this. 0 allows scale to zero: the gateway then holds a request while a pod is
    started for it."""
    target_queue: Count = 4
    """The role is scaled so that each pod has about this many requests, or media files, running or waiting. Decode also
    scales to keep its KV cache under 80% full."""


def bounded_or_external(policy: type[ScalingBounds], target: str) -> Rule:
    """The rule for a kind of autoscaling, whose own field `target` says how much work each pod should have."""
    only_external = policy(external=True)

    def holds(autoscaling: ScalingBounds) -> bool:
        if autoscaling.external:
            return autoscaling == only_external
        return autoscaling.max_replicas is not None and autoscaling.min_replicas <= autoscaling.max_replicas

    return Rule(
        "needs either a maxReplicas that is at least minReplicas, or external: true and nothing else",
        "self.external ? !has(self.maxReplicas) && self.minReplicas == 1"
        f" && self.{to_camel(target)} == {getattr(only_external, target)} && self.scaleDownDelay == '5m'"
        " : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas",
        holds,
    )


REPLICAS_OR_AUTOSCALING = Rule(
    "takes either replicas or autoscaling",
    "!has(self.autoscaling) || self.replicas == 1",
    lambda group: group.autoscaling is None or group.replicas == 1,
)


class WorkerSpec(PodGroupSpec):
    """The fields that all four worker roles have. Prefill has no others."""

    autoscaling: Annotated[AutoscalingSpec, bounded_or_external(AutoscalingSpec, "target_queue")] | None = None
    """Scales the role with its load, in place of a fixed `replicas`."""
    data_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """Sets the degree of data parallelism, which is how many copies of each model run in one pod. On CUDA a pod gets
    `dataParallel` times `tensorParallel` GPUs, divided by `nodes`."""
    tensor_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """Sets the degree of tensor parallelism, which is how many ranks (one GPU each, on CUDA) share one copy of each
    model. A model that cannot be sharded this many ways runs whole on one rank."""
    nodes: Annotated[int, Field(ge=1, le=64)] = 1
    """Spreads the ranks evenly over a [group](nodes.md) of this many pods, for a model that no one node can hold.
    The pods are then those of a StatefulSet, and `replicas` and `autoscaling` count groups."""
    device: Device | None = None
    """Overrides `spec.device` for this role."""
    max_batch_size: Count | None = None
    """Limits the batch of each model in each data-parallel replica. For prefill and decode, it is the requests that run
    at once, embeddings and scores too, and the default is 64 on the CPU and 256 on CUDA. For visual and audio, it is
    the tiles, images or audio windows in one encoder pass, and the default is 8, or fewer if they would take over 15%
    of the memory. It also holds for the stage of a role that is left out and runs here, if that stage counts the same
    thing."""
    max_waiting: Count = MAX_WAITING
    """At most this many requests, or media files, queue for one model in one pod, at each stage that the role runs.
    Any more are refused with a 429."""
    stall_timeout: Duration = f"{STALL_SECONDS}s"
    """Ranks that finish no step for this long are considered hung, and are restarted. Loading a model is given more
    time."""

    @property
    def may_scale_to_zero(self) -> bool:
        """Whether the role can have no pod by design. An external autoscaler is assumed to allow that."""
        if self.autoscaling is None:
            return False
        return self.autoscaling.external or self.autoscaling.min_replicas == 0


WORKER_RULES = (
    REPLICAS_OR_AUTOSCALING,
    Rule(
        "each pod gets an equal share of the ranks, so nodes must divide dataParallel times tensorParallel",
        "self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0",
        lambda role: role.data_parallel * role.tensor_parallel % role.nodes == 0,
    ),
    Rule(
        "an external autoscaler would add single pods, so it cannot go with nodes",
        "self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external",
        lambda role: role.nodes == 1 or role.autoscaling is None or not role.autoscaling.external,
    ),
)


class EncoderSpec(WorkerSpec):
    """The fields of the visual and audio roles."""

    dtype: Dtype | None = None
    """Overrides each model's `dtype` for the encoder that runs in this role."""
    quantization: EncoderQuantization = "none"
    """`int8` quantizes the weights of each model's encoder in this role, as they are loaded."""
    embedding_cache_size: BytesOrZero | None = None
    """Sets the bytes of each pod's embedding cache, which saves encoding an image or a recording that is sent again.
    The default is 256Mi or 5% of the pod's memory, whichever is less."""


class DecodeSpec(WorkerSpec):
    """The fields of the decode role."""

    segment_tokens: Count = SEGMENT_TOKENS
    """A generation is given KV cache for at most this many new tokens at a time, and a longer answer is generated in
    several such segments. Clients still see one stream."""
    admission: Admission = "forecast"
    """Chooses how requests are admitted to the batch. `forecast` predicts their lengths from recent answers, and
    preempts some requests if the prediction was too low. `worstCase` reserves KV cache for each request's whole
    segment."""
