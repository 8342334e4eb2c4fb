"""The scheduler, as the real `Generator` steps it, over a model that computes nothing."""

from itertools import combinations
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.engine.kvcache.spec import CacheShape, KvKind, KvSpec
from quartet_server.kernels.backend import KvShape
from tests.support.scheduling import Harness


class Request(NamedTuple):
    prompt_length: int
    answer_length: int
    patience: int | None
    """After how many steps its client hangs up."""
    token: int
    """What its prompt is made of. Requests with the same token share a prefix."""


any_request = st.builds(
    Request, st.integers(1, 60), st.integers(1, 150), st.none() | st.integers(0, 30), st.integers(0, 2)
)


@given(
    requests=st.lists(any_request, min_size=1, max_size=20),
    page_size=st.sampled_from([1, 8, 256]),
    step_tokens=st.integers(1, 40),
    max_running=st.integers(1, 8),
    cross_attention_tokens=st.sampled_from([0, 11]),
    segment_tokens=st.sampled_from([1, 16, 2048]),
    average_length=st.sampled_from([1, 2048]),
)
def test_every_request_finishes_whatever_the_forecast(
    requests, page_size, step_tokens, max_running, cross_attention_tokens, segment_tokens, average_length
):
    """One request arrives before each step, in a pool that holds little more than the longest of them."""
    pages = 240 // page_size + 2
    harness = Harness(pages, page_size, step_tokens, cross_attention_tokens, max_running, segment_tokens=segment_tokens)
    scheduler = harness.scheduler
    scheduler.answer_lengths.average = average_length
    cancelled = set()
    turn = 0
    while len(harness.finished | cancelled) < len(requests):
        if turn < len(requests):
            arrival = requests[turn]
            harness.add(turn, arrival.prompt_length, arrival.answer_length, arrival.token)
        for request_id, request in enumerate(requests):
            if request.patience is not None and turn == request_id + request.patience:
                harness.generator.cancel(request_id)
                cancelled.add(request_id)
        decoding = {sequence for sequence in scheduler.running.values() if sequence.pending == 1}

        chunks = harness.step()

        running = scheduler.running.values()
        assert len(running) <= max_running
        assert decoding & set(running) <= {sequence for sequence, _ in chunks}, "A stream had no row in the step."
        assert sum(rows for _, rows in chunks if rows > 1) <= step_tokens
        for sequence in running:
            assert len(sequence.pages) * page_size >= sequence.computed + cross_attention_tokens
        written_pages = [page for sequence in running for page in sequence.pages[sequence.cached // page_size :]]
        assert len(written_pages) == len(set(written_pages)), "Two sequences write to one page."
        turn += 1
        assert turn < 20_000

    sizes = [request.prompt_length + min(request.answer_length, segment_tokens) for request in requests]
    for earlier, later in combinations(dict.fromkeys(harness.admitted_before_any_token), 2):
        assert earlier < later or sizes[earlier] < sizes[later], "A request passed one that is no longer."
    assert scheduler.allocator.used == 0


def test_a_long_prompt_is_cut_while_a_stream_goes_on():
    harness = Harness(100, 16, step_tokens=32)
    harness.add(0, 1, 50)
    harness.step()
    harness.add(1, 70, 5)
    steps = [[(sequence.id, rows) for sequence, rows in harness.step()] for _ in range(4)]
    assert steps == [[(0, 1), (1, 31)], [(0, 1), (1, 31)], [(0, 1), (1, 8)], [(0, 1), (1, 1)]]


def test_a_wrong_forecast_pauses_the_youngest_and_it_goes_before_new_requests():
    harness = Harness(40, 8)
    harness.scheduler.answer_lengths.average = 1
    harness.add(0, 8, 300)
    for _ in range(10):
        harness.step()
    harness.add(1, 8, 300)
    while not harness.generator.stats.paused:
        harness.step()
    assert list(harness.scheduler.running) == [0]
    harness.add(2, 8, 2)
    while 0 not in harness.finished:
        assert list(harness.scheduler.running) == [0]
        harness.step()
    assert harness.admit() == [1, 2]


@pytest.mark.parametrize(("prompt_length", "admitted"), [(8400, 2), (8500, 1)])
def test_from_85_percent_on_the_worst_case_counts(prompt_length, admitted):
    harness = Harness(10_000, 1)
    harness.scheduler.answer_lengths.average = 1
    harness.add(0, prompt_length, 1000)
    harness.add(1, 10, 1000)
    assert len(harness.admit()) == admitted


def test_a_segment_bounds_the_worst_case():
    harness = Harness(1000, 1, admission="worstCase", segment_tokens=90)
    for request_id in range(20):
        harness.add(request_id, 10, 900)
    assert len(harness.admit()) == 10


def test_requests_that_share_a_prefix_are_charged_for_it_once():
    harness = Harness(100, 8, step_tokens=1000)
    harness.add(0, 601, 8, token=7)
    harness.step()
    for request_id in range(1, 8):
        harness.add(request_id, 601, 8, token=7)
    assert len(harness.admit()) == 7


_FULL = KvKind(KvShape(1, 1, 2))
_WINDOWED = KvKind(KvShape(3, 1, 2), window=9)
BOUNDED_CACHES = [
    CacheShape((_FULL, _WINDOWED)),
    CacheShape((_WINDOWED,)),
    CacheShape((_FULL,), state_size=70),
    CacheShape((), state_size=5),
    CacheShape((_FULL, _WINDOWED), state_size=70),
]


@settings(max_examples=25)
@given(
    cache_shape=st.sampled_from(BOUNDED_CACHES),
    requests=st.lists(st.tuples(st.integers(1, 130), st.integers(1, 30), st.integers(0, 1)), min_size=1, max_size=6),
    spare_pages=st.integers(0, 80),
)
def test_no_page_that_a_sequence_overwrites_is_ever_anothers_and_all_finish(cache_shape, requests, spare_pages):
    layout = KvSpec(cache_shape, torch.float32, 8, 1, step_tokens=16).layout
    harness = Harness(layout.pages(160 // 8) + spare_pages, 8, 16, cache_shape=cache_shape, segment_tokens=8)
    harness.generator.observe([1] * 30)  # so that the forecast is too low
    allocator = harness.scheduler.allocator
    for request_id, (prompt_length, answer_length, token) in enumerate(requests):
        harness.add(request_id, prompt_length, answer_length, token)
    for _ in range(5000):
        if len(harness.finished) == len(requests):
            break
        harness.step()
        running = harness.scheduler.running.values()
        private = [page for sequence in running for page in sequence.private_pages]
        shared = {page for sequence in running for page in sequence.pages}
        assert len(set(private)) == len(private)
        assert set(private).isdisjoint(shared | allocator._digest_by_page.keys())
        assert allocator.used == len(private) + len(shared)
    assert len(harness.finished) == len(requests)
    assert allocator.used == 0
