from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from quartet_server.engine.generation.scheduler import Scheduler, SchedulerConfig
from quartet_server.engine.generation.sequence import Sequence
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Generation


class Simulation:
    """An engine whose model always says 0, and a gateway that sends again what was paused."""

    def __init__(self, pages, page_size, step_tokens=64, cross_attention_tokens=0, max_running=64, **policy):
        storage = SimpleNamespace(pages=pages, host_pages=0, page_size=page_size)
        self.scheduler = Scheduler(
            storage, SchedulerConfig(max_running, pages, **policy), step_tokens, cross_attention_tokens
        )
        self.ends, self.finished, self.admitted, self.paused = {}, set(), [], 0

    def add(self, number, prompt, answer, max_tokens=None, word=None):
        generation = Generation("m", "f", [number if word is None else word] * prompt, max_tokens or answer)
        self.ends[number] = prompt + answer
        self.scheduler.add(Sequence(number, generation, Handoff.NONE, prompt + generation.max_tokens))

    def step(self):
        scheduler = self.scheduler
        self.admitted += [sequence.id for sequence in scheduler.admit() if not sequence.produced]
        for sequence in scheduler.make_room():
            self._again(sequence)
        chunks = scheduler.plan()
        for sequence, rows in chunks:
            sequence.computed += rows
            scheduler.publish(sequence)
        for sequence in [sequence for sequence, _ in chunks if not sequence.pending]:
            sequence.tokens.append(0)
            if len(sequence.tokens) == self.ends[sequence.id]:
                scheduler.remove(sequence.id)
                scheduler.lengths.observe(sequence.produced)
                self.finished.add(sequence.id)
            elif len(sequence.tokens) >= sequence.segment_end and not scheduler.renew(sequence):
                scheduler.remove(sequence.id)
                self._again(sequence)
        return chunks

    def _again(self, old):
        self.paused += 1
        generation = replace(old.generation, generated=old.tokens[old.prompt_length :])
        self.scheduler.add(Sequence(old.id, generation, Handoff.NONE, old.max_length))


@given(
    requests=st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 150), st.none() | st.integers(0, 30), st.integers(0, 2)),
        min_size=1,
        max_size=20,
    ),
    page_size=st.sampled_from([1, 8, 256]),
    step_tokens=st.integers(1, 40),
    max_running=st.integers(1, 8),
    cross_attention_tokens=st.sampled_from([0, 11]),
    segment_tokens=st.sampled_from([1, 16, 2048]),
    average=st.sampled_from([1, 2048]),
)
def test_every_request_finishes_whatever_the_forecast(requests, page_size, step_tokens, average, **options):
    run = Simulation(240 // page_size + 2, page_size, step_tokens, **options)
    scheduler, cancelled, turn = run.scheduler, set(), 0
    scheduler.lengths.average = average
    while len(run.finished | cancelled) < len(requests):
        if turn < len(requests):
            run.add(turn, *requests[turn][:2], word=requests[turn][3])
        for number, (_, _, patience, _) in enumerate(requests):
            if patience is not None and turn == number + patience:
                scheduler.remove(number)
                cancelled.add(number)
        streams = {s for s in scheduler.running.values() if s.pending == 1}
        chunks = run.step()
        running = scheduler.running.values()
        assert len(running) <= options["max_running"]
        assert streams & set(running) <= {s for s, _ in chunks}
        assert sum(rows for s, rows in chunks if rows > 1) <= step_tokens
        assert all(len(s.pages) * page_size >= s.computed + options["cross_attention_tokens"] for s in running)
        written = [page for s in running for page in s.pages[s.cached // page_size :]]
        assert len(written) == len(set(written))
        turn += 1
        assert turn < 20_000
    first_time = list(dict.fromkeys(run.admitted))
    assert first_time == sorted(first_time)
    assert scheduler.allocator.used == 0


def test_a_long_prompt_is_cut_while_a_stream_goes_on():
    run = Simulation(100, 16, step_tokens=32)
    run.add(0, 1, 50)
    run.add(1, 70, 5)
    steps = [[(s.id, rows) for s, rows in run.step()] for _ in range(4)]
    assert steps == [[(0, 1), (1, 31)], [(0, 1), (1, 31)], [(0, 1), (1, 8)], [(0, 1), (1, 1)]]


def test_a_wrong_forecast_pauses_the_youngest_and_it_goes_before_new_requests():
    run = Simulation(40, 8)
    run.scheduler.lengths.average = 1
    run.add(0, 8, 300)
    for _ in range(10):
        run.step()
    run.add(1, 8, 300)
    while not run.paused:
        run.step()
    assert list(run.scheduler.running) == [0]
    run.add(2, 8, 2)
    while 0 not in run.finished:
        assert list(run.scheduler.running) == [0]
        run.step()
    assert [sequence.id for sequence in run.scheduler.admit()] == [1, 2]


@pytest.mark.parametrize(("prompt", "admitted"), [(8400, 2), (8500, 1)])
def test_from_85_percent_on_the_worst_case_counts(prompt, admitted):
    run = Simulation(10_000, 1)
    run.scheduler.lengths.average = 1
    run.add(0, prompt, 1000)
    run.add(1, 10, 1000)
    assert len(run.scheduler.admit()) == admitted


def test_a_segment_bounds_the_worst_case():
    run = Simulation(1000, 1, admission="worstCase", segment_tokens=90)
    for number in range(20):
        run.add(number, 10, 900)
    assert len(run.scheduler.admit()) == 10


def test_requests_that_share_a_prefix_are_charged_for_it_once():
    run = Simulation(100, 8, step_tokens=1000)
    run.add(0, 601, 8, word=7)
    run.step()
    for number in range(1, 8):
        run.add(number, 601, 8, word=7)
    assert len(run.scheduler.admit()) == 7
