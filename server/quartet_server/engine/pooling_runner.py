"""Batching for a model that answers in one pass: it embeds, reranks or classifies."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quartet_server.engine.fair_queue import FairQueue, claimant_of
from quartet_server.engine.runner import BatchingRunner, not_finite
from quartet_server.kernels.backend import Backend
from quartet_server.wire.claim import Caller
from quartet_server.wire.engine_events import Admitted, Emit, Handoff, RunnerStats, failure
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Score, Scores
from quartet_server.wire.rank_messages import StartScore

MAX_PADDING_SHARE = 0.25  # of a pass's tokens
FREE_PADDING_TOKENS = 128  # this much padding costs less than another pass
LOOKAHEAD_BATCHES = 4  # a batch is picked from this many times as many requests as it has room for


class Scorer(Protocol):
    """A model that gives one vector for each input: an embedding, or the scores of its labels."""

    backend: Backend
    weight_bytes: int
    vocabulary: int
    pad_token: int

    def score(self, ids: Tensor, types: Tensor, mask: Tensor, route: str = "", prompt_tokens: int = 0) -> list[Tensor]:
        """Returns one vector for each input. Each tensor is [inputs, tokens], padded at the end.

        `route` and `prompt_tokens` are those of a `Score`.
        """


@dataclass(eq=False)
class _ScoreJob:
    """One request's progress."""

    id: int
    request: Score
    claimant: str
    caller: Caller
    tokens: int
    """The length of all its inputs together."""
    pending: deque[int]
    """The indices of the inputs that are still to run, the longest input first."""
    vectors: dict[int, bytes] = field(default_factory=dict)
    """The results so far, by the input's index."""


class _Input(NamedTuple):
    job: _ScoreJob
    number: int
    """The input's index in its request."""
    length: int


def _kind(request: Score) -> tuple[bool, str, int]:
    """Returns what the inputs of a pass must agree in. BART counts on as many end tokens in each, so pairs go apart."""
    return request.pairs, request.route, request.prompt_tokens


