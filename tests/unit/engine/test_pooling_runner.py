"""The pooling runner, over a model that sums each input's tokens, and that two tokens make fail."""

import struct
from collections import defaultdict

import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.wire.messages import Score
from quartet_server.wire.rank_messages import StartScore
from tests.support.engine import torch_backend

CRASHING_TOKEN = 13
OUT_OF_MEMORY_TOKEN = 99
STATUS_BY_TOKEN = {CRASHING_TOKEN: 500, OUT_OF_MEMORY_TOKEN: 503}


class SummingScorer:
    backend = torch_backend(step_tokens=16)
    vocabulary = 100
    pad_token = 7

    def __init__(self):
        self.batch_shapes = []

    def score(self, ids, types, mask):
        self.batch_shapes.append(ids.shape)
        if (ids == CRASHING_TOKEN).any():
            raise IndexError
        if (ids == OUT_OF_MEMORY_TOKEN).any():
            raise torch.OutOfMemoryError
        return list((ids * mask).sum(1, keepdim=True))


any_token = st.sampled_from([*range(1, 12), *range(20, 60), CRASHING_TOKEN, OUT_OF_MEMORY_TOKEN])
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
