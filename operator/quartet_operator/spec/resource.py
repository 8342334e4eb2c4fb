"""The fields of a ModelDeployment. Their docstrings become the descriptions of the CRD and of docs/resource.md."""

import ipaddress
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from quartet_operator.spec.duration import Duration
from quartet_operator.spec.quantity import Bytes, BytesOrZero, Quantity, amount
from quartet_operator.spec.rules import Rule, matching
from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import (
    HOLD_SECONDS,
    MAX_WAITING,
    SEGMENT_TOKENS,
    STALL_SECONDS,
    Admission,
    Dtype,
    ImageDetail,
    Quantization,
    Speculation,
    Task,
)

GROUP = "quartet.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ModelDeployment"
PLURAL = "modeldeployments"

MAX_MODELS = 64  # the API server prices the rules that compare models by the square of this
MAX_NAME_LENGTH = 50  # with "-prefill-pods", the 63 characters of a Service's name

LOCAL_ONLY = "file:// works only with `quartet serve`; on a cluster, use pvc://claim/path"

Device = Literal["cpu", "cuda"]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_OBJECT_NAME = rf"{_LABEL}(\.{_LABEL})*"
_HOST = rf"(\*\.)?({_LABEL}\.)*[a-z]([-a-z0-9]*[a-z0-9])?"
_REPO_PART = "[A-Za-z0-9_][-A-Za-z0-9_.]*"

ObjectName = Annotated[
    str, Field(max_length=253), matching(_OBJECT_NAME, "must be the name of an object in the same namespace")
]
Url = Annotated[str, Field(max_length=512), matching("https?://[^ /]+(/[^ ]*)?", "must be an http or https URL")]
ModelName = Annotated[str, Field(min_length=1, max_length=256)]


class Fields(BaseModel):
    # Strict, since the API server converts nothing either.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        alias_generator=to_camel,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """To the API server, a field with no value is a field left out."""
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        return {key: item for key, item in value.items() if item is not None or key not in known}


class KvCache(Fields):
    size: Bytes | None = None
    """Bytes of KV cache for this model in each `dataParallel` group of prefill and decode. Default: sized from the
    pod's memory."""
    dtype: Dtype = "auto"
    """The width of cached keys and values. `auto` is float16 on the CPU, and the model's dtype on CUDA."""
    prefix_size: BytesOrZero | None = None
    """How much of it may keep the prefixes of finished requests; 0 for none. Default: all of it on CUDA or when `size`
    is set, and otherwise one full context or 8,192 tokens, whichever is more."""
    host_size: BytesOrZero = 0
    """Bytes of the host's memory, in each group, for the prefixes that the cache drops."""


class Model(Fields):
    name: ModelName | None = None
    """What requests call the model. Default: the URI without its scheme and revision, so the repository id."""
    uri: Annotated[
        str,
        Field(max_length=512),
        matching(
            rf"hf://{_REPO_PART}(/{_REPO_PART})*/?(@[-A-Za-z0-9_./]+)?|pvc://{_OBJECT_NAME}(/.*)?|file:///.*",
            "must be hf://repo, hf://repo/folder, either with @revision, pvc://claim/path or file:///path",
        ),
        Rule("must not contain /../", "!(self + '/').contains('/../')", lambda uri: "/../" not in f"{uri}/"),
    ]
    """Where the checkpoint is: `hf://repo[/folder][@revision]`, `pvc://claim/path` on a cluster, or `file:///path`
    locally. For a Piper voice, its folder or its `.onnx` file."""
    task: Task | None = None
    """What the model is for. Default: found from its config."""
    pinned: bool = False
    """Always keep it in memory."""
    priority: Annotated[int, Field(ge=-(2**31), le=2**31 - 1)] = 0
    """A model with a higher one is loaded sooner and evicted later."""
    image_detail: ImageDetail = "high"
    """The detail of images whose request names none. `low` is one tile an image."""
    max_image_pixels: Count | None = None
    """Larger images are shrunk to this many pixels before the model's own processing. Default: no limit."""
    transcribe_with: ModelName | None = None
    """Another model of this list, which turns `input_audio` into text for this one."""
    speak_with: ModelName | None = None
    """Another model of this list, which speaks this one's answers when a request asks for audio."""
    dtype: Dtype = "auto"
    """The width of the weights. On the CPU, `auto` is the narrowest width that holds them exactly, and sums are always
    float32. On CUDA it is the checkpoint's."""
    quantization: Quantization = "none"
    """`int8` rounds the language model's weights as they are loaded. The encoders have a field of their own."""
    unquantized_layers: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64)] = []
    """Layers that no `quantization` touches, such as `lm_head`, `layers.0` or `mlp.*_proj`: any run of the dotted parts
    of a tensor's name, with `*` for any text."""
    speculation: Speculation = "none"
    """`promptLookup` guesses tokens from earlier ones, which speeds up answers that repeat their prompt."""
    max_context: Count | None = None
    """The most tokens in a prompt and its answer together. Default: the model's own limit."""
    kv_cache: KvCache = KvCache()
    """The model's cache of keys and values."""
    chat_template: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """A Jinja template that replaces the checkpoint's."""

    @property
    def served_name(self) -> str:
        return self.name or self.uri.partition("://")[2].partition("@")[0]


