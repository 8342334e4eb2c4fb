"""Batching for a model that answers in one pass: it embeds, reranks or classifies."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quartet_server.engine.oom import StepOutOfMemoryError, Throttle, is_out_of_memory, out_of_memory
from quartet_server.kernels.backend import Backend
from quartet_server.wire.engine_events import Admitted, Emit, Handoff, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Score, Scores

MOST_PADDING = 0.25  # of a pass's tokens
FREE_PADDING = 128  # tokens, which cost less than another pass


class Scorer(Protocol):
    backend: Backend
    weight_bytes: int
    vocabulary: int
    pad_token: int

    def score(self, ids: Tensor, types: Tensor, mask: Tensor) -> list[Tensor]:
        """Each is [inputs, tokens], padded at the end. One vector for each input."""


@dataclass(eq=False)
class _Request:
    id: int
    score: Score
    pending: deque[int]
    """Its inputs' indices, the longest first."""
    rows: dict[int, bytes] = field(default_factory=dict)


class _Input(NamedTuple):
    request: _Request
    number: int
    length: int


class PoolingRunner:
    """Requests take turns to lead a pass, which is filled from any of them with inputs of about the same length."""

    def __init__(self, scorer: Scorer, max_batch: int, emit: Emit) -> None:
        self._scorer = scorer
        self._max_batch = max_batch
        self._emit = emit
        self._requests: dict[int, _Request] = {}
        self._throttle = Throttle()
        self.stats = RunnerStats()

    def start(self, request_id: int, score: Score) -> None:
        if not score.ids or not all(ids and 0 <= min(ids) <= max(ids) < self._scorer.vocabulary for ids in score.ids):
            self._emit(
                request_id, failure(ServingError(400, "An input is empty, or has a token that the model lacks."))
            )
            return
        order = sorted(range(len(score.ids)), key=lambda number: -len(score.ids[number]))
        self._requests[request_id] = _Request(request_id, score, deque(order))
        self._emit(request_id, Admitted(Handoff.NONE, 0, []))

    def cancel(self, request_id: int) -> None:
        self._requests.pop(request_id, None)

    def step(self) -> bool:
        if not (batch := self._plan()):
            return False
        try:
            rows = self._run(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise StepOutOfMemoryError from None
            if len({it.request for it in batch}) == 1 or not self._throttle.halve(len(batch)):  # find whose it is
                self._fail(error, batch[0].request)
            return True
        self._throttle.succeeded()
        self.stats.steps += 1
        self.stats.prefill_tokens += sum(it.length for it in batch)
        self._requests[batch[0].request.id] = self._requests.pop(batch[0].request.id)
        for (request, number, _), row in zip(batch, rows, strict=True):
            request.pending.remove(number)
            request.rows[number] = row
            if not request.pending:
                del self._requests[request.id]
                self._emit(request.id, Scores([row for _, row in sorted(request.rows.items())]))
        return True

    def shrink(self) -> bool:
        """Halves the batch. If it is one input, its request fails, and this returns False."""
        batch = self._plan()
        if batch and not self._throttle.halve(len(batch)):
            self._fail(out_of_memory(), batch[0].request)
        return len(batch) > 1

    def _plan(self) -> list[_Input]:
        most = min(self._max_batch, self._throttle.limit)
        inputs = [
            _Input(request, number, len(request.score.ids[number]))
            for request in islice(self._requests.values(), 4 * most)
            for number in islice(request.pending, most)
        ]
        batch: list[_Input] = []
        tokens = longest = 0
        for it in sorted(inputs, key=lambda it: abs(it.length - inputs[0].length)):
            if it.request.score.pairs != inputs[0].request.score.pairs:  # BART counts on as many end tokens in each
                continue
            padded = (len(batch) + 1) * max(longest, it.length)
            wasteful = padded - tokens - it.length > max(FREE_PADDING, MOST_PADDING * padded)
            if batch and (len(batch) == most or padded > self._scorer.backend.score_tokens or wasteful):
                break
            batch.append(it)
            tokens, longest = tokens + it.length, max(longest, it.length)
        return batch

    def _run(self, batch: list[_Input]) -> list[bytes]:
        def padded(rows: list[list[int]], value: int = 0) -> Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value).to(self._scorer.backend.device)

        ids = padded([it.request.score.ids[it.number] for it in batch], self._scorer.pad_token)
        types = padded([it.request.score.types[it.number] for it in batch])
        outputs = self._scorer.score(ids, types, padded([[1] * it.length for it in batch]))
        return [output.float().cpu().numpy().astype("<f4").tobytes() for output in outputs]

    def _fail(self, error: Exception, request: _Request) -> None:
        self.cancel(request.id)
        self._emit(request.id, failure(error))
