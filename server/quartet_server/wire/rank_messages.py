"""The frames between a pod's HTTP process and the leading rank of a group, over a socket pair."""

from typing import Literal, NamedTuple

from msgspec import Struct

from quartet_server.contract.roles import Role
from quartet_server.wire.engine_events import Event, Handoff, RunnerStats
from quartet_server.wire.messages import (
    Card,
    Embedding,
    Encode,
    Generation,
    KvChunk,
    Paused,
    Read,
    Score,
    Tokens,
    Traces,
)


class Setup(Struct, frozen=True):
    """The first frame, and the only one that the other ranks get."""

    settings: str
    peers: list[int]
    """Inherited sockets to the group's other ranks, as `TensorParallelGroup` takes them."""
    rendezvous: int
    """An inherited file, through which `torch.distributed` finds them."""


class Inspect(Struct, frozen=True, tag=True):
    id: int
    entry: str
    """A `WorkerModel`, as JSON."""
    folder: str


class Load(Struct, frozen=True, tag=True):
    id: int
    entry: str
    folder: str
    fingerprint: str


class PoolSize(Struct, frozen=True):
    pages: int
    host_pages: int = 0
    prefix_pages: int = 0


class Open(Struct, frozen=True, tag=True):
    """Gives a loaded decoder its KV pool."""

    id: int
    model: str
    pool: PoolSize
    context: int


class Release(Struct, frozen=True, tag=True):
    id: int
    model: str


class Unload(Struct, frozen=True, tag=True):
    id: int
    model: str


class Retry(Struct, frozen=True, tag=True):
    """The answer to `OutOfMemory`."""

    model: str
    part: str


class StartScore(Struct, frozen=True, tag=True):
    id: int
    request: Score


class StartEncode(Struct, frozen=True, tag=True):
    id: int
    request: Encode
    key: str


class StartGeneration(Struct, frozen=True, tag=True):
    id: int
    generation: Generation
    handoff: Handoff
    skip: int = 0
    stopped: list[int] = []


class StartVoicing(Struct, frozen=True, tag=True):
    id: int
    model: str
    source: Read | list[bytes]


class Feed(Struct, frozen=True, tag=True):
    id: int
    item: Embedding | KvChunk | Tokens | Paused


class StartProfile(Struct, frozen=True, tag=True):
    id: int


class StopProfile(Struct, frozen=True, tag=True):
    id: int


class Close(Struct, frozen=True, tag=True):
    """Ends every request, whether or not it has finished."""

    id: int


class Ping(Struct, frozen=True, tag=True):
    """It passes through every rank and thread, so its `Pong` shows that none hangs."""


Command = (
    (Inspect | Load | Open | Release | Unload | Retry)
    | (StartEncode | StartGeneration | StartScore | StartVoicing | Feed | Close)
    | (StartProfile | StopProfile | Ping)
)


class KvProfile(Struct, frozen=True):
    page_size: int
    page_bytes: int
    group_page_bytes: int
    """Over the ranks of one group, which is how the spec counts."""
    context: int
    cross_attention_tokens: int
    running: int
    on_gpu: bool


class ModelProfile(Struct, frozen=True, tag=True):
    """Sizes are on the models' device: on one GPU, or over all groups in the host's memory."""

    fingerprint: str
    stages: list[Role]
    home: Role
    on_gpu: bool
    file_bytes: int
    weight_bytes: int
    loading_bytes: int
    """What a load takes beyond the weights while it runs, as `working_bytes` is for a step."""
    working_bytes: int
    kv: KvProfile | None
    notes: list[str]
    card: Card | None
    """Only where its home stage runs."""


class Loaded(Struct, frozen=True, tag=True):
    weight_bytes: list[dict[str, int]]
    """By rank and part: `visual`, `audio`, `decoder`, `scorer` or `vocoder`."""


class Done(Struct, frozen=True, tag=True):
    pass


Outcome = Event | ModelProfile | Loaded | Done | Traces


class Accelerator(NamedTuple):
    name: str
    total: int
    used: int
    ours: int
    """What torch's allocator holds of `used`."""


class Pong(Struct, frozen=True, tag=True):
    """The first says that the group has started."""

    accelerators: list[Accelerator]


class OutOfMemory(Struct, frozen=True, tag=True):
    """A step ran out of memory. That part waits for `Retry`, and the others go on."""

    model: str
    part: str
    remedy: Literal["release", "evict"]


class Refused(Struct, frozen=True, tag=True):
    reason: str


class Update(Struct, frozen=True, tag=True):
    """All that has happened since the last one: a step's tokens travel together."""

    events: list[tuple[int, Outcome]]
    runner_stats: dict[str, dict[str, RunnerStats]] | None = None
    """By model and part."""


Notice = Pong | OutOfMemory | Refused | Update
