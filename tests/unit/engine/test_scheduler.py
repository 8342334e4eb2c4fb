import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.events import Route
from quartet_server.engine.pages import PageAllocator
from quartet_server.engine.scheduler import Scheduler
from quartet_server.engine.sequence import Sequence
from quartet_server.wire.messages import Generation


def sequence(number, prompt, answer):
    return Sequence(number, Generation("m", "f", [0] * prompt, answer), Route.WHOLE, prompt + answer)


def advance(scheduler):
    """One step of an engine whose model always says 0."""
    chunks = scheduler.plan()
    for running, rows in chunks:
        running.computed += rows
        if not running.pending:
            running.tokens.append(0)
            if len(running.tokens) == running.max_length:
                scheduler.remove(running.id)
    return chunks


@given(st.lists(st.tuples(st.sampled_from(["reserve", "grow", "release"]), st.integers(0, 12)), max_size=80))
def test_no_page_is_ever_lost_or_given_out_twice(actions):
    allocator, reservations = PageAllocator(30), []
    for action, number in actions:
        if action == "reserve":
            fits = sum(r.limit for r in reservations) + number <= 30
            reservation = allocator.reserve(number)
            assert (reservation is not None) == fits
            reservations += [reservation] if fits else []
        elif reservations and action == "grow":
            chosen = reservations[number % len(reservations)]
            allocator.grow(chosen, min(number, chosen.limit))
        elif reservations:
            allocator.release(reservations[number % len(reservations)])  # often not for the first time
        held = [page for r in reservations for page in r.pages]
        assert len(held) == len(set(held))
    for reservation in reservations:
        allocator.release(reservation)
    allocator.grow(whole := allocator.reserve(30), 30)
    assert sorted(whole.pages) == list(range(30))


def test_a_reservation_cannot_outgrow_its_promise():
    allocator = PageAllocator(4)
    with pytest.raises(ValueError, match="2 were reserved"):
        allocator.grow(allocator.reserve(2), 3)


@given(
    requests=st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 20), st.none() | st.integers(0, 30)), min_size=1, max_size=25
    ),
    page_size=st.sampled_from([1, 8, 256]),
    step_tokens=st.integers(1, 40),
    max_running=st.integers(1, 8),
    memory_tokens=st.sampled_from([0, 11]),
)
def test_every_request_finishes_in_order_of_admission(requests, page_size, step_tokens, max_running, memory_tokens):
    scheduler = Scheduler(120 // page_size + 2, page_size, max_running, step_tokens, memory_tokens)
    sequences = [sequence(number, prompt, answer) for number, (prompt, answer, _) in enumerate(requests)]
    admitted, cancelled, turn = [], set(), 0
    while turn < len(sequences) or scheduler.waiting or scheduler.running:
        if turn < len(sequences):
            scheduler.add(sequences[turn])
        for number, (_, _, patience) in enumerate(requests):
            if patience is not None and turn == number + patience:
                scheduler.remove(number)
                cancelled.add(number)
        admitted += [s.id for s in scheduler.admit()]
        streams = {s.id for s in scheduler.running.values() if s.pending == 1}
        assert len(scheduler.running) <= max_running
        assert scheduler.running or not scheduler.waiting
        busy = bool(scheduler.running)
        chunks = advance(scheduler)
        assert bool(chunks) == busy
        assert streams <= {s.id for s, _ in chunks}
        assert sum(rows for s, rows in chunks if s.id not in streams) <= step_tokens
        for s in scheduler.running.values():
            assert not s.computed or len(s.reservation.pages) * page_size >= s.computed + memory_tokens
        pages = [page for s in scheduler.running.values() for page in s.reservation.pages]
        assert len(pages) == len(set(pages))
        turn += 1
    assert admitted == sorted(admitted)
    assert all(len(s.tokens) == s.max_length for s in sequences if s.id not in cancelled)
    assert scheduler.allocator.reserved == 0


def test_a_long_prompt_is_cut_while_a_stream_goes_on():
    scheduler = Scheduler(100, 16, 8, step_tokens=32)
    scheduler.add(sequence(0, 1, 50))
    scheduler.add(sequence(1, 70, 5))
    scheduler.admit()
    steps = [[(s.id, rows) for s, rows in advance(scheduler)] for _ in range(4)]
    assert steps == [[(0, 1), (1, 31)], [(0, 1), (1, 31)], [(0, 1), (1, 8)], [(0, 1), (1, 1)]]
