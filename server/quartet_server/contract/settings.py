"""What a pod is told when it starts.

A pod runs `python -m quartet_server.worker` or `python -m quartet_server.gateway` with `--settings FILE`, which holds
one of the classes below as JSON. What differs between pods of one role, or is secret, comes from the environment.
Workers also obey the hub's own variables (`HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_TOKEN`, `HF_ENDPOINT`).
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from quartet_server.contract.limits import DEFAULT_LIMITS, Limits
from quartet_server.contract.roles import Role

PORT = 8000

LIVE_FIELDS = {"models", "memory", "required"}
"""A pod follows changes of these in its file. A change of any other needs a new pod."""

TOKEN_VARIABLE = "QUARTET_TOKEN"
"""The deployment's secret. Workers want it as a bearer token on all routes but the probes and `/metrics`."""
MEMORY_LIMIT_VARIABLE = "QUARTET_MEMORY_LIMIT"
"""In bytes. Optional."""
CPU_LIMIT_VARIABLE = "QUARTET_CPU_LIMIT"
"""In whole cores, rounded up. Optional."""

API_KEY_VARIABLE = "QUARTET_API_KEY"
"""Keys that the gateway wants of its clients, besides those in its `api_key_folder`. Optional."""

LOG_FORMAT_VARIABLE = "QUARTET_LOG_FORMAT"
"""`json`, or else text."""

REFUSED_EXIT_CODE = 78
"""A pod that cannot run with its settings prints one line that says why, as its last, and exits with this code."""

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
ImageDetail = Literal["low", "high"]
Task = Literal["chat", "transcribe", "speak", "embed", "rerank", "classify"]
Quantization = Literal["none", "int8"]
Speculation = Literal["none", "promptLookup"]
Admission = Literal["forecast", "worstCase"]

MAX_WAITING = 512
SEGMENT_TOKENS = 2048
STALL_SECONDS = 120
HOLD_SECONDS = 300


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class HubSource(_Settings):
    repo: str
    revision: str | None = None
    path: str = ""
    """Of a folder in the repository, or of a Piper voice's file."""

    @property
    def origin(self) -> str:
        return f"{self.repo}@{self.revision or 'main'}"


class FolderSource(_Settings):
    path: str


class WorkerModel(_Settings):
    name: str
    source: HubSource | FolderSource
    commit: str | None = None
    """That the source's revision stands for in all pods, once one has found it."""
    task: Task | None = None
    pinned: bool = False
    priority: int = 0
    dtype: Dtype = "auto"
    quantization: Quantization = "none"
    unquantized_layers: list[str] = []
    speculation: Speculation = "none"
    max_context: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_dtype: Dtype = "auto"
    prefix_cache_bytes: int | None = None
    host_cache_bytes: int = 0


class Stage(_Settings):
    max_batch_size: int | None = None
    max_waiting: int = MAX_WAITING
    dtype: Dtype | None = None
    """Encoders only. It overrides the model's."""
    quantization: Quantization = "none"
    embedding_cache_bytes: int | None = None
    """Encoders only, as is `quantization`."""
    segment_tokens: int = SEGMENT_TOKENS
    """Decode only, as is `admission`."""
    admission: Admission = "forecast"


class MemoryPolicy(_Settings):
    high_watermark: float = 0.9
    low_watermark: float = 0.75
    min_residency: float = 30
    idle_unload_after: float | None = None
    gpu_budget: int | None = None


class WorkerSettings(_Settings):
    role: Role
    stages: dict[Role, Stage]
    """The role's own stage, and those of the roles that were left out and run here."""
    device: Literal["cpu", "cuda", "auto"]
    data_parallel: int = 1
    tensor_parallel: int = 1
    stall_seconds: float = STALL_SECONDS
    memory: MemoryPolicy = MemoryPolicy()
    models: list[WorkerModel]
    required: list[str] = []
    """During a rollout: a new pod on which one of these models fails does not become ready."""


class GatewayModel(_Settings):
    name: str
    image_detail: ImageDetail = "high"
    max_image_pixels: int | None = None
    transcribe_with: str | None = None
    speak_with: str | None = None
    chat_template: str | None = None


class GatewaySettings(_Settings):
    models: list[GatewayModel]
    workers: dict[Role, list[str]]
    """For each role that has pods, `host:port` entries. Every address that a host resolves to is one pod."""
    limits: Limits = DEFAULT_LIMITS
    sleepers: list[Role] = []
    """The stages that may have no pod until a request wants one."""
    hold_seconds: float = HOLD_SECONDS
    api_key_folder: str | None = None
    fetch_media: bool = True
    allowed_media_hosts: list[str] = []
