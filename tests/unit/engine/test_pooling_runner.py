"""The queue's own logic, over a model that sums each input's tokens, and fails on 13 and on 99."""

import struct
from collections import defaultdict

import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.wire.messages import Score
from tests.support.engine import torch_backend


class Summer:
    backend, vocabulary, pad_token = torch_backend(step_tokens=16), 100, 7

    def __init__(self):
        self.shapes = []

    def score(self, ids, types, mask):
        self.shapes.append(ids.shape)
        if (ids == 13).any():
            raise IndexError
        if (ids == 99).any():
            raise torch.OutOfMemoryError
        return list((ids * mask).sum(1, keepdim=True))


inputs = st.lists(
    st.lists(st.sampled_from([*range(1, 12), *range(20, 60), 13, 99]), min_size=1, max_size=9), min_size=1, max_size=6
)


@given(st.lists(inputs, min_size=1, max_size=6), st.integers(1, 8))
def test_each_request_gets_its_own_rows_or_its_own_failure(requests, max_batch):
    model, events = Summer(), defaultdict(list)
    queue = PoolingRunner(model, max_batch, lambda number, event: events[number].append(event))
    for number, ids in enumerate(requests):
        queue.start(number, Score("m", "f", ids, [[0] * len(row) for row in ids]))
    for _ in range(200):
        try:
            queue.step()
        except StepOutOfMemoryError:
            queue.shrink()
    for number, ids in enumerate(requests):
        (_, last), faults = events[number], {token for row in ids for token in row} & {13, 99}
        if faults:
            assert last.status in {{13: 500, 99: 503}[fault] for fault in faults}
        else:
            assert [struct.unpack("<f", row)[0] for row in last.rows] == list(map(sum, ids))
    assert all(count <= max_batch and count * length <= 64 for count, length in model.shapes)
