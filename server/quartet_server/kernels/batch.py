"""The tokens of several sequences, packed into one run of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from quartet_server.kernels.transfer import upload

FEW_SPANS = 16
"""Up to this many, a loop in Python is quicker than a few calls of NumPy."""

Slots = npt.NDArray[np.int64]
"""Where some tokens' keys and values lie: for each, its page times the page size, plus its place in the page."""


class Span(NamedTuple):
    """A sequence's rows in a batch: the last `rows` of the `length` tokens that it then has in `pages`."""

    pages: Sequence[int]
    rows: int
    length: int


class Indices(NamedTuple):
    """A batch's arrays of the same names, on a device."""

    starts: Tensor
    lengths: Tensor
    tables: Tensor
    slots: Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """The sequences of one step. The arrays that kernels read are derived from the spans, once each."""

    spans: Sequence[Span]
    page_size: int

    @cached_property
    def starts(self) -> npt.NDArray[np.int32]:
        """Each span's first row, and then the number of rows."""
        return np.array([0, *accumulate(span.rows for span in self.spans)], dtype=np.int32)

    @cached_property
    def lengths(self) -> npt.NDArray[np.int32]:
        """Each sequence's tokens in the pool, the rows of this batch included."""
        return np.array([span.length for span in self.spans], dtype=np.int32)

    @cached_property
    def tables(self) -> npt.NDArray[np.int32]:
        """Each sequence's page table (vLLM's block table), padded with zeros."""
        pages = [span.pages for span in self.spans]
        if len(pages) == 1:
            return np.array(pages, dtype=np.int32)
        widths = np.fromiter(map(len, pages), np.int32, len(pages))
        tables = np.zeros((len(pages), widths.max()), dtype=np.int32)
        tables[np.arange(tables.shape[1]) < widths[:, None]] = np.fromiter(chain.from_iterable(pages), np.int32)
        return tables

    @cached_property
    def slots(self) -> Slots:
        """Where each row's keys and values go."""
        size = self.page_size
        if self.most_rows == 1 and len(self.spans) > FEW_SPANS:
            pages, offsets = np.divmod(self.lengths - np.int64(1), size)
            last_slots: Slots = self.tables[np.arange(len(pages)), pages] * np.int64(size) + offsets
            return last_slots
        slots = [
            pages[position // size] * size + position % size
            for pages, rows, length in self.spans
            for position in range(length - rows, length)
        ]
        return np.array(slots, dtype=np.int64)

    @cached_property
    def most_rows(self) -> int:
        """The most rows that any one sequence has."""
        return max((span.rows for span in self.spans), default=1)

    @cached_property
    def streams(self) -> int:
        """How many of the first sequences have one row each. A step lists those that decode before its prompts."""
        return next((index for index, span in enumerate(self.spans) if span.rows > 1), len(self.spans))

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    def starts_on(self, device: torch.device) -> Tensor:
        """Unlike `on`, this also serves a model that has no attention, and so no pages."""
        return upload(torch.from_numpy(self.starts), device)

    def on(self, device: torch.device) -> Indices:
        """The arrays on the device. Every layer of a step asks for them, and only the first copies them."""
        if "_indices" not in self.__dict__:
            # In cross-attention the rows are not among the tokens that they see, and may outnumber them.
            has_slots = all(span.rows <= span.length for span in self.spans)
            slots = self.slots if has_slots else np.empty(0, np.int64)
            arrays = (self.starts, self.lengths, self.tables, slots)
            self.__dict__["_indices"] = Indices(*(upload(torch.from_numpy(array), device) for array in arrays))
        indices: Indices = self.__dict__["_indices"]
        return indices


@dataclass(frozen=True, eq=False)
class FixedBatch(Batch):
    """A batch for a CUDA graph. It has a row for each sequence, and only the device knows its arrays."""

    indices: Indices
    state_pages: Tensor | None = None
    """The pages of each row's recurrent state, as [rows, pages]."""

    @cached_property
    def streams(self) -> int:
        return len(self.indices.lengths)

    @property
    def rows(self) -> int:
        return self.streams

    def starts_on(self, device: torch.device) -> Tensor:
        return self.indices.starts

    def on(self, device: torch.device) -> Indices:
        return self.indices
