"""What the engine asks of a model that turns files into embeddings."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.wire.messages import Encode

Tile = dict[str, Tensor]
"""What a pass takes several of: a tile, a whole image, or a window of sound."""


@dataclass(frozen=True)
class Unit:
    """The pieces that make one embedding."""

    pieces: list[Tile]
    rows: int
    grid: tuple[int, int] | None = None
    places: int = 1
    """How many of a batch's places each piece takes. One that takes them all runs alone."""


@dataclass(frozen=True)
class EncoderInputs:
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

    def prepare(self, request: Encode) -> EncoderInputs:
        """Runs beside the inference thread, and uses no device."""

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        """[rows, width] for each piece."""


class ShardedEncoder(GroupMember):
    """An encoder on every rank of a team."""

    def __init__(self, tp_group: TensorParallelGroup, name: str, encoder: Encoder) -> None:
        super().__init__(tp_group, name)
        self._encoder = encoder
        self.weight_bytes = encoder.weight_bytes

    def prepare(self, request: Encode) -> EncoderInputs:
        return self._encoder.prepare(request)

    @broadcast_to_followers
    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        return self._encoder.encode(pieces)
