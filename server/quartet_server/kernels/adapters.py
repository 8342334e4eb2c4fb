"""LoRA adapters beside a model's matrices: where each one's terms go, and which rows of a step take them.

An adapter adds `scale * up @ down @ x` to some linear layers. A backend's matrix may hold several layers side by side,
or one rank's shard of one. Its projection says which, so an adapter's terms are cut and joined as the weights were.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor


class LayerPart(NamedTuple):
    """The outputs and inputs that a projection has of one of the model's linear layers."""

    name: str
    outputs: range
    inputs: range


def cut_outputs(parts: Sequence[LayerPart], outputs: range) -> tuple[LayerPart, ...]:
    """Returns what is left of parts that stand side by side, when only these of their outputs are kept."""
    kept = []
    first = 0
    for part in parts:
        own = part.outputs[max(0, outputs.start - first) : max(0, outputs.stop - first)]
        if own:
            kept.append(part._replace(outputs=own))
        first += len(part.outputs)
    return tuple(kept)


class LowRank(NamedTuple):
    """An adapter's term for one layer."""

    down: Tensor
    """[rank, inputs], which peft calls A."""
    up: Tensor
    """[outputs, rank], which peft calls B."""
    scale: float

    def cut(self, part: LayerPart) -> "LowRank":
        inputs = slice(part.inputs.start, part.inputs.stop)
        return LowRank(self.down[:, inputs], self.up[part.outputs.start : part.outputs.stop], self.scale)


class Adapter(Protocol):
    """One rank's shard of an adapter, stored as its backend likes."""

    @property
    def nbytes(self) -> int: ...

    @property
    def rank(self) -> int:
        """The highest rank of any of its terms."""


AdapterT = TypeVar("AdapterT", bound=Adapter)


@dataclass(frozen=True, eq=False)
class AdaptedRows(Generic[AdapterT]):
    """Runs of rows, each with its adapter or with none."""

    adapters: Sequence[AdapterT | None]
    counts: Sequence[int]

    @property
    def total(self) -> int:
        return sum(self.counts)

    def runs(self) -> Iterator[tuple[AdapterT, range]]:
        """Yields the runs that have an adapter and a row."""
        first = 0
        for adapter, count in zip(self.adapters, self.counts, strict=True):
            if adapter is not None and count:
                yield adapter, range(first, first + count)
            first += count

    def by_adapter(self) -> list[tuple[AdapterT, list[int]]]:
        rows: defaultdict[int, list[int]] = defaultdict(list)
        adapters = {}
        for adapter, run in self.runs():
            adapters[id(adapter)] = adapter
            rows[id(adapter)] += run
        return [(adapters[key], own_rows) for key, own_rows in rows.items()]

    def only(self, sequences: Sequence[int], rows: int) -> "AdaptedRows[AdapterT]":
        """Returns the runs of some sequences alone, with so many rows of each."""
        return replace(self, adapters=[self.adapters[index] for index in sequences], counts=[rows] * len(sequences))


class Adapters(ABC, Generic[AdapterT]):
    """A backend's way to run adapters. Each matrix that can take them is a *site*, which has a number."""

    replayable = False
    """Whether a pass with adapters can be a CUDA graph."""

    def __init__(self) -> None:
        self.sites: list[tuple[LayerPart, ...]] = []
        self._in_use: Sequence[AdaptedRows[AdapterT]] = ()

    def add_site(self, parts: tuple[LayerPart, ...]) -> int:
        self.sites.append(parts)
        return len(self.sites) - 1

    def terms_by_site(self, terms: Mapping[str, LowRank]) -> Iterator[list[LowRank | None]]:
        """Yields for each site this rank's cut of each part's term, or None for a layer that has none."""
        for parts in self.sites:
            yield [terms[part.name].cut(part) if part.name in terms else None for part in parts]

    @abstractmethod
    def pack(self, terms: Mapping[str, LowRank]) -> AdapterT:
        """Makes an adapter of whole layers' terms. It may be called beside a step."""

    @contextlib.contextmanager
    def using(self, *layouts: AdaptedRows[AdapterT]) -> Iterator[None]:
        """Has every site add its terms. A product takes the first layout that has as many rows as it has.

        A step has two: of all its rows, and of those whose logits are wanted.
        """
        before = self._in_use
        self._use(layouts)
        try:
            yield
        finally:
            self._use(before)

    def only(self, sequences: Sequence[int], rows: int) -> contextlib.AbstractContextManager[None]:
        """For a module that is given so many rows of some of the step's sequences."""
        return self.using(self._in_use[0].only(sequences, rows)) if self._in_use else contextlib.nullcontext()

    def graph_input(self, layout: AdaptedRows[AdapterT], rows: int) -> tuple[Tensor, int]:
        """Returns what tells a graph of so many rows their adapters, and the rank that the graph must have room for."""
        raise NotImplementedError

    def graph_layout(self, given: Tensor, rank: int, /) -> AdaptedRows[AdapterT]:
        """Returns the layout for that input, once it is on the device."""
        raise NotImplementedError

    def _use(self, layouts: Sequence[AdaptedRows[AdapterT]]) -> None:
        self._in_use = layouts


class UnknownRowsError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("A layer that has an adapter was given rows that are not the step's own.")