def _served_name(model: str) -> str:
    """`Model.served_name` in CEL."""
    return f"(has({model}.name) ? {model}.name : {model}.uri.find('//[^@]*').substring(2))"


def _names_another(field: str) -> Rule:
    alias = to_camel(field)
    return Rule(
        f"{alias} must name another model of this list",
        f"self.all(a, !has(a.{alias}) || a.{alias} != {_served_name('a')}"
        f" && self.exists(b, a.{alias} == {_served_name('b')}))",
        lambda models: all(getattr(a, field) in (None, *(b.served_name for b in models if b is not a)) for a in models),
    )


Models = Annotated[
    list[Model],
    Field(min_length=1, max_length=MAX_MODELS),
    Rule(
        "two models have the same name; give each its own",
        f"self.all(a, self.exists_one(b, {_served_name('a')} == {_served_name('b')}))",
        lambda models: len({model.served_name for model in models}) == len(models),
    ),
    _names_another("transcribe_with"),
    _names_another("speak_with"),
]

_RESOURCE_NAMES = ["cpu", "memory", "ephemeral-storage"]

Amounts = Annotated[
    dict[str, Quantity],
    Field(max_length=8),
    Rule(
        "takes cpu, memory and ephemeral-storage; GPUs follow from dataParallel and tensorParallel,"
        " and other resources go in podTemplate",
        f"self.all(name, name in {_RESOURCE_NAMES})",
        lambda amounts: all(name in _RESOURCE_NAMES for name in amounts),
    ),
]


class _Resources(Fields):
    requests: Amounts = {}
    """The `cpu`, `memory` and `ephemeral-storage` that the scheduler sets aside for each pod."""
    limits: Amounts = {}
    """The most that each pod may use. A worker sizes its threads by `cpu` and its caches by `memory`."""


Resources = Annotated[
    _Resources,
    Rule(
        "a request is above its limit",
        f"!has(self.requests) || !has(self.limits) || {_RESOURCE_NAMES}.all(name,"
        " !(name in self.requests && name in self.limits)"
        " || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))",
        lambda it: all(amount(it.requests[name]) <= amount(it.limits[name]) for name in it.requests.keys() & it.limits),
    ),
]


class PodMetadata(Fields):
    labels: dict[str, str] = {}
    """Added to the pods' labels."""
    annotations: dict[str, str] = {}
    """Added to the pods' annotations."""


class PodTemplate(Fields):
    metadata: PodMetadata = PodMetadata()
    """The pods' labels and annotations."""
    spec: dict[str, Any] = {}
    """Any part of a native pod spec. The container is named `main`."""


class Pods(Fields):
    replicas: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many pods."""
    resources: Resources = _Resources()
    """CPU and memory of each pod."""
    pod_template: PodTemplate = PodTemplate()
    """Merged over these pods as `kubectl patch` would, after `spec.podTemplate`."""


class Autoscaling(Fields):
    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """The fewest pods. At 0, the gateway holds a request while its role is woken."""
    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The most pods."""
    target_queue: Count = 4
    """The files or requests that one pod should have in hand. Decode also scales to keep its KV under 80% full."""
    scale_down_delay: Duration = "5m"
    """How long fewer pods must have been enough before any is stopped."""
    external: bool = False
    """Leave the Deployment's replicas to an HPA or KEDA."""


Scaling = Annotated[
    Autoscaling,
    Rule(
        "needs either a maxReplicas that is at least minReplicas, or external: true and nothing else",
        "self.external ? !has(self.maxReplicas) && self.minReplicas == 1 && self.targetQueue == 4"
        " && self.scaleDownDelay == '5m' : has(self.maxReplicas) && self.minReplicas <= self.maxReplicas",
        lambda it: it == Autoscaling(external=True) if it.external else it.min_replicas <= (it.max_replicas or -1),
    ),
]
_ONE_COUNT = Rule(
    "takes either replicas or autoscaling",
    "!has(self.autoscaling) || self.replicas == 1",
    lambda pods: pods.autoscaling is None or pods.replicas == 1,
)


