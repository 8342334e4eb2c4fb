"""From the scheduler's chunks to the tensors of a forward pass."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quartet_server.engine.decoder import Step
from quartet_server.engine.generation.scheduler import Chunk
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.kernels.batch import Batch, Span


@dataclass(frozen=True)
class Layout:
    page_size: int
    cross_attention_pages: int
    cross_attention_tokens: int

    def tokens(self, sequence: Sequence, start: int, end: int) -> Batch:
        return Batch([Span(sequence.pages[self.cross_attention_pages :], end - start, end)], self.page_size)

    def memory(self, chunks: list[Chunk]) -> Batch:
        return Batch(
            [Span(s.pages[: self.cross_attention_pages], rows, self.cross_attention_tokens) for s, rows in chunks],
            self.page_size,
        )

    def step(self, chunks: list[Chunk]) -> Step:
        ids: list[int] = []
        keep: list[int] = []
        media_rows: list[int] = []
        embeddings: list[Tensor] = []
        for sequence, rows in chunks:
            start, end = sequence.computed, sequence.computed + rows
            for index, embedding in sequence.embeddings.items():
                places = sequence.media_rows[index]
                here = slice(bisect_left(places, start), bisect_left(places, end))
                media_rows += [len(ids) + place - start for place in places[here]]
                embeddings.append(embedding[here])
            for place in (place for place in sequence.inputs if start <= place < end):
                media_rows.append(len(ids) + place - start)
                embeddings.append(sequence.inputs[place][None])
            ids += sequence.tokens[start:end] + sequence.draft_tokens
            if rows >= sequence.pending:
                keep += range(len(ids) - len(sequence.draft_tokens) - 1, len(ids))
        spans = [Span(s.pages[self.cross_attention_pages :], rows, s.computed + rows) for s, rows in chunks]
        return Step(
            ids=torch.from_numpy(np.array(ids, np.int64)),
            positions=_positions(chunks),
            batch=Batch(spans, self.page_size),
            keep=torch.from_numpy(np.array(keep, np.int64)),
            media=(torch.tensor(media_rows), torch.cat(embeddings)) if media_rows else None,
            cross_attention=self.memory(chunks) if self.cross_attention_tokens else None,
        )

    def following(self, chunks: list[Chunk], ids: Tensor) -> Step:
        """The step after one in which each sequence has one row, before the host knows the tokens that it gives."""
        spans = [Span(s.pages[self.cross_attention_pages :], 1, s.computed + 2) for s, _ in chunks]
        memory = self.memory(chunks) if self.cross_attention_tokens else None
        return Step(
            ids, _positions(chunks, skip=1), Batch(spans, self.page_size), torch.arange(len(spans)), None, memory
        )


def _positions(chunks: list[Chunk], skip: int = 0) -> Tensor:
    parts = [sequence.positions(rows, skip) for sequence, rows in chunks]
    if any(len(part) > 1 for part in parts):
        parts = [np.broadcast_to(part, (3, part.shape[1])) for part in parts]
    return torch.from_numpy(np.concatenate(parts, axis=1)).squeeze(0)
