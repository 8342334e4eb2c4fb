"""Batching for one model's visual or audio stage."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from quartet_server.engine import handoff
from quartet_server.engine.events import Emit, Tally, failure
from quartet_server.wire.messages import Encode, Prepared

PREPARED_BATCHES = 2  # prepared inputs are far larger than their files, so only this many are made ahead
PREPARING_AT_ONCE = 2


@dataclass(frozen=True)
class Inputs:
    groups: list[list[Tensor]]
    """Pieces of one shape: an image's tiles, or a window of sound. Each group gives one embedding."""
    placeholder: str = ""
    seconds: float = 0.0


class Encoder(Protocol):
    weight_bytes: int

    def prepare(self, request: Encode) -> Inputs:
        """Runs beside the inference thread, and uses no device."""

    def encode(self, pieces: Tensor) -> Tensor:
        """[pieces, ...] to [pieces, rows, width]."""


@dataclass(eq=False)
class _Item:
    request: Encode
    key: str
    preparing: Future[Inputs] | None = None
    pieces: list[Tensor] = field(default_factory=list)
    """Prepared, and not yet encoded."""
    group_sizes: list[int] | None = None
    """Of the embeddings still to emit. None until the item is prepared."""
    outputs: list[Tensor] = field(default_factory=list)


class EncoderQueue:
    """Emits `Prepared` for a request, then one `Embedding` for each of its keys. A pass mixes requests."""

    def __init__(
        self, encoder: Encoder, max_batch: int, preparers: Executor, wake: Callable[[], None], emit: Emit
    ) -> None:
        self._encoder = encoder
        self._max_batch = max_batch
        self._preparers = preparers
        self._wake = wake
        self._emit = emit
        self._items: dict[int, _Item] = {}
        self.tally = Tally()

    def start(self, request_id: int, request: Encode, key: str) -> None:
        self._items[request_id] = _Item(request, key)

    def cancel(self, request_id: int) -> None:
        if (item := self._items.pop(request_id, None)) and item.preparing:
            item.preparing.cancel()

    def admit(self) -> None:
        for request_id, item in list(self._items.items()):
            if item.preparing and item.preparing.done():
                self._take_prepared(request_id, item, item.preparing)
        if sum(len(item.pieces) for item in self._items.values()) < PREPARED_BATCHES * self._max_batch:
            for item in [item for item in self._items.values() if item.group_sizes is None][:PREPARING_AT_ONCE]:
                if item.preparing is None:
                    item.preparing = self._preparers.submit(self._encoder.prepare, item.request)
                    item.preparing.add_done_callback(lambda _: self._wake())

    def step(self) -> bool:
        """Run one pass, if there is anything to run."""
        batch: list[tuple[int, Tensor]] = []
        for request_id, item in self._items.items():
            while item.pieces and len(batch) < self._max_batch:
                batch.append((request_id, item.pieces.pop(0)))
        if not batch:
            return False
        try:
            outputs = self._encoder.encode(torch.stack([piece for _, piece in batch]))
            self.tally.steps += 1
            for (request_id, _), output in zip(batch, outputs, strict=True):
                self._take_output(request_id, output)
        except Exception as error:
            event = failure(error)
            for request_id in {request_id for request_id, _ in batch}:
                self.cancel(request_id)
                self._emit(request_id, event)
        return True

    def _take_prepared(self, request_id: int, item: _Item, prepared: Future[Inputs]) -> None:
        if error := prepared.exception():
            self.cancel(request_id)
            self._emit(request_id, failure(error))
            return
        inputs, item.preparing = prepared.result(), None
        item.pieces = [piece for group in inputs.groups for piece in group]
        item.group_sizes = [len(group) for group in inputs.groups]
        keys = [f"{item.key}-{index}" for index in range(len(inputs.groups))]
        self._emit(request_id, Prepared(keys, inputs.placeholder, inputs.seconds))
        if not keys:
            del self._items[request_id]

    def _take_output(self, request_id: int, output: Tensor) -> None:
        item = self._items[request_id]
        item.outputs.append(output)
        if item.group_sizes and len(item.outputs) == item.group_sizes[0]:
            self._emit(request_id, handoff.pack_embedding(torch.cat(item.outputs)))
            item.group_sizes, item.outputs = item.group_sizes[1:], []
            if not item.group_sizes:
                del self._items[request_id]
                self.tally.encoded_items += 1
