"""The ModelDeployment resource and the top level of its spec.

The larger parts of the spec are in `models`, `pod_groups` and `gateway`.
"""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from quartet_operator.spec.aliases import AliasList
from quartet_operator.spec.base import OBJECT_NAME_PATTERN, Device, ObjectName, SchemaObject, Url
from quartet_operator.spec.duration import Duration
from quartet_operator.spec.gateway import GatewaySpec
from quartet_operator.spec.models import ModelList
from quartet_operator.spec.pod_groups import (
    REPLICAS_OR_AUTOSCALING,
    WORKER_RULES,
    DecodeSpec,
    EncoderSpec,
    PodTemplate,
    WorkerSpec,
)
from quartet_operator.spec.quantity import Bytes
from quartet_operator.spec.rules import Rule, matching
from quartet_operator.spec.storage import StorageSpec
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import KvTransport

GROUP = "quartet.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ModelDeployment"
PLURAL = "modeldeployments"

MAX_NAME_LENGTH = 50  # with "-prefill-pods", this makes the 63 characters that a Service's name may have

# This is a rule and not a schema's `maximum`, since the API server tells someone who writes 90 that 0.95 is 0.
Watermark = Annotated[
    float,
    Rule("must be a share above 0 and at most 0.95", "self > 0.0 && self <= 0.95", lambda share: 0 < share <= 0.95),
]

ExtendedResourceName = Annotated[
    str,
    Field(max_length=253),
    matching(
        f"{OBJECT_NAME_PATTERN}/[A-Za-z0-9][-A-Za-z0-9_.]*", "must be an extended resource, such as nvidia.com/gpu"
    ),
]


class MemorySpec(SchemaObject):
    """The policy by which models are evicted and reloaded."""

    high_watermark: Watermark = 0.9
    """When a pod uses more than this share of its memory budget, the operator first has idle models release the memory
    that they can spare, and then evicts models. The share is at most 0.95."""
    low_watermark: Watermark = 0.75
    """The operator evicts models until a pod uses no more than this share of its memory budget, and reloads evicted
    models while they fit under it."""
    min_residency: Duration = "30s"
    """A model that has been loaded stays for at least this long, unless it is idle and a request needs its room. The
    operator reloads an evicted model only after there has been room for it for as long."""
    idle_unload_after: Duration | None = None
    """A model that has had no request for this long is evicted, even if there is room. By default idle models stay."""
    gpu_budget: Bytes | None = None
    """Limits the GPU memory that a pod uses on each of its GPUs. The default is the whole device."""


_LOW_BELOW_HIGH = Rule(
    "lowWatermark must be below highWatermark; they are 0.75 and 0.9 unless set",
    "self.lowWatermark < self.highWatermark",
    lambda memory: memory.low_watermark < memory.high_watermark,
)


class HubSpec(SchemaObject):
    """The way that workers reach the Hugging Face hub."""

    cache_claim: ObjectName | None = None
    """Names a PersistentVolumeClaim that holds the cache of downloaded models, which all workers share. By default each
    pod has its own cache in an emptyDir."""
    offline: bool = False
    """Makes workers use only what is already in the cache, as on an air-gapped cluster. The cache is then mounted
    read-only."""
    token_secret: ObjectName | None = None
    """Names a Secret whose key `token` holds a Hugging Face token, for gated and private models."""
    endpoint: Url | None = None
    """Workers download from the mirror of the hub at this URL."""


class TracingSpec(SchemaObject):
    """The destination and the sampling of OpenTelemetry traces."""

    endpoint: Url
    """Traces go to the collector at this base URL, such as `http://collector.monitoring:4318`. It must take OTLP over
    HTTP."""
    sample_percent: Annotated[int, Field(ge=0, le=100)] = 100
    """This percentage of requests is traced. A request whose caller has already made a sampling decision follows that
    decision instead."""


