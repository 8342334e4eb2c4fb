"""A decoder with its KV pool, on every rank of a tensor-parallel group.

This is a model runner in vLLM's sense, and not a `Runner`: it has no requests and no queue. The leading rank's
`Generator` decides what to compute, and calls the methods here, which then run on all ranks.
"""

import torch
from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.cuda_graphs import is_replayable, replay
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import STATE_DTYPE, KvSpec
from quartet_server.kernels.batch import Batch
from quartet_server.kernels.transfer import upload


class ModelRunner(GroupMember):
    """Runs forward passes and moves KV. A page has the same number on every rank, and holds that rank's heads."""

    def __init__(
        self,
        tp_group: TensorParallelGroup,
        name: str,
        decoder: Decoder,
        dtype: torch.dtype,
        pages: int,
        host_pages: int = 0,
    ) -> None:
        super().__init__(tp_group, name)
        self.decoder = decoder
        self.pages = pages
        self.host_pages = host_pages
        self.page_size = decoder.backend.page_size
        self.kv_spec = KvSpec(decoder.cache_shape, dtype, self.page_size, tp_group.size, decoder.backend.step_tokens)
        self._device = decoder.backend.device
        self._cache = KvCache(decoder.backend, self.kv_spec, pages)
        self._host_pool = torch.empty(host_pages, self._cache.pages.shape[1], dtype=torch.uint8)
        """The pages that the prefix cache has moved to the host's memory."""

    @broadcast_to_followers
    def forward(self, step: Step) -> Tensor:
        """Stores the step's KV and returns its logits, from a CUDA graph where that is possible."""
        backend = self.decoder.backend
        if backend.graphs and self.decoder.replayable and is_replayable(step):
            return replay(backend.graphs, self.decoder, step, self._cache)
        return self.decoder.forward(step.to(self._device, backend.dtype), self._cache)

    @broadcast_to_followers
    def store_cross_attention_kv(self, embedding: Tensor, batch: Batch) -> None:
        embedding = upload(embedding, self._device).to(self.decoder.backend.dtype)
        self.decoder.store_cross_attention_kv(embedding, self._cache, batch)

    @broadcast_to_followers
    def export(self, kind: int, batches: list[Batch]) -> tuple[Tensor, Tensor]:
        """Returns one kind's keys and values with all heads, whatever the number of ranks. They stay on the device.

        `batches` has the same tokens in each of a sequence's page tables.
        """
        keys, values = self._cache.export(kind, batches)
        ranks_per_head = self.kv_spec.ranks_per_head(self.kv_spec.shape.kinds[kind])
        if ranks_per_head == self.tp_group.size:
            return keys, values
        shards = self.tp_group.gather(torch.stack([keys, values]).to(self._device))
        keys, values = torch.cat(shards[::ranks_per_head], dim=3)
        return keys, values

    @broadcast_to_followers
    def restore(self, kind: int, batches: list[Batch], *, kv: tuple[Tensor, Tensor] | None = None) -> None:
        """Stores keys and values that a group of any size exported. Only the leader has `kv`, and it scatters them."""
        tp_group = self.tp_group
        if kv and tp_group.size == 1:
            self._cache.restore(kind, batches, *kv)
            return
        spec = self.kv_spec
        kv_kind = spec.shape.kinds[kind]
        shape = spec.rank_shape(kv_kind)
        shards = None
        if kv:
            both = torch.cat(kv, dim=3)
            heads = kv_kind.shape.heads
            shards = [
                both[:, :, tp_group.kv_cut(heads, rank=rank)] if kv_kind.sharded else both
                for rank in range(tp_group.size)
            ]
        size = (shape.layers, len(batches[0].slots), shape.heads, shape.size // shape.layers // shape.heads)
        shard = tp_group.scatter(shards, torch.empty(size, dtype=spec.dtype, device=self._device))
        self._cache.restore(kind, batches, shard[..., : shape.head_size], shard[..., shape.head_size :])

    def export_state(self, pages: list[int], start: int, size: int) -> Tensor:
        """Returns a part of a sequence's recurrent state, on the host. Every rank has the same, so one is asked."""
        part = torch.empty(size, dtype=STATE_DTYPE)
        self._cache.read_state(pages, start, part)
        return part

    @broadcast_to_followers
    def restore_state(self, pages: list[int], start: int, part: Tensor) -> None:
        self._cache.write_state(pages, start, part)

    @broadcast_to_followers
    def copy(self, pages: list[int], copies: list[int]) -> None:
        """Copies pages within the device's pool."""
        _copy_pages(self._cache.pages, pages, self._cache.pages, copies)

    @broadcast_to_followers
    def spill(self, pages: list[int], host_pages: list[int]) -> None:
        """Copies pages to the host's pool."""
        _copy_pages(self._cache.pages, pages, self._host_pool, host_pages)

    @broadcast_to_followers
    def fetch(self, pages: list[int], host_pages: list[int]) -> None:
        """Copies pages back from the host's pool."""
        _copy_pages(self._host_pool, host_pages, self._cache.pages, pages)


def _copy_pages(source: Tensor, source_pages: list[int], target: Tensor, target_pages: list[int]) -> None:
    """Copies one page at a time, which needs no memory in between."""
    for source_page, target_page in zip(source_pages, target_pages, strict=True):
        target[target_page] = source[source_page]
