"""How callers share a generator's places, pages and steps, counted in the real step loop."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.wire.claim import Caller
from tests.support.scheduling import Harness

FLOOD, OTHER, URGENT = Caller("flood"), Caller("other"), Caller("urgent", priority=1)


def send(harness, caller, ids, prompt_length=8, answer_length=400):
    for request_id in ids:
        harness.add(request_id, prompt_length, answer_length, caller=caller)


def rows_by_caller(harness, steps=1):
    rows = Counter()
    for _ in range(steps):
        for sequence, count in harness.step():
            rows[sequence.caller] += count
    return rows


@pytest.mark.parametrize("pages", [10_000, 300], ids=["out of places", "out of pages"])
def test_a_request_behind_another_callers_500_has_its_token_from_the_next_step_which_is_small(pages):
    harness = Harness(pages, 16)
    send(harness, FLOOD, range(500), answer_length=100)
    rows_by_caller(harness, 30)
    send(harness, OTHER, [999])
    rows = rows_by_caller(harness)
    assert harness.has_begun(999)
    assert rows[FLOOD] <= rows[OTHER]


def test_callers_get_equally_many_tokens_however_many_requests_they_send_and_no_place_is_taken_back():
    harness = Harness(10_000, 16, max_running=12)
    send(harness, FLOOD, range(100))
    rows_by_caller(harness, 5)
    send(harness, OTHER, range(100, 108))
    rows_by_caller(harness, 5)
    assert rows_by_caller(harness, 50) == {FLOOD: 300, OTHER: 300}
    assert harness.generator.stats.paused == 6


def test_a_caller_with_long_requests_gets_fewer_places():
    harness = Harness(100, 16, max_running=40, segment_tokens=16)
    send(harness, FLOOD, range(20), prompt_length=200, answer_length=10)
    send(harness, OTHER, range(100, 200), answer_length=10)
    harness.admit()
    places = Counter(sequence.caller for sequence in harness.scheduler.running.values())
    assert 2 <= places[FLOOD] <= 4
    assert places[OTHER] >= 16


def test_many_short_prompts_do_not_keep_another_callers_long_one_from_its_half_of_the_steps():
    harness = Harness(10_000, 16)
    send(harness, FLOOD, [0], prompt_length=3000)
    send(harness, FLOOD, range(1, 30), prompt_length=1000)
    send(harness, OTHER, [999], prompt_length=2000)
    assert rows_by_caller(harness, 10) == {FLOOD: 160 + 240, OTHER: 240}


def test_a_higher_priority_takes_all_places_but_one_and_gives_none_back():
    harness = Harness(10_000, 16, max_running=8)
    send(harness, FLOOD, range(20))
    rows_by_caller(harness, 5)
    send(harness, URGENT, range(100, 120))
    rows_by_caller(harness, 5)
    assert rows_by_caller(harness, 10) == {FLOOD: 10, URGENT: 70}
    assert harness.generator.stats.paused == 7


@settings(max_examples=60)
@given(
    st.integers(8, 40),
    st.integers(1, 6),
    st.lists(
        st.tuples(st.sampled_from([FLOOD, OTHER, URGENT]), st.integers(0, 3), st.integers(1, 60), st.integers(1, 40)),
        min_size=1,
        max_size=25,
    ),
)
def test_every_request_of_every_caller_finishes_and_gives_its_pages_back(pages, places, requests):
    harness = Harness(pages, 16, step_tokens=16, max_running=places)
    for request_id, (caller, pause, prompt_length, answer_length) in enumerate(requests):
        rows_by_caller(harness, pause)
        harness.add(request_id, prompt_length, answer_length, claimant=f"{caller} {request_id // 3}", caller=caller)
    for _ in range(2 * sum(prompt + answer for *_, prompt, answer in requests)):
        if len(harness.finished) < len(requests):
            harness.step()
    assert len(harness.finished) == len(requests)
    assert harness.scheduler.allocator.used == 0


def test_a_lower_prioritys_first_token_does_not_hold_a_higher_one_back():
    harness = Harness(10_000, 16)
    send(harness, FLOOD, [0], prompt_length=5)
    harness.admit()
    send(harness, URGENT, [1], prompt_length=2000)
    assert rows_by_caller(harness) == {FLOOD: 5, URGENT: 59}


def test_streams_that_are_held_back_for_another_callers_first_tokens_take_turns():
    harness = Harness(10_000, 16)
    send(harness, FLOOD, range(20))
    rows_by_caller(harness, 10)
    served = set()
    for request_id in range(100, 104):
        send(harness, OTHER, [request_id], answer_length=1)
        served |= {sequence.id for sequence, _ in harness.step()}
    assert served >= set(range(20))