class Spec(SchemaObject):
    """The spec lists the models to serve, and describes the pods that serve them."""

    device: Device = "cuda"
    """Chooses whether the workers compute on GPUs or on the CPU, and with that their container image."""
    gpu_resource_name: ExtendedResourceName = "nvidia.com/gpu"
    """Worker pods ask for their GPUs as this extended resource."""
    models: ModelList
    """Lists the models to serve. Every worker loads its own part of the models that fit in its memory, and loads the
    others on demand. Pods follow a change to this list without restarting, unless a listed model's `uri` changes or
    another PersistentVolumeClaim has to be mounted."""
    aliases: AliasList = []
    """Lists [aliases](teams.md#aliases-and-canaries), which split requests by weight among models of this resource and
    of others. Changing the list restarts no pod."""
    visual: Annotated[EncoderSpec, *WORKER_RULES] | None = None
    """Runs the vision encoders, which encode images, in pods of their own. If this role is left out, they run in the
    prefill pods, or in the decode pods if prefill is left out too."""
    audio: Annotated[EncoderSpec, *WORKER_RULES] | None = None
    """Runs the audio encoders, which encode recordings, in pods of their own. If this role is left out, they run in the
    prefill pods, or in the decode pods if prefill is left out too."""
    prefill: Annotated[WorkerSpec, *WORKER_RULES] | None = None
    """Turns on disaggregated prefill: these pods process prompts, and hand the KV cache to the decode pods. If this
    role is left out, the decode pods process prompts themselves."""
    decode: Annotated[DecodeSpec, *WORKER_RULES] | None = None
    """Configures the pods that generate tokens. If this role is left out, the last listed of visual, audio and prefill
    generates them. If no role is listed, one decode pod runs everything."""
    kv_transport: KvTransport = "tcp"
    """Chooses how the KV cache goes from the prefill pods to the decode pods. `tcp` needs nothing. `nixl` moves it from
    GPU to GPU where the network has RDMA, and needs an image that is built with NIXL."""
    gateway: Annotated[GatewaySpec, REPLICAS_OR_AUTOSCALING] = GatewaySpec()
    """Configures the pods that serve the OpenAI-compatible API and route requests to the workers."""
    memory: Annotated[MemorySpec, _LOW_BELOW_HIGH] = MemorySpec()
    """Decides when models are evicted from memory and reloaded. Pods follow a change without restarting."""
    hub: HubSpec = HubSpec()
    """Configures how workers download `hf://` models from the Hugging Face hub."""
    storage: StorageSpec = StorageSpec()
    """Configures how workers download `s3://` and `oci://` models. They are cached beside those of the hub."""
    tracing: TracingSpec | None = None
    """Makes the pods export OpenTelemetry traces. By default they export none."""
    suspend: bool = False
    """Stops every pod, the gateway's too, and keeps the resource with its Service, its token and its models' commits.
    Open requests are finished first. No request wakes a suspended resource."""
    rollout_timeout: Duration = "30m"
    """A rolling update is rolled back if this long passes without progress: no new pod is scheduled, started or
    ready, no model loads, and no byte is downloaded."""
    pod_template: PodTemplate = PodTemplate()
    """Patches every pod, the gateway's too, with a strategic merge, as `kubectl patch` would."""

    @property
    def roles(self) -> dict[Role, WorkerSpec]:
        """The worker roles that the spec lists, in the order that a request passes through them."""
        return {role: getattr(self, role) for role in Role if getattr(self, role) is not None}

    @property
    def pod_groups(self) -> dict[str, WorkerSpec | GatewaySpec]:
        """The roles that the spec lists, and then the gateway."""
        return {str(role): workers for role, workers in self.roles.items()} | {"gateway": self.gateway}


_HEADLESS_SUFFIXES = tuple(f"-{role}-pods" for role in Role)

NAME_RULES = (
    matching(
        f"[a-z]([-a-z0-9]{{0,{MAX_NAME_LENGTH - 2}}}[a-z0-9])?",
        f"names a Service, so it takes at most {MAX_NAME_LENGTH} of a-z, 0-9 and -, and starts with a letter",
    ),
    Rule(
        f"must not end in {', '.join(_HEADLESS_SUFFIXES)}, which name the Services of another resource's workers",
        f"!self.matches('({'|'.join(_HEADLESS_SUFFIXES)})$')",
        lambda name: not name.endswith(_HEADLESS_SUFFIXES),
    ),
)
"""The rules on `metadata.name`. They keep the names of a resource's children valid, and apart from another's."""


class Metadata(SchemaObject):
    """The part of a resource's metadata that the operator reads."""

    model_config = ConfigDict(extra="ignore")  # labels, annotations and what the API server adds

    name: Annotated[str, *NAME_RULES]
    namespace: str | None = None
    uid: str | None = None


class ModelDeployment(SchemaObject):
    """A whole resource, as a manifest or the API server gives it."""

    api_version: Literal["quartet.dev/v1alpha1"]
    kind: Literal["ModelDeployment"]
    metadata: Metadata
    spec: Spec
    status: dict[str, Any] = {}
