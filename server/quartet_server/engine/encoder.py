"""What the engine asks of a model that turns files into embeddings."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quartet_server.distributed.group import Mirrored, Team, mirrored
from quartet_server.wire.messages import Encode

Piece = dict[str, Tensor]
"""What a pass takes several of: a tile, a whole image, or a window of sound."""


@dataclass(frozen=True)
class Unit:
    """The pieces that make one embedding."""

    pieces: list[Piece]
    rows: int
    grid: tuple[int, int] | None = None
    places: int = 1
    """How many of a batch's places each piece takes. One that takes them all runs alone."""


@dataclass(frozen=True)
class Inputs:
    units: list[Unit]
    token: int | None = None
    """In a chat's prompt, the token that each row replaces."""
    placeholder: str = ""
    seconds: float = 0.0
    spans: tuple[tuple[float, float], ...] = ()
    rest: float | None = None
    """The last three are those of `Prepared`."""


class Encoder(Protocol):
    weight_bytes: int
    """On this rank."""

    def prepare(self, request: Encode) -> Inputs:
        """Runs beside the inference thread, and uses no device."""

    def encode(self, pieces: list[Piece]) -> list[Tensor]:
        """[rows, width] for each piece."""


class SharedEncoder(Mirrored):
    """An encoder on every rank of a team."""

    def __init__(self, team: Team, name: str, encoder: Encoder) -> None:
        super().__init__(team, name)
        self._encoder = encoder
        self.weight_bytes = encoder.weight_bytes

    def prepare(self, request: Encode) -> Inputs:
        return self._encoder.prepare(request)

    @mirrored
    def encode(self, pieces: list[Piece]) -> list[Tensor]:
        return self._encoder.encode(pieces)
