"""A decoder with its KV pool, on every rank of a tensor-parallel group.

This is a model runner in vLLM's sense, and not a `Runner`: it has no requests and no queue. The leading rank's
`Generator` decides what to compute, and calls the methods here, which then run on all ranks.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quartet_server.distributed.group import GroupMember, TensorParallelGroup, broadcast_to_followers
from quartet_server.engine.connector.connector import KvConnector
from quartet_server.engine.connector.endpoint import Endpoint
from quartet_server.engine.cuda_graphs import DecodeGraphs, GraphShape, idle_step, is_replayable
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache, SequencePages
from quartet_server.engine.kvcache.spec import KvSpec
from quartet_server.kernels.adapters import AdaptedRows, Adapter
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
        endpoint: Endpoint | None = None,
        adapters: dict[str, Adapter] | None = None,
    ) -> None:
        super().__init__(tp_group, name)
        self.decoder = decoder
        self.adapters = {} if adapters is None else adapters
        """The LoRA adapters that are loaded, by fingerprint. Their loader adds and removes them between steps."""
        self.pages = pages
        self.host_pages = host_pages
        self.page_size = decoder.backend.page_size
        self.kv_spec = KvSpec(decoder.cache_shape, dtype, self.page_size, tp_group.size, decoder.backend.step_tokens)
        self._device = decoder.backend.device
        self._cache = KvCache(decoder.backend, self.kv_spec, pages)
        self._host_pool = torch.empty(host_pages, self._cache.pages.shape[1], dtype=torch.uint8)
        """The pages that the prefix cache has moved to the host's memory."""
        graphs = decoder.backend.graphs
        self._graphs = DecodeGraphs(graphs, decoder, self._cache, tp_group) if graphs and decoder.replayable else None
        self.connector = KvConnector(tp_group, f"{name}/connector", self._cache, endpoint or Endpoint(self._device))

    @broadcast_to_followers
    def forward(self, step: Step) -> Tensor:
        """Stores the step's KV and returns its logits, from a CUDA graph where that is possible."""
        return self._forward(step)

    @broadcast_to_followers
    def forward_sampled(self, step: Step, *, ids: Tensor | None = None) -> Tensor:
        """Runs a step on tokens that only the leader's device knows yet. They reach the other ranks from there."""
        if ids is None:
            ids = torch.empty_like(step.ids, device=self._device)
        return self._forward(replace(step, ids=self.tp_group.broadcast(ids)))

    @property
    def can_warm_up(self) -> bool:
        return self._graphs is not None

    @broadcast_to_followers
    def warm_up(self, shape: GraphShape | None) -> Tensor | None:
        """Records the graph of this shape or, given None, runs a long prompt's step. No request's cache changes."""
        assert self._graphs is not None
        if shape:
            return self._graphs.forward(idle_step(self.decoder, self._cache, 1, 1), shape)
        rows = min(self.decoder.step_tokens, self.kv_spec.most_rows, self.decoder.context)
        return self._forward(idle_step(self.decoder, self._cache, rows, rows))

    def _forward(self, step: Step) -> Tensor:
        backend = self.decoder.backend
        layouts = self._adapted_rows(step) if step.adapters else ()
        if self._graphs and is_replayable(step) and (backend.adapters.replayable or not layouts):
            logits = self._graphs.forward(step, adapted=layouts[0] if layouts else None)
            if logits is not None:
                return logits
        with backend.adapters.using(*layouts) if layouts else nullcontext():
            return self.decoder.forward(step.to(self._device, backend.dtype), self._cache)

    def _adapted_rows(self, step: Step) -> tuple[AdaptedRows[Any], ...]:
        """Returns the adapters of all the step's rows, and of those whose logits are wanted."""
        adapters = [self.adapters[name] if name else None for name in step.adapters]
        starts = step.batch.starts
        counts = (np.diff(starts), np.diff(np.searchsorted(step.keep.numpy(), starts)))
        return tuple(AdaptedRows(adapters, each.tolist()) for each in counts)

    @broadcast_to_followers
    def store_cross_attention_kv(self, embedding: Tensor, batch: Batch) -> None:
        embedding = upload(embedding, self._device).to(self.decoder.backend.dtype)
        self.decoder.store_cross_attention_kv(embedding, self._cache, batch)

    @broadcast_to_followers
    def alignment_queries(self, step: Step) -> Tensor:
        step = step.to(self._device, self.decoder.backend.dtype)
        return self.tp_group.sum(self.decoder.alignment_queries(step, self._cache))

    @broadcast_to_followers
    def alignment_scores(self, index: int, queries: Tensor, pages: list[int], ticks: int) -> Tensor:
        scores = self.decoder.alignment_scores(index, queries.to(self._device), self._cache, pages, ticks)
        return self.tp_group.sum(scores)

    @broadcast_to_followers
    def export(self, pages: SequencePages, start: int, end: int) -> Tensor:
        """Returns a plain cache's block for these tokens, with all heads. It is gathered on the inference thread."""
        spec = self.kv_spec
        (kind,) = spec.shape.kinds
        shard = torch.empty(spec.rank_shape(kind).block(end - start), dtype=spec.dtype, device=self._device)
        self._cache.read_block(0, range(kind.shape.layers), slice(None), pages, range(start, end), shard)
        shard_by_heads = {spec.held_heads(rank)[0]: part for rank, part in enumerate(self.tp_group.gather(shard))}
        return torch.cat(list(shard_by_heads.values()), dim=3)

    @broadcast_to_followers
    def restore(self, pages: SequencePages, start: int, block: Tensor) -> None:
        """Stores a plain cache's block, which has all heads, for the tokens from `start` on."""
        ((first, end),) = self.kv_spec.held_heads(self.tp_group.rank)
        tokens = range(start, start + block.shape[2])
        self._cache.write_block(0, range(len(block)), slice(None), pages, tokens, block[:, :, :, first:end])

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
    """Copies one page at a time, which needs no memory in between, and so cannot run out of it."""
    for source_page, target_page in zip(source_pages, target_pages, strict=True):
        target[target_page] = source[source_page]
