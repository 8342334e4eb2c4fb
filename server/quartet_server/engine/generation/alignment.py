"""Finding when each token of a transcript is spoken, from where the decoder looks in the sound.

Decoding keeps no attention weights, and under a CUDA graph it could not. So a finished transcript keeps its pages and
holds back its last token, while its rows are run once more for their queries. That is done a chunk at a time, and the
scoring a head at a time, between the steps of other sequences. Nothing of it needs to move between pods: a sequence
that is paused or lost meanwhile is sent again without its last token, and comes here again.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from quartet_server.engine.generation.batching import BatchBuilder
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.wire.messages import Tokens


@dataclass
class Alignment:
    """The work on one finished sequence, all of whose tokens have their KV."""

    model: ModelRunner
    batches: BatchBuilder
    sequence: Sequence
    last_token: Tokens
    queries: list[Tensor] = field(default_factory=list)
    """Those of each chunk of the transcript so far."""
    scores: Tensor | None = None
    """How well each token matches each tick, summed over the first `scored_heads`."""
    scored_heads: int = 0

    def advance(self) -> Tokens | None:
        """Does one piece of the work. After the last, it returns the held token with the ticks of all."""
        sequence = self.sequence
        decoder = self.model.decoder
        options = sequence.generation.transcription
        first = min(sequence.prompt_length + decoder.header_length(options), len(sequence.tokens))
        done = first + sum(map(len, self.queries))
        if done < len(sequence.tokens):
            rows = min(len(sequence.tokens) - done, decoder.step_tokens, decoder.backend.mixed_prefill_tokens)
            self.queries.append(self.model.alignment_queries(self.batches.repeated_step(sequence, done, rows)))
            return None
        if self.queries and self.scored_heads < self.queries[0].shape[1]:
            self._score_next_head()
            return None
        ticks = [0] * (first - sequence.prompt_length)
        if self.scores is not None:
            ticks += first_columns(self.scores.cpu().numpy())
        ticks.append(ticks[-1] if ticks else 0)  # the last token is never an input, so it looks nowhere
        return replace(self.last_token, ticks=ticks)

    def _score_next_head(self) -> None:
        queries = torch.cat([chunk[:, self.scored_heads] for chunk in self.queries])
        pages = self.sequence.pages[: self.batches.cross_attention_pages]
        ticks = self.sequence.generation.transcription.aligned_ticks
        scores = self.model.alignment_scores(self.scored_heads, queries, pages, ticks)
        self.scores = scores if self.scores is None else self.scores + scores
        self.scored_heads += 1


def first_columns(scores: NDArray[np.floating]) -> list[int]:
    """Dynamic time warping: returns the column at which the best path enters each row of `scores`.

    The path runs from the first cell to the last, a step to the right, down or both at a time, and has the greatest
    sum. A running maximum finds the best place to enter a row for all of its columns at once.
    """
    rows, columns = scores.shape
    best = np.full(columns + 1, -np.inf)  # the best sum up to each cell of the row before, behind a column of padding
    best[0] = 0
    entry_gains = np.empty((rows, columns))
    is_diagonal = np.empty((rows, columns), bool)
    for row in range(rows):
        sums = scores[row].cumsum(dtype=np.float64)
        is_diagonal[row] = best[:-1] > best[1:]
        entry_gains[row] = np.maximum(best[:-1], best[1:]) - (sums - scores[row])
        best[1:] = np.maximum.accumulate(entry_gains[row]) + sums
        best[0] = -np.inf

    entries = []
    last_column = columns - 1
    for row in reversed(range(rows)):
        entry = int(entry_gains[row, : last_column + 1].argmax())
        entries.append(entry)
        last_column = entry - int(is_diagonal[row, entry])
    return entries[::-1]
