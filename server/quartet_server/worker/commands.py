"""The frames between a pod's HTTP process and its rank, over a socket pair."""

from msgspec import Struct

from quartet_server.contract.roles import Role
from quartet_server.engine.events import Event, Route, Tally
from quartet_server.wire.messages import Card, Embedding, Encode, Generation, KvChunk, Tokens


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


class Feed(Struct, frozen=True, tag=True):
    id: int
    item: Embedding | KvChunk | Tokens


class Close(Struct, frozen=True, tag=True):
    """Ends every request, whether or not it has finished."""

    id: int


Command = Load | StartEncode | StartGeneration | Feed | Close


class Loaded(Struct, frozen=True, tag=True):
    fingerprint: str
    stages: list[Role]
    weight_bytes: dict[str, int]
    """By part: `visual`, `audio` or `decoder`."""
    card: Card | None
    """Only where the decode stage runs."""


class Started(Struct, frozen=True, tag=True):
    device: str


class Refused(Struct, frozen=True, tag=True):
    reason: str


class Update(Struct, frozen=True, tag=True):
    """All that has happened since the last one: a step's tokens travel together."""

    events: list[tuple[int, Event | Loaded]]
    tallies: dict[str, dict[str, Tally]]
    """By model and part."""
    accelerator: tuple[int, int] | None
    """Its bytes in all, and in use."""


Notice = Started | Refused | Update
