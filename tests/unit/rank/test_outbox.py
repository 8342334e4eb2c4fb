"""Keeping tokens back, so that each of many streams gets several in one write."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.rank import outbox as outbox_module
from quartet_server.rank.outbox import MOST_HELD_SECONDS, Outbox
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import Logprobs, Paused, Tokens
from quartet_server.wire.rank_messages import MOST_HELD_TOKENS

ADMITTED = Admitted(Handoff.NONE, 0, [])


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


def run(streams, step_seconds, steps, ending):
    """Returns what each stream was sent after its admission, each with the number of the step after which it left."""
    outbox = Outbox()
    sent = defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outbox_module, "time", clock := Clock())
        for stream in range(streams):
            outbox.add(stream, ADMITTED)
        assert len(outbox.take()) == streams
        for step in range(steps + 1):
            clock.now += step_seconds
            for stream in range(streams):
                outbox.add(stream, ending if step == steps else Tokens([step], logprobs=[Logprobs(-step, [])]))
            for stream, event in outbox.take():
                sent[stream].append((step, event))
    return sent.values()


@given(st.sampled_from([1, 40, 300]), st.sampled_from([0.0001, 0.01, 0.2]), st.integers(1, 40), st.booleans())
def test_every_token_leaves_in_order_and_soon(streams, step_seconds, steps, is_paused):
    ending = Paused() if is_paused else Tokens([steps], "stop", logprobs=[Logprobs(-steps, [])])
    for sent in run(streams, step_seconds, steps, ending):
        tokens = [(step, event) for step, event in sent if isinstance(event, Tokens)]
        assert [token for _, event in tokens for token in event.ids] == list(range(steps + (not is_paused)))
        assert all([-logprobs.chosen for logprobs in event.logprobs] == event.ids for _, event in tokens)
        assert all(len(event.ids) <= MOST_HELD_TOKENS for _, event in tokens)
        assert all((step - event.ids[0]) * step_seconds <= MOST_HELD_SECONDS * 1.001 for step, event in tokens)
        assert sent[0][0] == 0
        assert sent[-1][1] == ending if is_paused else sent[-1][1].finish == "stop"


@pytest.mark.parametrize(("streams", "most_writes", "least_writes"), [(16, 101, 101), (256, 13, 10)])
def test_only_many_streams_are_kept_back(streams, most_writes, least_writes):
    for sent in run(streams, 0.01, 100, Paused()):
        assert least_writes <= len(sent) <= most_writes


def test_an_idle_rank_keeps_nothing_back():
    outbox = Outbox()
    for step in range(2):
        for stream in range(500):
            outbox.add(stream, Tokens([step]))
        assert len(outbox.take(everything=True)) == 500
