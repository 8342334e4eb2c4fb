"""Adapters in plain torch, with two products for each adapter and layer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quartet_server.kernels.adapters import AdaptedRows, Adapters, AdapterT, LowRank, UnknownRowsError
from quartet_server.kernels.backend import Matrix
from quartet_server.kernels.transfer import upload, upload_weight


class AddedAdapters(Adapters[AdapterT]):
    """Adapters whose terms are added to a product's result."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._device = device
        self._dtype = dtype
        self._prepared: dict[int, Any] = {}
        """What `prepare` has made of the layouts in use, by their number of rows."""

    def add_to(self, site: int, inputs: Tensor, output: Tensor) -> None:
        if not self._in_use or not output.numel():
            return
        rows = inputs.reshape(-1, inputs.shape[-1])
        if len(rows) not in self._prepared:
            layout = next((layout for layout in self._in_use if layout.total == len(rows)), None)
            self._prepared[len(rows)] = layout and self.prepare(layout)
        if self._prepared[len(rows)] is not None:
            self.add_terms(site, self._prepared[len(rows)], rows, output.view(len(rows), -1))
        elif any(self.adapts(adapter, site) for adapter, _ in self._in_use[0].runs()):
            raise UnknownRowsError

    def adapts(self, adapter: AdapterT, site: int) -> bool:
        raise NotImplementedError

    def prepare(self, layout: AdaptedRows[AdapterT]) -> Any:
        raise NotImplementedError

    def add_terms(self, site: int, prepared: Any, inputs: Tensor, output: Tensor) -> None:
        raise NotImplementedError

    def _use(self, layouts: Sequence[AdaptedRows[AdapterT]]) -> None:
        super()._use(layouts)
        self._prepared = {}


class AdaptedMatrix(Matrix):
    """A matrix that is a site."""

    def __init__(self, base: Matrix, adapters: AddedAdapters[Any], site: int) -> None:
        super().__init__()
        self.base = base
        self._adapters = adapters
        self._site = site

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.base.forward(inputs)
        self._adapters.add_to(self._site, inputs, output)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        return self.base.rows(ids)


class TorchAdapter(NamedTuple):
    terms: list[list[LowRank | None]]
    nbytes: int
    rank: int


class TorchAdapters(AddedAdapters[TorchAdapter]):
    def pack(self, terms: Mapping[str, LowRank]) -> TorchAdapter:
        def placed(term: LowRank) -> LowRank:
            down, up = (upload_weight(side, self._device, self._dtype) for side in (term.down, term.up))
            return LowRank(down, up, term.scale)

        by_site = [[term and placed(term) for term in site_terms] for site_terms in self.terms_by_site(terms)]
        held = [term for site_terms in by_site for term in site_terms if term]
        nbytes = sum(term.down.nbytes + term.up.nbytes for term in held)
        return TorchAdapter(by_site, nbytes, max((len(term.down) for term in held), default=0))

    def adapts(self, adapter: TorchAdapter, site: int) -> bool:
        return any(adapter.terms[site])

    def prepare(self, layout: AdaptedRows[TorchAdapter]) -> list[tuple[TorchAdapter, Tensor]]:
        return [(adapter, upload(torch.tensor(rows), self._device)) for adapter, rows in layout.by_adapter()]

    def add_terms(self, site: int, prepared: list[tuple[TorchAdapter, Tensor]], inputs: Tensor, output: Tensor) -> None:
        by_part = output.split([len(part.outputs) for part in self.sites[site]], dim=1)
        for adapter, rows in prepared:
            for term, own_outputs in zip(adapter.terms[site], by_part, strict=True):
                if term:
                    own_outputs.index_add_(0, rows, inputs[rows] @ term.down.T @ term.up.T, alpha=term.scale)
