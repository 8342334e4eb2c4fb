"""From the scheduler's chunks to the tensors of a forward pass."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quartet_server.engine.decoder import Step, TwoWayRows
from quartet_server.engine.generation.scheduler import Chunk
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.kvcache.memory import SequencePages
from quartet_server.kernels.batch import Batch, Span
from quartet_server.wire.page_layout import PageLayout


@dataclass(slots=True)
class ForwardPass:
    """The chunks of one step, and the model's outputs for them once the device has been given the pass."""

    chunks: list[Chunk]
    outputs: Tensor | None = None


@dataclass(frozen=True)
class BatchBuilder:
    """Lays sequences out for the model. A sequence's first pages are for cross-attention, the rest for tokens."""

    page_size: int
    cross_attention_tokens: int
    layout: PageLayout
    has_long_rope: bool

    @cached_property
    def cross_attention_pages(self) -> int:
        return math.ceil(self.cross_attention_tokens / self.page_size)

    def pages_of(self, sequence: Sequence) -> SequencePages:
        """Returns where the cache of all of a sequence's tokens lies."""
        batches = self._batches([(sequence, 1, len(sequence.tokens))])
        return SequencePages([list(batch.spans[0].pages) for batch in batches], self.state_pages(sequence))

    def state_pages(self, sequence: Sequence) -> list[int]:
        return sequence.private_pages[: self.layout.state_pages]

    def cross_attention(self, chunks: list[Chunk]) -> Batch:
        """Returns a batch of the chunks' rows over their sequences' cross-attention pages."""
        spans = [
            Span(sequence.pages[: self.cross_attention_pages], rows, self.cross_attention_tokens)
            for sequence, rows in chunks
        ]
        return Batch(spans, self.page_size)

    def step(self, chunks: list[Chunk]) -> Step:
        """Returns the model's inputs for these chunks."""
        ids: list[int] = []
        keep: list[int] = []
        embedded_rows: list[int] = []
        embeddings: list[Tensor] = []
        two_way: list[TwoWayRows] = []
        for index, (sequence, rows) in enumerate(chunks):
            start = sequence.computed
            if rows == 1 and start >= sequence.prompt_length and not sequence.speech_embeddings:
                if start + 1 == len(sequence.tokens):  # as most rows are: a stream's next token
                    keep.append(len(ids))
                ids.append(sequence.tokens[start])
                continue
            end = start + rows
            offset = len(ids) - start  # from a token's index in its sequence to its row in the step
            for media_index, embedding in sequence.media_embeddings.items():
                token_indices = sequence.media_rows[media_index]
                in_chunk = slice(bisect_left(token_indices, start), bisect_left(token_indices, end))
                embedded_rows += [offset + token_index for token_index in token_indices[in_chunk]]
                embeddings.append(embedding[in_chunk])
            for token_index, embedding in sequence.speech_embeddings.items():
                if start <= token_index < end:
                    embedded_rows.append(offset + token_index)
                    embeddings.append(embedding[None])
            for run, layers in sequence.two_way_runs:
                if start < run.stop <= end:
                    first = max(start, run.start)
                    two_way.append(TwoWayRows(index, offset + first, run.stop - first, run.stop, layers))
            keep += range(len(ids), len(ids) + sequence.scored_rows(rows))
            ids += sequence.tokens[start:end] + sequence.draft_tokens
            if rows >= sequence.pending:  # logits are wanted after its last token, and after each draft token
                keep += range(len(ids) - len(sequence.draft_tokens) - 1, len(ids))
        batch, *further_batches = self._batches(
            [(sequence, rows, sequence.computed + rows) for sequence, rows in chunks]
        )
        return Step(
            ids=torch.from_numpy(np.array(ids, np.int64)),
            positions=_positions(chunks),
            batch=batch,
            keep=torch.from_numpy(np.array(keep, np.int64)),
            media=(torch.tensor(embedded_rows), torch.cat(embeddings)) if embedded_rows else None,
            cross_attention=self.cross_attention(chunks) if self.cross_attention_tokens else None,
            further_batches=further_batches,
            two_way=two_way,
            state_pages=[self.state_pages(sequence) for sequence, _ in chunks] if self.layout.state_pages else (),
            long_rows=_long_rows(chunks) if self.has_long_rope else None,
            adapters=_adapters(chunks),
        )

    def following_step(self, chunks: list[Chunk]) -> Step:
        """Returns the inputs of the step after one in which each sequence has one row, for overlap scheduling.

        Its ids are left blank, since that step's tokens are still on the device. No sequence has been advanced past
        that step yet, so each is taken to be one token further on than it says.
        """
        batch, *further_batches = self._batches([(sequence, 1, sequence.computed + 2) for sequence, _ in chunks])
        return Step(
            ids=torch.zeros(len(chunks), dtype=torch.int64),
            positions=_positions(chunks, skip=1),
            batch=batch,
            keep=torch.arange(len(chunks)),
            cross_attention=self.cross_attention(chunks) if self.cross_attention_tokens else None,
            further_batches=further_batches,
            state_pages=[self.state_pages(sequence) for sequence, _ in chunks] if self.layout.state_pages else (),
            long_rows=_long_rows(chunks) if self.has_long_rope else None,
            adapters=_adapters(chunks),
        )

    def repeated_step(self, sequence: Sequence, start: int, rows: int) -> Step:
        """Returns the inputs that run some computed tokens of a transcription once more."""
        (batch,) = self._batches([(sequence, rows, start + rows)])
        return Step(
            ids=torch.tensor(sequence.tokens[start : start + rows]),
            positions=torch.arange(start, start + rows),
            batch=batch,
            keep=torch.tensor([rows - 1]),
            cross_attention=self.cross_attention([Chunk(sequence, rows)]),
        )

    def _batches(self, runs: list[tuple[Sequence, int, int]]) -> list[Batch]:
        """Returns a batch for each page table. A run is a sequence, its rows, and its length with those rows."""
        tables = []
        if self.layout.grows or not self.layout.rings:  # a model with no attention has one table, which is empty
            first = self.cross_attention_pages
            tables.append([Span(sequence.pages[first:], rows, length) for sequence, rows, length in runs])
        for ring in range(self.layout.rings):
            tables.append(
                [Span(self._ring_table(sequence, ring, length), rows, length) for sequence, rows, length in runs]
            )
        return [Batch(spans, self.page_size) for spans in tables]

    def _ring_table(self, sequence: Sequence, ring: int, length: int) -> list[int]:
        """Returns a ring's page for each page of tokens. The entries before the window are stale, and never read."""
        pages = sequence.private_pages[self.layout.ring_index(ring, 0) :: self.layout.rings]
        token_pages = math.ceil(length / self.page_size)
        return (pages * math.ceil(token_pages / len(pages)))[:token_pages]


def _adapters(chunks: list[Chunk]) -> list[str]:
    adapters = [sequence.generation.adapter for sequence, _ in chunks]
    return adapters if any(adapters) else []


def _long_rows(chunks: list[Chunk]) -> Tensor:
    return torch.from_numpy(np.repeat([sequence.is_long for sequence, _ in chunks], [rows for _, rows in chunks]))


def _positions(chunks: list[Chunk], skip: int = 0) -> Tensor:
    """Returns the rows' positions. If any sequence has three axes, the others' one axis is repeated to match."""
    if all(rows == 1 and sequence.grid_positions is None for sequence, rows in chunks):
        return torch.from_numpy(np.array([sequence.computed + skip for sequence, _ in chunks], np.int64))
    by_sequence = [sequence.positions(rows, skip) for sequence, rows in chunks]
    if any(len(positions) > 1 for positions in by_sequence):
        by_sequence = [np.broadcast_to(positions, (3, positions.shape[1])) for positions in by_sequence]
    return torch.from_numpy(np.concatenate(by_sequence, axis=1)).squeeze(0)
