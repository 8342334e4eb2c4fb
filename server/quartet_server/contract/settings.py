"""What a pod is told when it starts.

A pod runs `python -m quartet_server.worker` or `python -m quartet_server.gateway` with `--settings FILE`, which holds
one of the classes below as JSON. What differs between pods of one role, or is secret, comes from the environment.
Workers also obey the hub's own variables (`HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_TOKEN`, `HF_ENDPOINT`).
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from quartet_server.contract.limits import DEFAULT_LIMITS, Limits
from quartet_server.contract.roles import Role

PORT = 8000
NIXL_PORTS = range(8100, 8356)
"""With `kv_transport` set to nixl, a pod's ranks listen on some of these. No token guards them."""

LIVE_FIELDS = {"aliases", "callers", "models", "memory", "required"}
"""A pod follows changes of these in its file. A change of any other needs a new pod."""

TOKEN_VARIABLE = "QUARTET_TOKEN"
"""The deployment's secret. Workers want it as a bearer token on all routes but the probes and `/metrics`."""
MEMORY_LIMIT_VARIABLE = "QUARTET_MEMORY_LIMIT"
"""The container's memory limit in bytes, if it has one."""
CPU_LIMIT_VARIABLE = "QUARTET_CPU_LIMIT"
"""The container's CPU limit in whole cores, rounded up, if it has one."""
GPU_PLACES_VARIABLE = "QUARTET_GPU_PLACES"
"""Where pods see the same GPUs, this is `FIRST/ALL`: how many ranks come before this pod's, and how many there are."""
POD_INDEX_VARIABLE = "QUARTET_POD_INDEX"
"""With `nodes`, this pod's number among its role's. Each run of `nodes` pods is a group, whose first pod leads."""
POD_ADDRESSES_VARIABLE = "QUARTET_POD_ADDRESSES"
"""With `nodes`, each of the role's pods as `host:port`, in order and with spaces between, or one with `{}` for any."""
POD_VERSION_VARIABLE = "QUARTET_POD_VERSION"
"""With `nodes`, the pods of a group work together only if this is the same in all."""
LOOPBACK_COLLECTIVES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""The environment that keeps `torch.distributed` from listening to the network."""
S3_KEYS_VARIABLE = "QUARTET_S3_KEYS_DIR"
"""A folder whose files, which are named as the `AWS_*` variables, hold the keys for `s3://` sources."""
PLAIN_REGISTRIES_VARIABLE = "QUARTET_PLAIN_HTTP_REGISTRIES"
"""The registries that are called without TLS, each as `host[:port]`, with spaces between them."""
TAG_PREFIX = "tag."
"""In a store's revision this stands before a tag or a label, which could otherwise look like a commit."""

API_KEY_VARIABLE = "QUARTET_API_KEY"
"""Keys that the gateway wants of its clients, besides those in its `api_key_folder`. Optional."""
API_KEY_FOLDER_VARIABLE = "QUARTET_API_KEYS_DIR"
"""For `quartet serve`, a folder that is laid out as the key Secret would be mounted. Optional."""

TARGET_KEYS_FILE = "/etc/quartet-targets/keys.json"
"""Maps the name of each `keySecret` that an alias has to the API key in that Secret."""

LOG_FORMAT_VARIABLE = "QUARTET_LOG_FORMAT"
"""Logs are JSON if this is `json`, and otherwise text."""

REFUSED_EXIT_CODE = 78
"""A pod that cannot run with its settings prints one line that says why, as its last, and exits with this code."""

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
ImageDetail = Literal["low", "high"]
Task = Literal["chat", "transcribe", "speak", "embed", "rerank", "classify"]
Quantization = Literal["none", "int8", "int4"]
Activations = Literal["auto", "wide", "int8", "bfloat16"]
EncoderQuantization = Literal["none", "int8"]
Speculation = Literal["none", "promptLookup"]
Admission = Literal["forecast", "worstCase"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "fp8"]
KvTransport = Literal["tcp", "nixl"]
SamplingDefaults = Literal["api", "checkpoint"]

# The defaults of fields below, which the resource's schema shares.
MAX_WAITING = 512
SEGMENT_TOKENS = 2048
STALL_SECONDS = 120
HOLD_SECONDS = 300
MAX_LOADED_ADAPTERS = 16


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RemoteSource(_Settings):
    """A model that is downloaded. All pods take one version of it, which is called its commit."""

    repo: str
    revision: str | None = None
    path: str = ""
    """The path in the repository of the model's folder, or of its GGUF or ONNX file."""

    @property
    def origin(self) -> str:
        return f"{self.repo}@{self.revision or 'main'}"


class HubSource(RemoteSource):
    """A model on the Hugging Face hub."""


class StoreSource(RemoteSource):
    """A model in an object store, where `repo` is `s3://bucket/folder`, or in a registry: `oci://host/name`."""

    uri: str

    @property
    def origin(self) -> str:
        """In a bucket, each file of a folder has versions of its own."""
        return f"{super().origin} {self.path}" if self.is_s3 else super().origin

    @property
    def is_s3(self) -> bool:
        return self.repo.startswith("s3://")


class FolderSource(_Settings):
    """A model whose files the pod can already see, as on a volume."""

    path: str


