"""Running a step of plain decoding as a CUDA graph: padded to one of a few shapes, with nothing in it but tensors.

A row of padding is a sequence of one token, all of whose cache lies in the pool's spare page. So a pass that has only
such rows changes no request's state, and serves to try a model out and to record its graphs ahead of need.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.oom import is_out_of_memory
from quartet_server.kernels.adapters import AdaptedRows
from quartet_server.kernels.batch import Batch, FixedBatch, Indices, Span
from quartet_server.kernels.graphs import Graphs, bucket, padded
from quartet_server.kernels.transfer import upload
from quartet_server.kernels.waits import finding_waits

MAX_ROWS = 512
LEAST_TABLE_WIDTH = 16
TABLE_WIDTH_FACTOR = 4


class GraphShape(NamedTuple):
    """Each shape needs a graph of its own, so rows and page tables are rounded up to a few sizes."""

    rows: int
    table_width: int

    @classmethod
    def holding(cls, rows: int, pages: int) -> "GraphShape":
        table_width = LEAST_TABLE_WIDTH
        while table_width < pages:
            table_width *= TABLE_WIDTH_FACTOR
        return cls(bucket(rows, 16 if rows <= 64 else 32), table_width)


def graph_shapes(most_rows: int, most_pages: int) -> list[GraphShape]:
    """Returns every shape that steps within these bounds have, largest first, so that the rest reuse its memory."""
    rows = {GraphShape.holding(count, 1).rows for count in range(1, min(most_rows, MAX_ROWS) + 1)}
    widths = {GraphShape.holding(1, count).table_width for count in range(1, most_pages + 1)}
    return sorted((GraphShape(count, width) for count in rows for width in widths), reverse=True)


def is_replayable(step: Step) -> bool:
    """Tells whether a step is plain decoding: one token for each sequence, no media, and not too many sequences."""
    if step.state_pages and any(span.length == 1 for span in step.batch.spans):
        return False  # a recurrent state that is yet to be made
    return step.media is None and len(step.ids) == len(step.keep) == len(step.batch.spans) <= MAX_ROWS


def idle_step(decoder: Decoder, cache: KvCache, rows: int, length: int) -> Step:
    """Returns a step of one sequence that lies wholly in the spare page. Its rows are the last of `length` tokens."""
    layout = cache.spec.layout
    page_size = cache.spec.page_size

    def batch(tokens: int) -> Batch:
        return Batch([Span([cache.spare_page] * math.ceil(tokens / page_size), rows, tokens)], page_size)

    first, *others = [batch(length) for _ in range(max(1, layout.grows + layout.rings))]
    return Step(
        ids=torch.zeros(rows, dtype=torch.int64),
        positions=torch.arange(length - rows, length),
        batch=first,
        keep=torch.tensor([rows - 1]),
        cross_attention=batch(decoder.cross_attention_tokens) if decoder.cross_attention_tokens else None,
        further_batches=others,
        state_pages=[[cache.spare_page] * layout.state_pages] if layout.state_pages else (),
        long_rows=None if decoder.short_context is None else torch.zeros(rows, dtype=torch.bool),
    )


class DecodeGraphs:
    """The graphs of one decoder over one KV pool, on one rank."""

    def __init__(self, graphs: Graphs, decoder: Decoder, cache: KvCache, tp_group: TensorParallelGroup) -> None:
        self._graphs = graphs
        self._decoder = decoder
        self._cache = cache
        self._tp_group = tp_group
        self._was_tried = False

    def forward(
        self, step: Step, shape: GraphShape | None = None, adapted: AdaptedRows[Any] | None = None
    ) -> Tensor | None:
        """Returns a replayable step's logits, or None if the model must run it without a graph."""
        if not self._was_tried:
            self._try_out()
        if self._graphs.problem:
            self._graphs.eager_runs += 1
            return None
        shape = shape or GraphShape.holding(len(step.ids), max(len(span.pages) for span in step.batch.spans))
        inputs = self._inputs(step, shape)
        if adapted is None:
            logits = self._graphs.run(self._cache, self._forward_padded, *inputs, agree=self._agree)
        else:  # one graph serves any adapters up to its rank
            adapters, rank = self._cache.backend.adapters.graph_input(adapted, shape.rows)
            forward = partial(self._forward_adapted, rank)
            logits = self._graphs.run((self._cache, rank), forward, adapters, *inputs, agree=self._agree)
        return logits[: len(step.ids)]

    def _forward_adapted(self, rank: int, given: Tensor, *inputs: Tensor) -> Tensor:
        adapters = self._cache.backend.adapters
        with adapters.using(adapters.graph_layout(given, rank)):
            return self._forward_padded(*inputs)

    def _try_out(self) -> None:
        """Finds out whether the model's own code lets a pass be recorded, before any request depends on that."""
        step = idle_step(self._decoder, self._cache, 1, 1)
        inputs = [upload(tensor, self._cache.backend.device) for tensor in self._inputs(step, GraphShape.holding(2, 1))]
        try:
            with finding_waits() as waits:
                self._forward_padded(*inputs)
            problem = f"its code waits for the GPU in every step ({waits[0]})." if waits else None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"its code needs to know the sequences on the host ({error!r})."
        self._was_tried = True
        problem = self._agree(problem)
        if problem:
            self._graphs.give_up(problem)

    def _agree(self, problem: str | None) -> str | None:
        return next(filter(None, self._tp_group.all_gather(problem)), None)

    def _inputs(self, step: Step, shape: GraphShape) -> list[Tensor]:
        """Returns the arguments of `_forward_padded`."""
        rows = shape.rows
        spare_page = self._cache.spare_page
        state_pages = torch.tensor(step.state_pages, dtype=torch.int64).view(
            len(step.ids), self._cache.spec.layout.state_pages
        )
        inputs = [padded(step.ids, rows), padded(step.positions, rows, dim=-1), padded(state_pages, rows, spare_page)]
        for batch in (step.batch, *step.further_batches):
            has_pages = bool(batch.tables.shape[1])  # a model with no attention has none
            slots = torch.from_numpy(batch.slots) if has_pages else torch.empty(0, dtype=torch.int64)
            inputs += [*self._lengths_and_tables(batch, shape), padded(slots, rows, spare_page * batch.page_size)]
        if step.cross_attention:
            inputs += self._lengths_and_tables(
                step.cross_attention, GraphShape(rows, step.cross_attention.tables.shape[1])
            )
        return inputs

    def _lengths_and_tables(self, batch: Batch, shape: GraphShape) -> list[Tensor]:
        spare_page = self._cache.spare_page
        tables = padded(torch.from_numpy(batch.tables), shape.table_width, spare_page, dim=1)
        return [padded(torch.from_numpy(batch.lengths), shape.rows, 1), padded(tables, shape.rows, spare_page)]

    def _forward_padded(self, ids: Tensor, positions: Tensor, state_pages: Tensor, *indices: Tensor) -> Tensor:
        """`indices` are the lengths, tables and slots of each page table. Cross-attention follows, with no slots."""
        page_size = self._cache.spec.page_size
        starts = torch.arange(len(ids) + 1, dtype=torch.int32, device=ids.device)
        cross_attention = None
        if self._decoder.cross_attention_tokens:
            cross_attention = FixedBatch((), page_size, Indices(starts, indices[-2], indices[-1], slots=ids[:0]))
            indices = indices[:-2]
        batch, *further_batches = (
            FixedBatch((), page_size, Indices(starts, *indices[first : first + 3]), state_pages)
            for first in range(0, len(indices), 3)
        )
        step = Step(
            ids, positions, batch, starts[:-1], cross_attention=cross_attention, further_batches=further_batches
        )
        return self._decoder.forward(step, self._cache)
