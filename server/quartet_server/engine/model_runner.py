"""A decoder with its KV, on every rank of a team. Pages have the same numbers on all, and hold each rank's heads."""

import dataclasses
import math

import torch
from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.cuda_graphs import is_replayable, replay
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.kernels.backend import KvShape
from quartet_server.kernels.batch import Batch, Span
from quartet_server.kernels.transfer import upload


def local_shape(shape: KvShape, tp_group: TensorParallelGroup) -> KvShape:
    return dataclasses.replace(shape, heads=max(1, shape.heads // tp_group.size))


class ModelRunner(GroupMember):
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
        self.pages, self.host_pages, self.page_size = pages, host_pages, decoder.backend.page_size
        self.token_bytes = 2 * math.prod(dataclasses.astuple(decoder.kv_shape)) * dtype.itemsize
        self._device = decoder.backend.device
        shape = local_shape(decoder.kv_shape, tp_group)
        self._pool = decoder.backend.pool(shape, pages, dtype)
        self._host = torch.empty(2, host_pages, shape.layers, self.page_size, shape.heads, shape.head_size, dtype=dtype)

    @broadcast_to_followers
    def forward(self, step: Step) -> Tensor:
        if (graphs := self.decoder.backend.graphs) and self.decoder.replayable and is_replayable(step):
            return replay(graphs, self.decoder, step, self._pool)
        return self.decoder.forward(step.to(self._device, self.decoder.backend.dtype), self._pool)

    @broadcast_to_followers
    def store_cross_attention_kv(self, embedding: Tensor, batch: Batch) -> None:
        self.decoder.store_cross_attention_kv(
            upload(embedding, self._device).to(self.decoder.backend.dtype), self._pool, batch
        )

    @broadcast_to_followers
    def export(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """With all heads, whatever the number of ranks. They are still on the device."""
        own = self._pool.export(batch)
        if self.tp_group.size == 1:
            return own
        parts = self.tp_group.gather(torch.stack(own).to(self._device))
        keys, values = torch.cat(parts[:: max(1, self.tp_group.size // self.decoder.kv_shape.heads)], dim=3)
        return keys, values

    @broadcast_to_followers
    def restore(self, batch: Batch, *, whole: tuple[Tensor, Tensor] | None = None) -> None:
        """`whole` is what a team of any size exported."""
        tp_group, shape = self.tp_group, self._pool.shape
        if whole and tp_group.size == 1:
            self._pool.restore(batch, *whole)
            return
        cuts = [tp_group.kv_cut(self.decoder.kv_shape.heads, rank=rank) for rank in range(tp_group.size)]
        parts = [torch.stack([half[:, :, cut] for half in whole]) for cut in cuts] if whole else None
        size = (2, shape.layers, len(batch.slots), shape.heads, shape.head_size)
        keys, values = tp_group.scatter(parts, torch.empty(size, dtype=self._pool.dtype, device=self._device))
        self._pool.restore(batch, keys, values)

    @broadcast_to_followers
    def spill(self, pages: list[int], host_pages: list[int]) -> None:
        for host, rows in zip(self._host, self._pool.export(self._whole_pages(pages)), strict=True):
            host[host_pages] = torch.unflatten(rows, 1, (len(pages), -1)).transpose(0, 1).cpu()

    @broadcast_to_followers
    def fetch(self, pages: list[int], host_pages: list[int]) -> None:
        keys, values = self._host[:, host_pages].transpose(1, 2).flatten(2, 3)
        self._pool.restore(self._whole_pages(pages), keys, values)

    def _whole_pages(self, pages: list[int]) -> Batch:
        tokens = len(pages) * self.page_size
        return Batch([Span(pages, tokens, tokens)], self.page_size)
