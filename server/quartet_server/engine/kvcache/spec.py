"""The shape and size of a KV cache, for the whole model and for each rank that holds a share of it."""

from dataclasses import dataclass, replace

import torch

from quartet_server.distributed.group import kv_heads_per_rank
from quartet_server.kernels.backend import KvShape


@dataclass(frozen=True)
class KvSpec:
    """A model's KV cache as a tensor-parallel group stores it. The load plan and the pool both take sizes from here."""

    shape: KvShape
    """The whole model's layers, heads and head size."""
    dtype: torch.dtype
    page_size: int
    ranks: int

    @property
    def rank_shape(self) -> KvShape:
        """The shape of one rank's pool."""
        return replace(self.shape, heads=kv_heads_per_rank(self.shape.heads, self.ranks))

    @property
    def ranks_per_head(self) -> int:
        """How many neighbouring ranks hold copies of the same head. It is 1 unless there are more ranks than heads."""
        return max(1, self.ranks // self.shape.heads)

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values with each head once, as they are sent between pods."""
        return self._token_bytes(self.shape)

    @property
    def replica_page_bytes(self) -> int:
        """The size of one page over all the group's ranks, copies of a head included."""
        return self.ranks * self.page_size * self._token_bytes(self.rank_shape)

    def _token_bytes(self, shape: KvShape) -> int:
        return 2 * shape.layers * shape.heads * shape.head_size * self.dtype.itemsize  # keys and values
