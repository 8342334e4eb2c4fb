"""The frames between a pod's HTTP process and the leading rank of a replica, over a socket.

Commands go to the rank, and notices come back. A command's `id` is that of its job, and so is the id beside each event
in an `Update`. These messages never leave a pod or its group, so they are free to change between releases.
"""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

from quartet_server.contract.roles import Role
from quartet_server.wire.claim import UNNAMED, Caller
from quartet_server.wire.engine_events import Event, FedItem, Handoff, RunnerStats
from quartet_server.wire.messages import (
    Card,
    Encode,
    Generation,
    Read,
    Score,
    Traces,
)
from quartet_server.wire.nodes import Meeting
from quartet_server.wire.page_layout import PageLayout

LOAD_SECONDS = 300
"""The least time after which a rank that reads a model's files counts as hung."""
MOST_HELD_TOKENS = 16
"""A rank sends a stream's tokens before it has kept more than this many back."""
REFUSED_CHECKPOINT = "refused_checkpoint"
"""The code of a load's `Failure` if the same files would fail again."""


class InOnePod(Struct, frozen=True, tag=True):
    """How the ranks of a replica find each other if they have one parent."""

    peers: list[int]
    """Inherited sockets to the replica's other ranks, as `TensorParallelGroup` takes them."""
    rendezvous: int
    """An inherited file, through which `torch.distributed` finds them."""


class Setup(Struct, frozen=True):
    """The first frame, and the only one that the other ranks get."""

    settings: str
    """The `WorkerSettings`, as JSON."""
    meeting: InOnePod | Meeting
    fetches: int
    """An inherited socket. Each packet on it is a `Fetch` or a `Join`, with the connection that that was posted on."""


class InspectModel(Struct, frozen=True, tag=True):
    """Asks what a model needs, from its files and without loading it. The answer is one of `Inspected`."""

    id: int
    entry: str
    """A `WorkerModel`, as JSON."""
    folder: str
    limit_seconds: float = LOAD_SECONDS
    """The rank exits if the work takes longer. It goes on stepping meanwhile, so the worker would not see a hang."""


class LoadModel(Struct, frozen=True, tag=True):
    """Loads the weights of a model that was inspected and had this fingerprint. The answer is `Loaded`."""

    id: int
    entry: str
    folder: str
    fingerprint: str
    limit_seconds: float = LOAD_SECONDS


class InspectAdapter(Struct, frozen=True, tag=True):
    """Asks whether the LoRA adapter in `folder` fits a model. The answer is `AdapterProfile` or `Unsupported`."""

    id: int
    entry: str
    model_folder: str
    folder: str
    limit_seconds: float = LOAD_SECONDS


class LoadAdapter(Struct, frozen=True, tag=True):
    """Gives a loaded decoder an adapter that was inspected and had this fingerprint. The answer is `Loaded`."""

    id: int
    model: str
    folder: str
    fingerprint: str
    limit_seconds: float = LOAD_SECONDS


class UnloadAdapter(Struct, frozen=True, tag=True):
    """Frees an adapter that no request uses. It has no answer."""

    model: str
    fingerprint: str


class PoolSize(Struct, frozen=True):
    """The size of one replica's KV pool."""

    pages: int
    host_pages: int = 0
    """The pages of the prefix cache's second level, in the host's memory."""
    prefix_pages: int = 0
    """The most idle pages that the prefix cache may keep."""


class AllocatePool(Struct, frozen=True, tag=True):
    """Gives a loaded decoder its KV pool."""

    id: int
    model: str
    pool: PoolSize
    context: int


class ReleaseModel(Struct, frozen=True, tag=True):
    """Frees a model's KV pool and CUDA graphs, and keeps its weights."""

    id: int
    model: str


class UnloadModel(Struct, frozen=True, tag=True):
    """Frees all that a model has."""

    id: int
    model: str


class ParkModel(Struct, frozen=True, tag=True):
    """Frees all that a model has on its GPU, and keeps its weights in the host's memory for its next `LoadModel`.

    The answer is `Done`, or a `Failure` after which the model is unloaded.
    """

    id: int
    model: str
    limit_seconds: float = LOAD_SECONDS


class DropHostCopy(Struct, frozen=True, tag=True):
    """Frees the copy of a model's weights that parking has made, whether the model is parked now or loaded."""

    id: int
    model: str


class WarmUp(Struct, frozen=True, tag=True):
    """Has a decoder that has its KV pool run one pass ahead of need. The answer is `WarmedUp`."""

    id: int
    model: str


class Retry(Struct, frozen=True, tag=True):
    """Answers `OutOfMemory`: the remedy has been tried, and the step may run again."""

    model: str
    part: str


class StartScore(Struct, frozen=True, tag=True):
    """Begins to embed, rerank or classify a batch of inputs."""

    id: int
    request: Score
    claimant: str = ""
    caller: Caller = UNNAMED


class StartEncode(Struct, frozen=True, tag=True):
    """Begins to encode a file. The keys of its embeddings start with `key`."""

    id: int
    request: Encode
    key: str
    claimant: str = ""
    decoding_bytes: int = 0
    """The host memory that this replica may use for all the files that it decodes. Zero leaves that to the rank."""
    caller: Caller = UNNAMED


class StartGeneration(Struct, frozen=True, tag=True):
    """Begins a generation, or its prompt alone. The other fields are as in `Prefill` and `Generate`."""

    id: int
    generation: Generation
    handoff: Handoff
    skip: int = 0
    stopped: list[int] = []
    claimant: str = ""
    """The same in all jobs of one client's request, as in `Claim`. Empty makes the job a claimant by itself."""
    takes_offer: bool = False
    caller: Caller = UNNAMED