class Workers(Pods):
    autoscaling: Scaling | None = None
    """In place of `replicas`."""
    data_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """Copies of each model in a pod. On CUDA a pod gets `dataParallel` times `tensorParallel` GPUs."""
    tensor_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """Ranks that share one copy of each model. A model that cannot be cut this many ways runs whole on one."""
    device: Device | None = None
    """Overrides `spec.device` for this role."""
    max_batch_size: Count | None = None
    """In each group and for each model. For visual and audio, the tiles, images or windows in one encoder pass (default
    8, or fewer if they would take over 15% of the memory). For prefill and decode, the requests running at once
    (default 64)."""
    max_waiting: Count = MAX_WAITING
    """The most requests, or files, that wait for one model in one pod. More get a 429."""
    stall_timeout: Duration = f"{STALL_SECONDS}s"
    """Ranks that finish no step for this long are taken to hang, and are restarted. Loads get more time."""

    @property
    def may_sleep(self) -> bool:
        return self.autoscaling is not None and (self.autoscaling.external or not self.autoscaling.min_replicas)


class Encoders(Workers):
    dtype: Dtype | None = None
    """Overrides each model's `dtype` for its encoder."""
    quantization: Quantization = "none"
    """Of each model's encoder in this role."""
    embedding_cache_size: BytesOrZero | None = None
    """Bytes of embeddings that each pod keeps for files that come again. Default: 256Mi or 5% of the pod's memory,
    whichever is less."""


class Decoders(Workers):
    segment_tokens: Count = SEGMENT_TOKENS
    """A generation is given room for at most this many tokens at a time. Clients see one stream."""
    admission: Admission = "forecast"
    """`forecast` admits requests by the lengths of recent answers, and pauses some if that was wrong. `worstCase` keeps
    room for each one's whole segment."""


class GatewayService(Fields):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    annotations: dict[str, str] = {}
    """Added to the Service's annotations."""


class RequestLimits(Fields):
    body_size: Bytes = f"{DEFAULT_LIMITS.body_bytes >> 20}Mi"
    """A request's body, together with the files that it names by URL."""
    json_depth: Annotated[int, Field(ge=8, le=200)] = DEFAULT_LIMITS.json_depth
    """Levels of nesting in a JSON body."""
    media_items: Annotated[int, Field(ge=0, le=4096)] = DEFAULT_LIMITS.media_items
    """Images and recordings in a chat request."""
    image_pixels: Count = DEFAULT_LIMITS.image_pixels
    """Pixels in an image, as its header gives them."""
    audio_seconds: Count = DEFAULT_LIMITS.audio_seconds
    """Seconds of a recording in a chat request, as decoded."""
    transcription_seconds: Count = DEFAULT_LIMITS.transcription_seconds
    """Seconds of a recording to transcribe or translate. Memory does not grow with it."""
    schema_size: Bytes = f"{DEFAULT_LIMITS.schema_bytes >> 10}Ki"
    """A request's `tools` and `response_format` together, as compact JSON."""
    speech_characters: Count = DEFAULT_LIMITS.speech_characters
    """Characters of a text to speak."""
    choices: Annotated[int, Field(ge=1, le=4096)] = DEFAULT_LIMITS.choices
    """Answers to one request: `n`, times the number of prompts."""
    fetch_timeout: Duration = f"{DEFAULT_LIMITS.fetch_seconds}s"
    """The time to fetch one file by URL, redirects included."""
    fetch_redirects: Annotated[int, Field(ge=0, le=20)] = DEFAULT_LIMITS.fetch_redirects
    """Redirects that one fetch follows."""


def _is_host_or_network(text: str) -> bool:
    try:
        return bool(re.fullmatch(_HOST, text) or ipaddress.ip_network(text, strict=False))
    except ValueError:
        return False


MediaHost = Annotated[
    str,
    Field(max_length=253),
    Rule(
        "must be a host's name in lower case, *.domain, an address or a CIDR block, with no scheme or port",
        f"self.matches(r'^({_HOST})$') || isIP(self) || isCIDR(self)",
        _is_host_or_network,
    ),
]


class Gateway(Pods):
    api_key_secret: ObjectName | None = None
    """A Secret in which each line of each value is an API key. Default: no key is asked for."""
    hold_timeout: Duration = f"{HOLD_SECONDS // 60}m"
    """How long a request waits for a role that has no pod, or for a model's first load."""
    limits: RequestLimits = RequestLimits()
    """The most that one request may ask for."""
    fetch_media: bool = True
    """Fetch the images and recordings that requests name by an http or https URL."""
    allowed_media_hosts: Annotated[list[MediaHost], Field(max_length=64)] = []
    """Names, `*.domains`, addresses and CIDR blocks that may be fetched from although they are not public."""
    service: GatewayService = GatewayService()
    """The Service that clients call. It has the resource's name, on port 80."""


