"""What the engine asks of a model that turns files into embeddings."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.wire.messages import Encode, Grid, TwoWay

Tile = dict[str, Tensor]
"""An encoder's unit of work, several of which make a batch: a part of an image, a whole image, or a window of sound."""


@dataclass(frozen=True)
class EmbeddingTiles:
    """The tiles whose outputs, joined in order, make one embedding."""

    tiles: list[Tile]
    rows: int
    """The number of rows in the embedding."""
    grid: Grid | None = None
    batch_slots: int = 1
    """How many of a batch's slots each tile takes. A tile that takes them all runs alone."""
    two_way: TwoWay | None = None


@dataclass(frozen=True)
class EncoderInputs:
    """A file that is ready to be encoded. The fields from `placeholder` on are passed on in `Prepared`."""

    units: list[EmbeddingTiles]
    token: int | None = None
    """The token that each row replaces in a chat's prompt."""
    placeholder: str = ""
    seconds: float = 0.0
    spans: tuple[tuple[float, float], ...] = ()
    rest: float | None = None


class Encoder(Protocol):
    """A vision or audio encoder, with the preprocessing that it needs."""

    weight_bytes: int
    """The size of the weights on this rank."""

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        """Reads a file's header, and returns the work that decodes it and cuts it into tiles within `most_bytes`.

        Both run beside the inference thread, and use no device.
        """

    def encode(self, tiles: list[Tile], /) -> list[Tensor]:
        """Returns a tensor of [rows, width] for each tile."""


class ShardedEncoder(GroupMember):
    """An encoder whose passes run on every rank of a tensor-parallel group. Only the leader prepares files."""

    def __init__(self, tp_group: TensorParallelGroup, name: str, encoder: Encoder) -> None:
        super().__init__(tp_group, name)
        self._encoder = encoder
        self.weight_bytes = encoder.weight_bytes

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        return self._encoder.plan(request, most_bytes, keep_going)

    @broadcast_to_followers
    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        return self._encoder.encode(tiles)