class StartVoicing(Struct, frozen=True, tag=True):
    """Begins to make sound: from a text, or from a talker's frames, of which `source` has the earlier latents."""

    id: int
    model: str
    source: Read | list[bytes]
    claimant: str = ""
    caller: Caller = UNNAMED


class Feed(Struct, frozen=True, tag=True):
    """Gives a job something that it waits for, which has come from another stage."""

    id: int
    item: FedItem


class StartProfile(Struct, frozen=True, tag=True):
    """Starts `torch.profiler` on every rank."""

    id: int


class StopProfile(Struct, frozen=True, tag=True):
    """Stops the profiler. The answer is `Traces`."""

    id: int


class Close(Struct, frozen=True, tag=True):
    """Ends a job and frees what it holds. Every job gets one, whether or not it has finished."""

    id: int


class Barrier(Struct, frozen=True, tag=True):
    """Is answered with `Done` between two steps, once every earlier command but a load has been carried out."""

    id: int


class Ping(Struct, frozen=True, tag=True):
    """A probe that passes through every rank and thread, so that its `Pong` shows that none hangs."""


Command = (
    (InspectModel | LoadModel | AllocatePool | ReleaseModel | UnloadModel | Retry)
    | (ParkModel | DropHostCopy | WarmUp)
    | (InspectAdapter | LoadAdapter | UnloadAdapter)
    | (StartEncode | StartGeneration | StartScore | StartVoicing | Feed | Close)
    | (StartProfile | StopProfile | Barrier | Ping)
)


class KvProfile(Struct, frozen=True):
    """What the pod has to know of a model's KV cache in order to size its pool."""

    page_size: int
    """The tokens in one page."""
    page_bytes: int
    """What one page takes on the models' device, counted as `ModelProfile` counts."""
    replica_page_bytes: int
    """What one page takes over the ranks of one replica, which is how the spec counts."""
    context: int
    cross_attention_tokens: int
    max_running: int
    """The most requests that run at once."""
    on_gpu: bool
    layout: PageLayout = PageLayout()

    def pages_for(self, tokens: int) -> int:
        """Returns the pages that one request of this length takes, its cross-attention KV included."""
        own_pages = self.layout.pages(math.ceil(tokens / self.page_size))
        return own_pages + math.ceil(self.cross_attention_tokens / self.page_size)


class ModelProfile(Struct, frozen=True, tag=True):
    """What a model is and needs in this pod, as predicted from its files.

    Sizes are on the models' device: on one GPU, or over all of one pod's ranks in the host's memory.
    """

    fingerprint: str
    stages: list[Role]
    """The stages that this pod runs for the model."""
    home: Role
    """The stage whose pods give the model's card."""
    on_gpu: bool
    file_bytes: int
    weight_bytes: int
    loading_bytes: int
    """What a load takes beyond the weights while it runs, as `working_bytes` is for a step."""
    working_bytes: int
    kv: KvProfile | None
    notes: list[str]
    card: Card | None
    """The model's card, in a pod that runs its home stage."""
    card_digest: str = ""
    """A hash of `card`, but for its context."""
    prefixes: dict[str, list[str]] | None = None
    """As in `WeightsNeeded`, for the other pods of a group. None stands for all the weights."""


class AdapterProfile(Struct, frozen=True, tag=True):
    """Answers `InspectAdapter` if the adapter fits."""

    fingerprint: str


class WeightsNeeded(Struct, frozen=True, tag=True):
    """Answers `InspectModel` if the small files show no fault, but weights that this pod needs are not yet fetched."""

    prefixes: dict[str, list[str]]
    """The prefixes of the tensors that this pod loads, by the folder of their checkpoint."""


class Unsupported(Struct, frozen=True, tag=True):
    """Answers `InspectModel` if the same files will never be served."""

    reason: str


class Loaded(Struct, frozen=True, tag=True):
    """Answers `LoadModel` with the size of the weights."""

    weight_bytes: list[dict[str, int]]
    """The bytes, by rank and part: `visual`, `audio`, `decoder`, `scorer` or `vocoder`."""


class Done(Struct, frozen=True, tag=True):
    """Answers a command that has no result."""


class WarmedUp(Struct, frozen=True, tag=True):
    """Answers `WarmUp`."""

    has_more: bool


Inspected = ModelProfile | WeightsNeeded | Unsupported
Outcome = Event | Inspected | AdapterProfile | Loaded | Done | WarmedUp | Traces
"""All that a job can be told."""


class Accelerator(NamedTuple):
    """One GPU and its memory, in bytes."""

    name: str
    total: int
    used: int
    torch_bytes: int
    """What torch's allocator holds of `used`."""
    is_shared: bool = False
    """Whether another pod is known to use it too."""


class Pong(Struct, frozen=True, tag=True):
    """Answers `Ping`. The first one says that the replica has started."""

    accelerators: list[Accelerator]


class OutOfMemory(Struct, frozen=True, tag=True):
    """A step ran out of memory. That part waits for `Retry`, and the others go on."""

    model: str
    part: str
    remedy: Literal["release", "evict"]


class Refused(Struct, frozen=True, tag=True):
    """The rank cannot run with the pod's settings, so restarting it would not help."""

    reason: str


class Update(Struct, frozen=True, tag=True):
    """All that has happened since the last one: a step's tokens travel together."""

    events: list[tuple[int, Outcome]]
    runner_stats: dict[str, dict[str, RunnerStats]] | None = None
    """The stats of every runner, by model and part."""


Notice = Pong | OutOfMemory | Refused | Update
