"""The scheduler, as the real `Generator` steps it, over a model that computes nothing."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import SampledTokens
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import Failure, Generation, MediaRef, Paused, Tokens

UNLIMITED = 1 << 30


class FakeModelRunner:
    """Has the sizes of a decoder and its pool, and no memory behind them."""

    host_pages = 0
    tp_group = SimpleNamespace(size=1)
    kv_spec = SimpleNamespace(token_bytes=1)

    def __init__(self, pages, page_size, step_tokens, cross_attention_tokens):
        self.pages = pages
        self.page_size = page_size
        self.decoder = SimpleNamespace(
            backend=SimpleNamespace(step_tokens=step_tokens, mixed_prefill_tokens=UNLIMITED, asynchronous=False),
            context=UNLIMITED,
            vocabulary=100,
            media_width=1,
            cross_attention_tokens=cross_attention_tokens,
        )

    def forward(self, step):
        return step.keep  # the sampler needs only a row for each sequence

    def store_cross_attention_kv(self, embedding, batch):
        pass


class ZeroSampler:
    """Always samples token 0, which ends no answer."""

    def prepare(self, sequence):
        pass

    def sample(self, sequences, outputs):
        return SampledTokens(lambda: [Tokens([0]) for _ in sequences])

    def accept(self, sequence, token):
        return False


class Harness:
    """A generator, and a gateway that feeds it audio and sends again what was paused."""

    def __init__(self, pages, page_size, step_tokens=64, cross_attention_tokens=0, max_running=64, **options):
        model = FakeModelRunner(pages, page_size, step_tokens, cross_attention_tokens)
        config = SchedulerConfig(max_running, pages, **options)
        self.generator = Generator(model, config, ZeroSampler(), self._emit, ModelHistory())
        self.scheduler = self.generator._scheduler
        self.finished = set()
        self.admitted_before_any_token = []
        self._media = [MediaRef("audio", cross_attention_tokens)] if cross_attention_tokens else []
        self._embedding = pack_embedding(torch.zeros(cross_attention_tokens, 1))
        self._requests = {}
        self._answers = {}
        self._unanswered_events = []
        self._last_plan = []
        self._record_plans()

    def _record_plans(self):
        plan = self.scheduler.plan

        def recording_plan(*limits):
            self._last_plan = plan(*limits)
            return self._last_plan

        self.scheduler.plan = recording_plan

    def _emit(self, request_id, event):
        self._unanswered_events.append((request_id, event))

    def add(self, request_id, prompt_length, answer_length, token=None):
        """Starts a request whose prompt repeats one token. By default no other request has that token."""
        prompt = [request_id if token is None else token] * prompt_length
        self._requests[request_id] = Generation("m", "f", prompt, answer_length, media=self._media)
        self._answers[request_id] = []
        self.generator.start(request_id, self._requests[request_id], Handoff.NONE)

    def admit(self):
        """Returns the ids of the requests that were admitted."""
        self.generator.admit()
        admitted = [request_id for request_id, event in self._unanswered_events if isinstance(event, Admitted)]
        self._answer_events()
        return admitted

    def step(self):
        """Does what the rank's loop does in a turn, and returns the step's chunks."""
        self.admit()
        self.generator.step()
        self._answer_events()
        return self._last_plan

    def _answer_events(self):
        while self._unanswered_events:
            request_id, event = self._unanswered_events.pop(0)
            assert not isinstance(event, Failure)
            answer = self._answers[request_id]
            if isinstance(event, Admitted):
                if not answer:
                    self.admitted_before_any_token.append(request_id)
                if event.wanted:
                    self.generator.feed(request_id, self._embedding)
            elif isinstance(event, Paused):
                resumed = replace(self._requests[request_id], generated=list(answer), paused=True)
                self.generator.start(request_id, resumed, Handoff.NONE)
            else:
                answer += event.ids
                if event.finish:
                    assert len(answer) == self._requests[request_id].max_tokens
                    self.finished.add(request_id)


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

    first_admissions = list(dict.fromkeys(harness.admitted_before_any_token))
    assert first_admissions == sorted(first_admissions)
    assert scheduler.allocator.used == 0


def test_a_long_prompt_is_cut_while_a_stream_goes_on():
    harness = Harness(100, 16, step_tokens=32)
    harness.add(0, 1, 50)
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
