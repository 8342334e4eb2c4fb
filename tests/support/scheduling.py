"""The real `Generator` and its scheduler, over a model that computes nothing."""

from types import MappingProxyType, SimpleNamespace

import torch
from msgspec.structs import replace

from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import SampledTokens
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.kvcache.spec import CacheShape, KvSpec
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.kernels.backend import KvShape
from quartet_server.wire.claim import UNNAMED
from quartet_server.wire.engine_events import Admitted, Handoff
from quartet_server.wire.messages import Failure, Generation, MediaRef, Paused, Tokens

UNLIMITED = 1 << 30
CHEAP_ROWS = 4
VOCABULARY = 10_000
PLAIN = CacheShape.of(KvShape(1, 1, 1))


class NoHandoffs(frozenset):
    outgoing = MappingProxyType({})
    problem = None


class FakeModelRunner:
    """Has the sizes of a decoder and its pool, and no memory behind them."""

    host_pages = 0
    can_warm_up = False
    tp_group = SimpleNamespace(size=1)
    connector = NoHandoffs()

    def __init__(self, pages, page_size, step_tokens, cross_attention_tokens, cache_shape):
        self.kv_spec = KvSpec(cache_shape, torch.float32, page_size, 1, step_tokens)
        self.adapters = {}
        self.pages = pages
        self.page_size = page_size
        self.decoder = SimpleNamespace(
            backend=SimpleNamespace(
                step_tokens=step_tokens,
                mixed_prefill_tokens=UNLIMITED,
                memory_bound_rows=CHEAP_ROWS,
                asynchronous=False,
            ),
            step_tokens=step_tokens,
            context=UNLIMITED,
            short_context=None,
            vocabulary=VOCABULARY,
            media_width=1,
            cross_attention_tokens=cross_attention_tokens,
        )

    def forward(self, step):
        return step.keep  # the sampler needs only a row for each sequence

    def copy(self, pages, copies):
        pass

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

    def __init__(
        self, pages, page_size, step_tokens=64, cross_attention_tokens=0, max_running=64, cache_shape=PLAIN, **options
    ):
        model = FakeModelRunner(pages, page_size, step_tokens, cross_attention_tokens, cache_shape)
        config = SchedulerConfig(max_running, pages, **options)
        self.generator = Generator(model, config, ZeroSampler(), self._emit, ModelHistory())
        self.scheduler = self.generator._scheduler
        self.finished = set()
        self.admitted_before_any_token = []
        self._media = [MediaRef("audio", cross_attention_tokens)] if cross_attention_tokens else []
        self._embedding = pack_embedding(torch.zeros(cross_attention_tokens, 1))
        self._requests = {}
        self._claims = {}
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

    def add(self, request_id, prompt_length, answer_length, token=None, claimant="", caller=UNNAMED):
        """Starts a request whose prompt repeats one token. By default no other request has that token."""
        prompt = [request_id if token is None else token] * prompt_length
        self._requests[request_id] = Generation("m", "f", prompt, answer_length, media=self._media)
        self._answers[request_id] = []
        self._claims[request_id] = {"claimant": claimant, "caller": caller}
        self.generator.start(request_id, self._requests[request_id], Handoff.NONE, **self._claims[request_id])

    def has_begun(self, request_id):
        return bool(self._answers[request_id])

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
                self.generator.start(request_id, resumed, Handoff.NONE, **self._claims[request_id])
            else:
                answer += event.ids
                if event.finish:
                    assert len(answer) == self._requests[request_id].max_tokens
                    self.finished.add(request_id)
