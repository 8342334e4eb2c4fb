"""The cache spec: what a model's layers keep between steps, and how a tensor-parallel group lays that out in pages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from quartet_server.distributed.group import kv_heads_per_rank
from quartet_server.kernels.backend import KvShape
from quartet_server.wire.page_layout import WINDOW_ALIGNMENT, PageLayout

STATE_DTYPE = torch.float32

LEAST_RING_ROWS = 1024
"""A ring has room for one step's rows beside its window. That room is a whole step, or at least this many rows."""

MOST_TWO_WAY_ROWS = 1120
"""The most tokens of an image that attend both ways. It is Gemma 4's largest size."""


@dataclass(frozen=True)
class KvKind:
    """The attention layers of a model that keep KV of one shape, for the same number of tokens."""

    shape: KvShape
    window: int | None = None
    """The most tokens that a row sees, if the older ones can be dropped."""
    sharded: bool = True
    """Whether the ranks share out the heads. If not, each rank holds them all."""


@dataclass(frozen=True)
class CacheShape:
    """All that a whole model keeps of a sequence."""

    kinds: tuple[KvKind, ...]
    state_size: int = 0
    """How many numbers its recurrent and convolution layers keep. Every rank holds them all."""
    takes_images: bool = False
    """Whether a step may have to take a whole image of one sequence, because its tokens attend both ways."""

    @classmethod
    def of(cls, shape: KvShape, window: int | None = None) -> "CacheShape":
        """The cache of a model whose layers are all alike."""
        return cls((KvKind(shape, window),))

    @property
    def is_plain(self) -> bool:
        """Whether every layer keeps keys and values of one shape, for every token."""
        return not self.state_size and [(kind.window, kind.shape.latent) for kind in self.kinds] == [(None, False)]


class Segment(NamedTuple):
    """Some layers of one kind, which lie side by side in a page."""

    kind: int
    first_layer: int
    """The index of its first layer among those of its kind."""
    shape: KvShape
    """Its layers, and one rank's heads."""
    table: int
    """Which of a sequence's page tables names its pages. The table that grows comes first, and then the rings."""


@dataclass(frozen=True)
class KvSpec:
    """A model's cache as a tensor-parallel group stores it. The load plan and the pool both take sizes from here."""

    shape: CacheShape
    dtype: torch.dtype
    page_size: int
    ranks: int
    step_tokens: int

    def rank_shape(self, kind: KvKind) -> KvShape:
        """Returns what one rank holds of a kind."""
        return replace(kind.shape, heads=kv_heads_per_rank(kind.shape.heads, self.ranks if kind.sharded else 1))

    def held_heads(self, rank: int) -> list[tuple[int, int]]:
        """Returns, for each kind, the first of the heads that a rank holds and the end of them."""
        firsts = [kind.shape.heads * rank // self.ranks if kind.sharded else 0 for kind in self.shape.kinds]
        return [
            (first, first + self.rank_shape(kind).heads) for first, kind in zip(firsts, self.shape.kinds, strict=True)
        ]

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values with each head once, as they are sent between pods."""
        return sum(kind.shape.size for kind in self.shape.kinds) * self.dtype.itemsize

    @property
    def replica_page_bytes(self) -> int:
        """The size of one page over all the group's ranks, copies of a head included."""
        return self.ranks * self.page_bytes

    @cached_property
    def page_bytes(self) -> int:
        """The size of one rank's page. It is that of the layers that see every token, if the model has any."""
        growing = sum(self._bytes(self.rank_shape(kind)) for kind in self.shape.kinds if not kind.window)
        windowed = [self.rank_shape(kind) for kind in self.shape.kinds if kind.window]
        if growing:
            return max([growing, *(self._bytes(shape) // shape.layers for shape in windowed)])
        return sum(map(self._bytes, windowed)) or self.shape.state_size * STATE_DTYPE.itemsize

    @cached_property
    def segments(self) -> list[Segment]:
        kinds = enumerate(self.shape.kinds)
        growing = [Segment(index, 0, self.rank_shape(kind), 0) for index, kind in kinds if not kind.window]
        return [*growing, *self._ring_segments(first_table=1 if growing else 0)]

    @cached_property
    def layout(self) -> PageLayout:
        window = max((kind.window or 0 for kind in self.shape.kinds), default=0)
        grows = any(not kind.window for kind in self.shape.kinds)
        most_rows = self.most_rows + self.shape.takes_images * MOST_TWO_WAY_ROWS
        ring_tokens = window + most_rows + max(WINDOW_ALIGNMENT, self.page_size)
        return PageLayout(
            grows=grows,
            state_pages=math.ceil(self.shape.state_size * STATE_DTYPE.itemsize / self.page_bytes),
            rings=len({segment.table for segment in self.segments}) - grows,
            ring_pages=math.ceil(ring_tokens / self.page_size) + 1 if window else 0,
            window=window,
        )

    @property
    def most_rows(self) -> int:
        """The most rows that one sequence may have in a step."""
        windows = [kind.window for kind in self.shape.kinds if kind.window]
        return min(self.step_tokens, max(LEAST_RING_ROWS, *windows)) if windows else self.step_tokens

    def _ring_segments(self, first_table: int) -> Iterator[Segment]:
        """Fills one page after another with the layers that have a window."""
        table = first_table
        room = self.page_bytes
        for index, kind in enumerate(self.shape.kinds):
            shape = self.rank_shape(kind)
            layer_bytes = self._bytes(shape) // shape.layers
            placed = 0
            while kind.window and placed < shape.layers:
                if room < layer_bytes:
                    table += 1
                    room = self.page_bytes
                layers = min(shape.layers - placed, room // layer_bytes)
                yield Segment(index, placed, replace(shape, layers=layers), table)
                placed += layers
                room -= layers * layer_bytes

    def _bytes(self, shape: KvShape) -> int:
        return self.page_size * shape.size * self.dtype.itemsize
