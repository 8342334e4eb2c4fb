"""The frames between a pod's HTTP process and the leading rank of a group, over a socket pair."""

from msgspec import Struct

from quartet_server.contract.roles import Role
from quartet_server.engine.events import Event, Route, Tally
from quartet_server.wire.messages import Card, Embedding, Encode, Generation, KvChunk, Tokens, Traces


class Setup(Struct, frozen=True):
    """The first frame, and the only one that the other ranks get."""

    settings: str
    peers: list[int]
    """Inherited sockets to the group's other ranks, as `Team` takes them."""
    rendezvous: int
    """An inherited file, through which `torch.distributed` finds them."""


class Load(Struct, frozen=True, tag=True):
    id: int
    model: str
    folder: str


class StartEncode(Struct, frozen=True, tag=True):
    id: int
    request: Encode
    key: str


class StartGeneration(Struct, frozen=True, tag=True):
    id: int
    generation: Generation
    route: Route
    skip: int = 0
    stopped: list[int] = []


class Feed(Struct, frozen=True, tag=True):
    id: int
    item: Embedding | KvChunk | Tokens


class StartProfile(Struct, frozen=True, tag=True):
    id: int


class StopProfile(Struct, frozen=True, tag=True):
    id: int


class Close(Struct, frozen=True, tag=True):
    """Ends every request, whether or not it has finished."""

    id: int


class Ping(Struct, frozen=True, tag=True):
    """It passes through every rank and thread, so its `Pong` shows that none hangs."""


Command = Load | StartEncode | StartGeneration | Feed | StartProfile | StopProfile | Close | Ping


class Loaded(Struct, frozen=True, tag=True):
    fingerprint: str
    stages: list[Role]
    weight_bytes: list[dict[str, int]]
    """By rank and part: `visual`, `audio` or `decoder`."""
    notes: list[str]
    card: Card | None
    """Only where the decode stage runs."""


class Profiling(Struct, frozen=True, tag=True):
    pass


Outcome = Event | Loaded | Profiling | Traces


class Pong(Struct, frozen=True, tag=True):
    """The first says that the group has started."""

    accelerators: list[tuple[str, int, int]]
    """Each one's name, its bytes in all, and those in use."""


class Refused(Struct, frozen=True, tag=True):
    reason: str


class Update(Struct, frozen=True, tag=True):
    """All that has happened since the last one: a step's tokens travel together."""

    events: list[tuple[int, Outcome]]
    tallies: dict[str, dict[str, Tally]] | None = None
    """By model and part."""


Notice = Pong | Refused | Update
