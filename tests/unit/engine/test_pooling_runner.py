"""The pooling runner, over a model that sums each input's tokens, and that three tokens make fail."""

import struct
from collections import defaultdict

import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.wire.engine_events import Admitted
from quartet_server.wire.messages import Score, Scores
from quartet_server.wire.rank_messages import StartScore
from tests.support.engine import torch_backend

CRASHING_TOKEN = 13
OUT_OF_MEMORY_TOKEN = 99
INFINITE_TOKEN = 66
STATUS_BY_TOKEN = {CRASHING_TOKEN: 500, OUT_OF_MEMORY_TOKEN: 503, INFINITE_TOKEN: 500}


class SummingScorer:
    backend = torch_backend(step_tokens=16)
    vocabulary = 100
    pad_token = 7

    def __init__(self):
        self.batch_shapes = []

    def score(self, ids, types, mask, route, prompt_tokens):
        self.batch_shapes.append(ids.shape)
        if (ids == CRASHING_TOKEN).any():
            raise IndexError
        if (ids == OUT_OF_MEMORY_TOKEN).any():
            raise torch.OutOfMemoryError
        return list((ids.float().masked_fill(ids == INFINITE_TOKEN, torch.inf) * mask).sum(1, keepdim=True))


any_token = st.sampled_from([*range(1, 12), *range(20, 60), *STATUS_BY_TOKEN])
any_input = st.lists(any_token, min_size=1, max_size=9)
any_request = st.lists(any_input, min_size=1, max_size=6)


@given(st.lists(any_request, min_size=1, max_size=6), st.integers(1, 8))
def test_each_request_gets_its_own_rows_or_its_own_failure(requests, max_batch):
    scorer = SummingScorer()
    events = defaultdict(list)
    runner = PoolingRunner(scorer, max_batch, lambda request_id, event: events[request_id].append(event))
    for request_id, inputs in enumerate(requests):
        runner.submit(StartScore(request_id, Score("m", "f", inputs, [[0] * len(ids) for ids in inputs])))
    for _ in range(200):
        try:
            runner.admit()
            runner.step()
        except StepOutOfMemoryError:
            runner.shrink()

    for request_id, inputs in enumerate(requests):
        _admitted, outcome = events[request_id]
        failure_statuses = {STATUS_BY_TOKEN[token] for ids in inputs for token in ids if token in STATUS_BY_TOKEN}
        if failure_statuses:
            assert outcome.status in failure_statuses
        else:
            assert [struct.unpack("<f", row)[0] for row in outcome.rows] == [sum(ids) for ids in inputs]
    for count, length in scorer.batch_shapes:
        assert count <= max_batch
        assert count * length <= 64


class Harness:
    """A runner whose pass takes 64 tokens, and inputs of 8 tokens each."""

    def __init__(self, max_batch=8):
        self.scorer = SummingScorer()
        self.events = defaultdict(list)
        self.runner = PoolingRunner(self.scorer, max_batch, lambda number, event: self.events[number].append(event))

    def submit(self, request_id, inputs, claimant="", token=1):
        self.runner.submit(
            StartScore(request_id, Score("m", "f", [[token] * 8] * inputs, [[0] * 8] * inputs), claimant)
        )

    def step(self):
        self.runner.admit()
        self.runner.step()

    def with_last_event(self, kind):
        return {request_id for request_id, events in self.events.items() if isinstance(events[-1], kind)}


def test_a_short_request_has_the_next_pass_to_itself_behind_thousands_of_documents():
    harness = Harness()
    for request_id in range(3):
        harness.submit(request_id, 4096)
    harness.step()
    harness.submit(3, 1)
    harness.step()
    assert harness.with_last_event(Scores) == {3}
    assert harness.scorer.batch_shapes == [(8, 8), (1, 8)]


def test_a_long_request_finishes_among_endless_short_ones():
    harness = Harness()
    harness.submit(0, 80)
    for request_id in range(1, 41):
        harness.submit(request_id, 1)
        harness.step()
    assert 0 in harness.with_last_event(Scores)


def test_a_claimants_requests_share_one_turn():
    harness = Harness()
    for request_id in range(6):
        harness.submit(request_id, 32, claimant="many")
    harness.submit(6, 32)
    for _ in range(8):
        harness.step()
    assert 6 in harness.with_last_event(Scores)


def test_no_more_requests_are_admitted_than_the_batch_holds_and_a_short_one_gets_the_first_free_place():
    harness = Harness(max_batch=2)
    for request_id in range(5):
        harness.submit(request_id, 20)
    harness.step()
    harness.submit(5, 1)
    while not harness.with_last_event(Scores):
        assert harness.with_last_event(Admitted) == {0, 1}
        harness.step()
    harness.runner.admit()
    assert set(harness.events) == {0, 1, 5}


def test_scores_that_are_not_finite_fail_their_request_with_the_cause():
    harness = Harness()
    harness.submit(0, 2, token=INFINITE_TOKEN)
    harness.submit(1, 2)
    harness.step()
    _admitted, outcome = harness.events[0]
    assert outcome.code == "non_finite_output"
    assert harness.with_last_event(Scores) == {1}
