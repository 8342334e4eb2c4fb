"""One rank's memory for a model's cache: pages of one size, and each kind of layer's view of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from quartet_server.engine.kvcache.spec import STATE_DTYPE, KvSpec
from quartet_server.kernels.backend import Backend, KvPool
from quartet_server.kernels.batch import Slots

ALIGNMENT_BYTES = 64


class LayerPlace(NamedTuple):
    """Where an attention layer keeps its KV."""

    pool: KvPool
    layer: int
    """Its index in that pool."""
    table: int
    """Which of a step's batches names its pages."""


class SequencePages(NamedTuple):
    """Where one sequence's cache lies. It is the same on every rank."""

    tables: list[list[int]]
    """For each page table, the page of each page of tokens."""
    state: list[int]

    def slots(self, table: int, tokens: range, page_size: int) -> Slots:
        first_page = tokens.start // page_size
        pages = np.array(self.tables[table][first_page : (tokens.stop - 1) // page_size + 1], np.int64)
        offset = tokens.start % page_size
        return (pages[:, None] * page_size + np.arange(page_size)).ravel()[offset : offset + len(tokens)]


class KvCache:
    """The pools all lie over the same pages. What a page holds depends on the page table that names it."""

    def __init__(self, backend: Backend, spec: KvSpec, pages: int) -> None:
        self.backend = backend
        self.spec = spec
        used_by_table: Counter[int] = Counter()
        columns = []
        for segment in spec.segments:
            start = used_by_table[segment.table]
            size = backend.page_bytes(segment.shape, spec.dtype)
            columns.append(slice(start, start + size))
            used_by_table[segment.table] = _aligned(start + size)
        self.spare_page = pages
        """With CUDA graphs there is one more page, which no sequence has. Their rows of padding write there."""
        pages += backend.graphs is not None
        self.pages = backend.page_memory(pages, max([_aligned(spec.page_bytes), *used_by_table.values()]))
        """[pages, bytes]"""
        self.pools = [
            backend.pool(segment.shape, pages, spec.dtype, self.pages[:, segment_columns])
            for segment, segment_columns in zip(spec.segments, columns, strict=True)
        ]
        """The pool of each of the spec's segments."""
        self.places: list[list[LayerPlace]] = [[] for _ in spec.shape.kinds]
        """The place of each layer, by its kind and then by its index among the layers of that kind."""
        for segment, pool in zip(spec.segments, self.pools, strict=True):
            self.places[segment.kind] += [LayerPlace(pool, layer, segment.table) for layer in range(pool.shape.layers)]
        self.state_memory = self.pages.view(STATE_DTYPE)[:, : spec.page_bytes // STATE_DTYPE.itemsize]
        """The pages as recurrent states see them, as [pages, numbers]."""

    @property
    def pool(self) -> KvPool:
        """The one pool of a model whose layers are all alike."""
        (pool,) = self.pools
        return pool

    def read_block(
        self, kind: int, layers: range, heads: slice, pages: SequencePages, tokens: range, into: Tensor
    ) -> None:
        """Fills a block (see `KvShape.block`) with some of this rank's heads, in some layers of one kind."""
        for pool, table, in_pool, in_block in self._pools_of(kind, layers):
            pool.read_block(in_pool, heads, pages.slots(table, tokens, pool.page_size), into[in_block])

    def write_block(
        self, kind: int, layers: range, heads: slice, pages: SequencePages, tokens: range, block: Tensor
    ) -> None:
        """Stores what `read_block` gave, in a cache of any backend, page size or dtype."""
        for pool, table, in_pool, in_block in self._pools_of(kind, layers):
            pool.write_block(in_pool, heads, pages.slots(table, tokens, pool.page_size), block[in_block])

    def read_state(self, pages: Sequence[int], start: int, into: Tensor) -> None:
        """Fills a vector with a sequence's recurrent state, from its number `start` on."""
        for index, columns, part in self._state_parts(start, len(into)):
            into[part] = self.state_memory[pages[index], columns]

    def write_state(self, pages: Sequence[int], start: int, vector: Tensor) -> None:
        """Stores a vector in a sequence's recurrent state, from its number `start` on."""
        for index, columns, part in self._state_parts(start, len(vector)):
            self.state_memory[pages[index], columns] = vector[part]

    def read_states(self, pages: Tensor, start: int, into: Tensor) -> None:
        """Does what `read_state` does for each row, given its pages on the device. A row of padding gets zeros."""
        is_padding = pages[:, :1] == self.spare_page
        for index, columns, part in self._state_parts(start, into.shape[1]):
            into[:, part] = self.state_memory[pages[:, index], columns].masked_fill_(is_padding, 0)

    def write_states(self, pages: Tensor, start: int, vectors: Tensor) -> None:
        for index, columns, part in self._state_parts(start, vectors.shape[1]):
            self.state_memory[pages[:, index], columns] = vectors[:, part].to(STATE_DTYPE)

    def _state_parts(self, start: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Cuts a run of the state at its pages. Yields each page's index, and the part's place in it and in the run."""
        page_size = self.state_memory.shape[1]
        done = 0
        while done < size:
            index, offset = divmod(start + done, page_size)
            count = min(size - done, page_size - offset)
            yield index, slice(offset, offset + count), slice(done, done + count)
            done += count

    def _pools_of(self, kind: int, layers: range) -> Iterator[tuple[KvPool, int, slice, slice]]:
        """Yields each pool that has some of these layers, its page table, and where they are in it and in `layers`."""
        for segment, pool in zip(self.spec.segments, self.pools, strict=True):
            first = max(layers.start, segment.first_layer)
            end = min(layers.stop, segment.first_layer + segment.shape.layers)
            if segment.kind == kind and first < end:
                in_pool = slice(first - segment.first_layer, end - segment.first_layer)
                yield pool, segment.table, in_pool, slice(first - layers.start, end - layers.start)


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
