"""A decoder with its KV pool, on every rank of a tensor-parallel group.

This is a model runner in vLLM's sense, and not a `Runner`: it has no requests and no queue. The leading rank's
`Generator` decides what to compute, and calls the methods here, which then run on all ranks.
"""

import torch
from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.cuda_graphs import is_replayable, replay
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.kernels.batch import Batch, Span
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
        self.kv_spec = KvSpec(decoder.kv_shape, dtype, self.page_size, tp_group.size)
        self._device = decoder.backend.device
        shape = self.kv_spec.rank_shape
        self._pool = decoder.backend.pool(shape, pages, dtype)
        self._host_pool = torch.empty(
            (2, host_pages, shape.layers, self.page_size, shape.heads, shape.head_size), dtype=dtype
        )
        """The keys, then the values, of the pages that the prefix cache has moved to the host's memory."""

    @broadcast_to_followers
    def forward(self, step: Step) -> Tensor:
        """Stores the step's KV and returns its logits, from a CUDA graph where that is possible."""
        backend = self.decoder.backend
        if backend.graphs and self.decoder.replayable and is_replayable(step):
            return replay(backend.graphs, self.decoder, step, self._pool)
        return self.decoder.forward(step.to(self._device, backend.dtype), self._pool)

    @broadcast_to_followers
    def store_cross_attention_kv(self, embedding: Tensor, batch: Batch) -> None:
        embedding = upload(embedding, self._device).to(self.decoder.backend.dtype)
        self.decoder.store_cross_attention_kv(embedding, self._pool, batch)

    @broadcast_to_followers
    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the batch's keys and values with all heads, whatever the number of ranks. They stay on the device."""
        rank_kv = self._pool.export(batch)
        if self.tp_group.size == 1:
            return rank_kv
        shards = self.tp_group.gather(torch.stack(rank_kv).to(self._device))
        distinct_shards = shards[:: self.kv_spec.ranks_per_head]
        keys, values = torch.cat(distinct_shards, dim=3)
        return keys, values

    @broadcast_to_followers
    def restore(self, batch: Batch, *, kv: tuple[Tensor, Tensor] | None = None) -> None:
        """Stores keys and values that a group of any size exported. Only the leader has `kv`, and it scatters them."""
        tp_group = self.tp_group
        if kv and tp_group.size == 1:
            self._pool.restore(batch, *kv)
            return
        shards = None
        if kv:
            rank_heads = [tp_group.kv_cut(self.kv_spec.shape.heads, rank=rank) for rank in range(tp_group.size)]
            shards = [torch.stack([tensor[:, :, heads] for tensor in kv]) for heads in rank_heads]
        shape = self._pool.shape
        shard_size = (2, shape.layers, len(batch.slots), shape.heads, shape.head_size)
        keys, values = tp_group.scatter(shards, torch.empty(shard_size, dtype=self._pool.dtype, device=self._device))
        self._pool.restore(batch, keys, values)

    @broadcast_to_followers
    def spill(self, pages: list[int], host_pages: list[int]) -> None:
        """Copies pages to the host's pool."""
        exported = self._pool.export(self._batch_of_pages(pages))
        for host_tensor, rows in zip(self._host_pool, exported, strict=True):
            # From [layers, tokens, ...] to [pages, layers, page size, ...].
            host_tensor[host_pages] = torch.unflatten(rows, 1, (len(pages), -1)).transpose(0, 1).cpu()

    @broadcast_to_followers
    def fetch(self, pages: list[int], host_pages: list[int]) -> None:
        """Copies pages back from the host's pool."""
        keys, values = self._host_pool[:, host_pages].transpose(1, 2).flatten(2, 3)
        self._pool.restore(self._batch_of_pages(pages), keys, values)

    def _batch_of_pages(self, pages: list[int]) -> Batch:
        tokens = len(pages) * self.page_size
        return Batch([Span(pages, tokens, tokens)], self.page_size)
