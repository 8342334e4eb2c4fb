"""The tokens of several sequences, packed into one run of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class Span(NamedTuple):
    """A sequence's rows in a batch: the last `rows` of the `length` tokens that it then has in `pages`."""

    pages: Sequence[int]
    rows: int
    length: int


@dataclass(frozen=True, eq=False)
class Batch:
    spans: Sequence[Span]
    page_size: int

    @cached_property
    def starts(self) -> npt.NDArray[np.int32]:
        """Each span's first row, and then the number of rows."""
        return np.cumsum([0, *(span.rows for span in self.spans)], dtype=np.int32)

    @cached_property
    def lengths(self) -> npt.NDArray[np.int32]:
        return np.array([span.length for span in self.spans], dtype=np.int32)

    @cached_property
    def tables(self) -> npt.NDArray[np.int32]:
        tables = np.zeros((len(self.spans), max(len(span.pages) for span in self.spans)), dtype=np.int32)
        for table, span in zip(tables, self.spans, strict=True):
            table[: len(span.pages)] = span.pages
        return tables

    @cached_property
    def positions(self) -> npt.NDArray[np.int64]:
        return np.concatenate([np.arange(span.length - span.rows, span.length) for span in self.spans])

    @cached_property
    def slots(self) -> npt.NDArray[np.int64]:
        """Where each row's keys and values go: its page times the page size, plus its place in the page."""
        owners = np.repeat(np.arange(len(self.spans)), np.diff(self.starts))
        pages, offsets = np.divmod(self.positions, self.page_size)
        slots: npt.NDArray[np.int64] = self.tables[owners, pages].astype(np.int64) * self.page_size + offsets
        return slots