class WorkerAdapter(_Settings):
    """One of a model's LoRA adapters. The fields are those of `WorkerModel`."""

    name: str
    source: HubSource | StoreSource | FolderSource
    commit: str | None = None


class WorkerModel(_Settings):
    """What a worker is told of one entry in the resource's `models`, where the fields are described."""

    name: str
    source: HubSource | StoreSource | FolderSource
    commit: str | None = None
    """The commit that the source's revision stands for in all pods, once one of them has resolved it."""
    task: Task | None = None
    pinned: bool = False
    priority: int = 0
    dtype: Dtype = "auto"
    quantization: Quantization = "none"
    unquantized_layers: list[str] = []
    activations: Activations = "auto"
    speculation: Speculation = "none"
    max_context: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_dtype: KvDtype = "auto"
    prefix_cache_bytes: int | None = None
    host_cache_bytes: int = 0
    adapters: list[WorkerAdapter] = []
    max_loaded_adapters: int = MAX_LOADED_ADAPTERS


class StageSettings(_Settings):
    """How one stage runs, for all models, in whichever pod it is placed."""

    max_batch_size: int | None = None
    max_waiting: int = MAX_WAITING
    dtype: Dtype | None = None
    """An encoder's dtype, which overrides the model's."""
    quantization: EncoderQuantization = "none"
    embedding_cache_bytes: int | None = None
    """Only encoders use this and `quantization`."""
    segment_tokens: int = SEGMENT_TOKENS
    """Only decode uses this and `admission`."""
    admission: Admission = "forecast"


class MemoryPolicy(_Settings):
    """The resource's `memory`. Watermarks are shares of a pod's budget, times are seconds, and sizes are bytes."""

    high_watermark: float = 0.9
    low_watermark: float = 0.75
    min_residency: float = 30
    idle_unload_after: float | None = None
    gpu_budget: int | None = None


class WorkerSettings(_Settings):
    """The settings file of a worker pod."""

    role: Role
    stages: dict[Role, StageSettings]
    """The role's own stage, and those of the roles that were left out and run here."""
    device: Literal["cpu", "cuda", "auto"]
    data_parallel: int = 1
    tensor_parallel: int = 1
    nodes: int = 1
    """The pods that the ranks are dealt out to, in order, replica after replica."""
    kv_transport: KvTransport = "tcp"
    stall_seconds: float = STALL_SECONDS
    memory: MemoryPolicy = MemoryPolicy()
    models: list[WorkerModel]
    required: list[str] = []
    """During a rollout: a new pod on which one of these models fails does not become ready."""

    @property
    def ranks_per_pod(self) -> int:
        return self.data_parallel * self.tensor_parallel // self.nodes

    def place_of(self, replica: int, rank: int) -> tuple[int, int]:
        """Returns which pod of the group runs a rank, and how many ranks come before it there."""
        return divmod(replica * self.tensor_parallel + rank, self.ranks_per_pod)

    def in_fullest_pod(self, sizes: Sequence[Sequence[float]]) -> int:
        """Adds up sizes, given by replica and rank, for each pod of the group, and returns the largest sum."""
        sums = [0.0] * self.nodes
        for replica, by_rank in enumerate(sizes):
            for rank, size in enumerate(by_rank):
                sums[self.place_of(replica, rank)[0]] += size
        return math.ceil(round(max(sums), 3))


class RequestDefaults(_Settings):
    """A model's `defaults`, for the requests that do not say."""

    sampling: SamplingDefaults = "api"
    truncate: bool = False
    allow_special_tokens: bool = False
    vad_filter: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class GatewayModel(_Settings):
    """What a gateway is told of one entry in the resource's `models`."""

    name: str
    image_detail: ImageDetail = "high"
    max_image_pixels: int | None = None
    transcribe_with: str | None = None
    speak_with: str | None = None
    chat_template: str | None = None
    defaults: RequestDefaults = RequestDefaults()
    adapters: list[str] = []


class CallerSettings(_Settings):
    """What one entry of the key Secret may do. None is no limit."""

    name: str
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    priority: int = 0
    models: list[str] | None = None


class AliasTarget(_Settings):
    """A model or an adapter that answers a share of an alias's requests."""

    model: str
    weight: int = 1
    deployment: str | None = None
    """The resource that has the model, unless it is this one. `url` is then where its gateways are."""
    url: str | None = None
    key_secret: str | None = None

    @property
    def name(self) -> str:
        return f"{self.deployment}/{self.model}" if self.deployment else self.model


class GatewaySettings(_Settings):
    """The settings file of a gateway pod."""

    models: list[GatewayModel]
    workers: dict[Role, list[str]]
    """The `host:port` entries of each role that has pods. Every address that a host resolves to is one pod."""
    limits: Limits = DEFAULT_LIMITS
    sleepers: list[Role] = []
    """The stages that may have no pod until a request wants one."""
    hold_seconds: float = HOLD_SECONDS
    """How long a request may wait for a pod to come up."""
    api_key_folder: str | None = None
    fetch_media: bool = True
    allowed_media_hosts: list[str] = []
    allowed_origins: list[str] = []
    callers: list[CallerSettings] = []
    isolate_caches: bool = False
    aliases: dict[str, list[AliasTarget]] = {}
    target_keys_file: str = TARGET_KEYS_FILE