# A rule, since the API server tells someone who writes 90 that a schema's maximum of 0.95 is 0.
Watermark = Annotated[
    float,
    Rule("must be a share above 0 and at most 0.95", "self > 0.0 && self <= 0.95", lambda share: 0 < share <= 0.95),
]


class _Memory(Fields):
    high_watermark: Watermark = 0.9
    """Above this share of a pod's budget, at most 0.95, the operator has optional memory released, and then evicts."""
    low_watermark: Watermark = 0.75
    """It evicts down to this share, and reloads models up to it."""
    min_residency: Duration = "30s"
    """How long a model stays once loaded, unless it is idle and a request needs its room. Room must last as long before
    a model is reloaded."""
    idle_unload_after: Duration | None = None
    """Evict a model that has had no request for this long, even if there is room. Default: never."""
    gpu_budget: Bytes | None = None
    """Bytes that a pod may use of each of its GPUs. Default: the whole device."""


Memory = Annotated[
    _Memory,
    Rule(
        "lowWatermark must be below highWatermark; they are 0.75 and 0.9 unless set",
        "self.lowWatermark < self.highWatermark",
        lambda memory: memory.low_watermark < memory.high_watermark,
    ),
]


class Hub(Fields):
    cache_claim: ObjectName | None = None
    """A PersistentVolumeClaim that holds the hub's cache, shared by the workers. Default: an emptyDir in each pod."""
    offline: bool = False
    """Use only what is in the cache, and mount it read-only."""
    token_secret: ObjectName | None = None
    """A Secret whose key `token` holds a Hugging Face token, for gated and private models."""
    endpoint: Url | None = None
    """The URL of a mirror of the hub."""


class Tracing(Fields):
    endpoint: Url
    """The base URL of a collector that takes OTLP over HTTP, such as `http://collector.monitoring:4318`."""
    sample_percent: Annotated[int, Field(ge=0, le=100)] = 100
    """Of the requests whose callers have not decided, how many are traced."""


class Spec(Fields):
    device: Device = "cuda"
    """Where the workers compute. It also chooses their image."""
    gpu_resource_name: Annotated[
        str,
        Field(max_length=253),
        matching(f"{_OBJECT_NAME}/[A-Za-z0-9][-A-Za-z0-9_.]*", "must be an extended resource, such as nvidia.com/gpu"),
    ] = "nvidia.com/gpu"
    """The resource that GPUs are counted in."""
    models: Models
    """The models to serve. Every worker loads its own part of those that fit, and of the others on demand. Pods follow
    a change without restarting, except that of a listed model's `uri`, or one that needs another claim."""
    visual: Annotated[Encoders, _ONE_COUNT] | None = None
    """Pods that encode images. Left out, prefill does, or else decode."""
    audio: Annotated[Encoders, _ONE_COUNT] | None = None
    """Pods that encode sound. Left out, prefill does, or else decode."""
    prefill: Annotated[Workers, _ONE_COUNT] | None = None
    """Pods that read prompts. Left out, decode does."""
    decode: Annotated[Decoders, _ONE_COUNT] | None = None
    """Pods that generate tokens. Left out, the last listed role does. With no role listed, one decode pod runs all."""
    gateway: Gateway = Gateway()
    """Pods that take requests and route them to the workers."""
    memory: Memory = _Memory()
    """When models are evicted and reloaded. Pods follow a change without restarting."""
    hub: Hub = Hub()
    """How workers reach the Hugging Face hub, for `hf://` models."""
    tracing: Tracing | None = None
    """Where the pods send OpenTelemetry traces. Default: nowhere."""
    rollout_timeout: Duration = "30m"
    """A new version is rolled back if this long passes without another of its pods becoming ready."""
    pod_template: PodTemplate = PodTemplate()
    """Merged over every pod, the gateway's too, as `kubectl patch` would."""

    @property
    def roles(self) -> dict[Role, Workers]:
        """The roles that are listed."""
        return {role: workers for role in Role if (workers := getattr(self, role))}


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


class Metadata(Fields):
    model_config = ConfigDict(extra="ignore")  # labels, annotations and what the API server adds

    name: Annotated[str, *NAME_RULES]
    namespace: str | None = None
    uid: str | None = None


class ModelDeployment(Fields):
    api_version: Literal["quartet.dev/v1alpha1"]
    kind: Literal["ModelDeployment"]
    metadata: Metadata
    spec: Spec
    status: dict[str, Any] = {}