class PoolingRunner(BatchingRunner[StartScore, list[_Input], list[bytes]]):
    """Emits `Admitted` for a request once it has one of `max_batch` places, then `Scores` once all its inputs have run.

    Claimants take turns to lead a pass, which is filled from any request with inputs of about the same length. Short
    requests, which fit in one pass, also have every other pass to themselves.
    """

    def __init__(self, scorer: Scorer, max_batch: int, emit: Emit) -> None:
        super().__init__(emit, RunnerStats())
        self._scorer = scorer
        self._max_batch = max_batch
        self._waiting: FairQueue[_ScoreJob] = FairQueue()
        self._jobs: dict[int, _ScoreJob] = {}
        """The requests that run. The first leads the next pass that is open to all."""
        self._short_requests_are_due = True

    def submit(self, command: StartScore) -> None:
        inputs = command.request.ids
        if not inputs or not all(self._can_take(ids) for ids in inputs):
            error = ServingError(400, "An input is empty, or has a token that the model lacks.")
            self._emit(command.id, failure(error))
            return
        longest_first = sorted(range(len(inputs)), key=lambda number: -len(inputs[number]))
        claimant = claimant_of(command.id, command.claimant)
        job = _ScoreJob(
            command.id, command.request, claimant, command.caller, sum(map(len, inputs)), deque(longest_first)
        )
        self._waiting.add(job.id, job, claimant, job.tokens, caller=job.caller)

    def cancel(self, request_id: int) -> None:
        self._waiting.remove(request_id)
        self._jobs.pop(request_id, None)

    def admit(self) -> None:
        while self._waiting and len(self._jobs) < self._max_batch:
            job = self._waiting.take(Counter(job.claimant for job in self._jobs.values()), self._loads)
            assert job is not None
            self._jobs[job.id] = job
            self._emit(job.id, Admitted(Handoff.NONE, 0, []))

    def step(self) -> bool:
        batch = self._plan()
        if not batch:
            return False
        vectors = self._attempt(batch)
        if vectors is None:
            return True
        self._stats.steps += 1
        self._stats.prefill_tokens += sum(entry.length for entry in batch)
        self._end_turn(batch[0].job)
        for (job, number, _), vector in zip(batch, vectors, strict=True):
            if job.id not in self._jobs:  # an earlier input of this pass has failed it
                continue
            if not np.isfinite(np.frombuffer(vector, "<f4")).all():
                self._fail(not_finite("scores"), job.id)
                continue
            job.pending.remove(number)
            job.vectors[number] = vector
            if not job.pending:
                del self._jobs[job.id]
                self._emit(job.id, Scores([vector for _, vector in sorted(job.vectors.items())]))
        return True

    def _loads(self) -> Counter[Caller]:
        tokens: Counter[Caller] = Counter()
        for job in self._jobs.values():
            tokens[job.caller] += job.tokens
        return tokens

    def _end_turn(self, leader: _ScoreJob) -> None:
        """Moves the leading caller's requests to the back, the leader's last, and alternates the two kinds of pass."""
        self._short_requests_are_due = not self._passing_jobs()
        jobs = sorted(
            self._jobs.values(), key=lambda job: (job.caller == leader.caller, job.claimant == leader.claimant)
        )
        self._jobs = {job.id: job for job in jobs}

    def _passing_jobs(self) -> list[_ScoreJob]:
        """Returns the short requests, if the next pass is theirs alone."""
        if not self._short_requests_are_due:
            return []
        tokens: Counter[str] = Counter()
        for job in self._jobs.values():
            tokens[job.claimant] += job.tokens
        return [job for job in self._jobs.values() if tokens[job.claimant] <= self._scorer.backend.pooling_tokens]

    def _can_take(self, ids: list[int]) -> bool:
        return bool(ids) and min(ids) >= 0 and max(ids) < self._scorer.vocabulary

    def _plan(self) -> list[_Input]:
        """Picks the next batch: the leading request's longest input, then the inputs that are nearest in length."""
        max_inputs = min(self._max_batch, self._batch_limit.size)
        candidates = [
            _Input(job, number, len(job.request.ids[number]))
            for job in islice(self._passing_jobs() or self._jobs.values(), LOOKAHEAD_BATCHES * max_inputs)
            for number in islice(job.pending, max_inputs)
        ]
        if not candidates:
            return []
        leader = candidates[0]
        batch: list[_Input] = []
        real_tokens = 0
        longest = 0
        for candidate in sorted(candidates, key=lambda candidate: abs(candidate.length - leader.length)):
            if _kind(candidate.job.request) != _kind(leader.job.request):
                continue
            real_tokens += candidate.length
            longest = max(longest, candidate.length)
            padded_tokens = (len(batch) + 1) * longest
            too_large = len(batch) == max_inputs or padded_tokens > self._scorer.backend.pooling_tokens
            wasteful = padded_tokens - real_tokens > max(FREE_PADDING_TOKENS, MAX_PADDING_SHARE * padded_tokens)
            if batch and (too_large or wasteful):
                break
            batch.append(candidate)
        return batch

    def _run(self, batch: list[_Input]) -> list[bytes]:
        ids = self._pad([entry.job.request.ids[entry.number] for entry in batch], self._scorer.pad_token)
        types = self._pad([entry.job.request.types[entry.number] for entry in batch])
        mask = self._pad([[1] * entry.length for entry in batch])
        request = batch[0].job.request
        vectors = self._scorer.score(ids, types, mask, request.route, request.prompt_tokens)
        return [vector.float().cpu().numpy().astype("<f4").tobytes() for vector in vectors]

    def _pad(self, rows: list[list[int]], value: int = 0) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self._scorer.backend.device)

    def _fail_batch(self, error: Exception, batch: list[_Input]) -> None:
        """Halves a failing batch until it holds a single request, so that only the request at fault fails."""
        if len({entry.job for entry in batch}) == 1:
            self._fail(error, batch[0].job.id)
        else:
            self._batch_limit.halve(len(batch))

    def _oversized_batch(self) -> list[int]:
        return [entry.job.id for entry in self._plan()]
