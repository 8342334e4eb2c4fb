"""How requests share a generator's places, pages and steps, counted in steps and rows of the real step loop."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.wire.engine_events import Admitted, Handoff, Offered
from quartet_server.wire.messages import Generation, Sampling
from tests.support.engine import Engine, generation, random_prompt, reference_answer
from tests.support.handoffs import listening, wait_for_end
from tests.support.scheduling import CHEAP_ROWS, Harness

SHORT = 9999


def add_choices(harness, claimant, ids, prompt_length, answer_length):
    for request_id in ids:
        harness.add(request_id, prompt_length, answer_length, token=ids[0], claimant=claimant)


def rows_by_claimant(chunks):
    rows = Counter()
    for sequence, chunk_rows in chunks:
        rows[sequence.claimant] += chunk_rows
    return rows


@pytest.mark.parametrize("pages", [10_000, 100], ids=["out of places", "out of pages"])
def test_a_short_request_behind_128_choices_has_its_token_from_the_next_step_which_is_small(pages):
    harness = Harness(pages, 16)
    add_choices(harness, "heavy", range(128), 8, 100)
    for _ in range(20):
        harness.step()
    harness.add(SHORT, 8, 100, claimant="short")
    assert rows_by_claimant(harness.step()) == {"heavy": 8, "short": 8}
    assert harness.has_begun(SHORT)
    assert harness.generator.stats.paused == 1


def test_a_word_behind_a_long_prompt_has_its_token_from_the_next_step_which_is_small():
    harness = Harness(1000, 16)
    harness.add(0, 1800, 1, claimant="heavy")
    assert rows_by_claimant(harness.step()) == {"heavy": 64}
    harness.add(SHORT, 1, 1, claimant="short")
    assert rows_by_claimant(harness.step()) == {"heavy": CHEAP_ROWS, "short": 1}
    assert SHORT in harness.finished
    assert rows_by_claimant(harness.step()) == {"heavy": 64}


def test_requests_with_many_choices_come_to_equal_places_and_stay_there():
    harness = Harness(10_000, 16, max_running=12)
    for number, claimant in enumerate("abc"):
        add_choices(harness, claimant, range(20 * number, 20 * number + 20), 4, 500)
        for _ in range(5):
            harness.step()
    paused = harness.generator.stats.paused
    for _ in range(20):
        assert rows_by_claimant(harness.step()) == {"a": 4, "b": 4, "c": 4}
    assert harness.generator.stats.paused == paused == 6 + 4


def test_nobody_is_displaced_for_a_request_that_would_still_not_fit():
    harness = Harness(100, 1, admission="worstCase")
    harness.add(0, 10, 50)
    add_choices(harness, "many", range(1, 5), 1, 9)
    harness.step()
    harness.add(5, 80, 10)
    assert harness.admit() == []
    assert harness.generator.stats.paused == 0


def test_a_short_request_passes_a_long_one_that_waits_for_pages():
    harness = Harness(100, 1, admission="worstCase")
    harness.add(0, 10, 50)
    harness.add(1, 80, 10)
    assert harness.admit() == [0]
    harness.add(2, 2, 2)
    assert harness.admit() == [2]


any_heavy_request = st.tuples(st.integers(1, 6), st.integers(1, 120), st.integers(1, 25))


@settings(max_examples=20)
@given(
    requests=st.lists(any_heavy_request, min_size=1, max_size=3),
    short_lengths=st.tuples(st.integers(1, 12), st.integers(1, 3)),
    page_size=st.sampled_from([1, 8]),
    pool_tokens=st.sampled_from([160, 2000]),
    step_tokens=st.integers(4, 40),
    max_running=st.integers(1, 8),
    average_length=st.sampled_from([1, 2048]),
)
def test_heavy_requests_finish_although_short_ones_never_stop_coming(
    requests, short_lengths, page_size, pool_tokens, step_tokens, max_running, average_length
):
    """Each heavy request is some choices, a prompt's length and an answer's. Six short ones are always open."""
    harness = Harness(pool_tokens // page_size, page_size, step_tokens, max_running=max_running, segment_tokens=16)
    harness.scheduler.answer_lengths.average = average_length
    ids = count()
    heavy = set()
    for number, (choices, prompt_length, answer_length) in enumerate(requests):
        choice_ids = [next(ids) for _ in range(choices)]
        add_choices(harness, f"heavy {number}", choice_ids, prompt_length, answer_length)
        heavy.update(choice_ids)
    short = set()
    for _ in range(3000):
        short -= harness.finished
        while len(short) < 6:
            request_id = next(ids)
            harness.add(request_id, *short_lengths)
            short.add(request_id)
        harness.admit()
        running = list(harness.scheduler.running.values())
        decoding = {sequence.claimant for sequence in running if sequence.pending == 1}

        chunks = harness.step()

        assert len(running) <= max_running
        still_running = {sequence.claimant for sequence in running if sequence.id in harness.scheduler.running}
        assert decoding & still_running <= set(rows_by_claimant(chunks)), "A request's streams all stood still."
        if heavy <= harness.finished:
            break
    assert heavy <= harness.finished


@settings(max_examples=30)
@given(
    requests=st.lists(any_heavy_request, min_size=1, max_size=3),
    steps_before=st.integers(0, 30),
    prompt_length=st.integers(1, 8),
    max_running=st.integers(4, 12),
)
def test_whatever_runs_a_short_request_has_its_token_within_two_steps(
    requests, steps_before, prompt_length, max_running
):
    """There are more places than requests. It may take the second step if other prompts are about to end."""
    harness = Harness(10_000, 8, max_running=max_running)
    for number, (choices, *lengths) in enumerate(requests):
        add_choices(harness, f"heavy {number}", range(10 * number, 10 * number + choices), *lengths)
    for _ in range(steps_before):
        harness.step()
    harness.add(SHORT, prompt_length, 2)
    harness.step()
    harness.step()
    assert harness.has_begun(SHORT)


def test_displaced_choices_give_the_answers_that_they_give_alone(reference, decoder):
    choices = [generation(random_prompt(40), 12, Sampling(seed=seed, temperature=1.5)) for seed in range(6)]
    crowded = Engine(decoder, max_running=4)
    for request_id, choice in enumerate(choices):
        crowded.start(request_id, choice, claimant="heavy")
    crowded.run(steps=5)
    prompts = {request_id: random_prompt(request_id) for request_id in (7, 8)}
    for request_id, prompt in prompts.items():
        crowded.start(request_id, generation(prompt))
    crowded.run()

    assert crowded.generator.stats.paused == 2
    for request_id, prompt in prompts.items():
        assert crowded.answer(request_id) == reference_answer(reference, prompt)
    for request_id, choice in enumerate(choices):
        alone = Engine(decoder)
        alone.start(0, choice)
        alone.run()
        assert crowded.answer(request_id) == alone.answer(0)


def test_a_prefill_pod_makes_room_without_its_decode_pods_noticing(reference, decoder):
    requests = [generation(random_prompt(length)) for length in (200, 201, 202, 3)]
    prefill = Engine(decoder, max_running=3)
    for request_id, request in enumerate(requests[:3]):
        prefill.start(request_id, request, Handoff.SEND, claimant="heavy", takes_offer=True)
    prefill.step()
    prefill.start(3, requests[3], Handoff.SEND, takes_offer=True)
    prefill.step()
    assert [bool(prefill.answer(request_id)) for request_id in range(4)] == [False, False, False, True]

    decode = Engine(decoder)
    with listening(prefill) as pod:
        for request_id in (3, 0, 1, 2):  # a prompt keeps its place until its KV has been taken
            prefill.run()
            admitted, offer, first_token = prefill.events[request_id]
            assert isinstance(admitted, Admitted)
            decode.start(request_id, requests[request_id], Handoff.RECEIVE, [Offered(pod, offer), first_token])
            wait_for_end(decode, request_id)
            prefill.cancel(request_id)
    decode.run()
    for request_id, request in enumerate(requests):
        assert decode.answer(request_id) == reference_answer(reference, request.prompt)


def test_many_choices_take_short_steps_while_another_requests_first_token_is_on_its_way():
    harness = Harness(1000, 1)
    for request_id in range(20):
        harness.add(request_id, 1, 20, claimant="many")
    harness.step()
    assert len(harness.step()) == 20
    harness.generator.start(99, Generation("m", "f", [5] * 10, 5), Handoff.RECEIVE)
    harness.generator.admit()
    harness._unanswered_events.clear()
    assert len(harness.step()) == CHEAP_ROWS
    harness.generator.cancel(99)
    assert len(harness.step()) == 20
