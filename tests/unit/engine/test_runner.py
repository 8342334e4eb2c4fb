"""All four runners keep what the `Runner` protocol promises the rank's loop."""

import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs
from quartet_server.engine.encoder_runner import EncoderRunner
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.pooling_runner import PoolingRunner
from quartet_server.engine.vocoder_runner import VocoderRunner
from quartet_server.kernels.backend import KvShape
from quartet_server.media.preparation import Cost, Preparation
from quartet_server.wire.engine_events import Handoff
from quartet_server.wire.messages import Embedding, Encode, Failure, Paused, Read, Score, Scores, Tokens
from quartet_server.wire.rank_messages import StartEncode, StartGeneration, StartScore, StartVoicing
from tests.support.engine import generation, torch_backend


class AnyPart:
    """Stands in for an encoder, a scorer, a vocoder and a decoder. Each pass raises `error`, while that is set."""

    backend = torch_backend(page_size=4)
    cache_shape = CacheShape.of(KvShape(1, 1, 2))
    short_context = None
    constrains = False
    step_tokens = backend.step_tokens
    context = 16
    vocabulary = 8
    pad_token = 0
    weight_bytes = 0
    cross_attention_tokens = 0
    replayable = False
    error = None

    def _outputs(self, count):
        if self.error:
            raise self.error
        return torch.zeros(count, self.vocabulary)

    def plan(self, request, most_bytes, keep_going):
        return Preparation(Cost(0, small=True), lambda _: EncoderInputs([EmbeddingTiles([{}], 1)]))

    def encode(self, tiles):
        return list(self._outputs(len(tiles))[:, None])

    def score(self, ids, types, mask, route, prompt_tokens):
        return list(self._outputs(len(ids)))

    def read(self, request):
        return self._outputs(1)[0]

    def forward(self, step, pool):
        return self._outputs(len(step.keep))

    def constrain(self, tokens, logits, options):
        pass


def make_generator(part, emit):
    model = ModelRunner(TensorParallelGroup(), "m", part, torch.float32, pages=16)
    return Generator(model, SchedulerConfig(8, 0), TokenSampler(part, set()), emit, ModelHistory())


KINDS = {
    "generator": SimpleNamespace(
        make=make_generator,
        command=lambda request_id: StartGeneration(request_id, generation([1], 1), Handoff.NONE),
        result=Tokens,
    ),
    "encoder": SimpleNamespace(
        make=lambda part, emit: EncoderRunner(part, 8, lambda: None, emit),
        command=lambda request_id: StartEncode(request_id, Encode("m", "f", "image", b""), "key"),
        result=Embedding,
    ),
    "pooling": SimpleNamespace(
        make=lambda part, emit: PoolingRunner(part, 8, emit),
        command=lambda request_id: StartScore(request_id, Score("m", "f", [[1]], [[0]])),
        result=Scores,
    ),
    "vocoder": SimpleNamespace(
        make=VocoderRunner,
        command=lambda request_id: StartVoicing(request_id, "m", Read("m", "f", "Hi.", "voice")),
        result=Tokens,
    ),
}


class Harness:
    """Drives a runner through the protocol alone, as the rank's loop does."""

    def __init__(self, kind):
        self.kind = KINDS[kind]
        self.part = AnyPart()
        self.events = defaultdict(list)
        self.runner = self.kind.make(self.part, lambda request_id, event: self.events[request_id].append(event))

    def submit(self, *request_ids):
        for request_id in request_ids:
            self.runner.submit(self.kind.command(request_id))

    def step(self):
        deadline = time.monotonic() + 30
        while self.runner.busy_seconds() > 0:  # its own threads still have work
            assert time.monotonic() < deadline
            time.sleep(0.001)
        self.runner.admit()
        return self.runner.step()

    def finish(self):
        """Steps until idle. The loop's first remedies for running out of memory are left out."""
        for _ in range(20):
            try:
                if not self.step():
                    return
            except StepOutOfMemoryError:
                self.runner.shrink()
        pytest.fail("The runner never became idle.")

    def outcomes(self, request_id):
        return [event for event in self.events[request_id] if isinstance(event, self.kind.result | Failure)]

    def succeeded(self, request_id):
        return [type(event) for event in self.outcomes(request_id)] == [self.kind.result]


@pytest.fixture(params=KINDS)
def harness(request):
    return Harness(request.param)


def test_an_idle_runner_does_nothing_and_ignores_unknown_requests(harness):
    harness.runner.feed(1, Paused())
    harness.runner.cancel(1)
    assert not harness.step()
    assert not harness.runner.shrink()
    assert harness.runner.stats.steps == 0
    assert not harness.events


def test_each_request_gets_one_result_and_steps_are_counted(harness):
    harness.submit(1, 2)
    steps = 0
    while harness.step():
        steps += 1
    assert harness.succeeded(1)
    assert harness.succeeded(2)
    assert harness.runner.stats.steps == steps


def test_a_cancelled_request_gets_no_result_and_may_be_cancelled_again(harness):
    harness.submit(1, 2)
    harness.runner.cancel(1)
    harness.finish()
    harness.runner.cancel(1)
    harness.runner.cancel(2)
    assert harness.outcomes(1) == []
    assert harness.succeeded(2)


@pytest.mark.parametrize(("error", "status"), [(IndexError(), 500), (torch.OutOfMemoryError(), 503)])
def test_passes_that_keep_failing_fail_each_request_once_and_the_runner_goes_on(harness, error, status):
    harness.part.error = error
    harness.submit(1, 2)
    harness.finish()
    harness.part.error = None
    harness.submit(3)
    harness.finish()
    assert [failure.status for failure in harness.outcomes(1)] == [status]
    assert [failure.status for failure in harness.outcomes(2)] == [status]
    assert harness.succeeded(3)


@pytest.mark.parametrize("kind", ["generator", "encoder", "pooling"])
def test_a_batch_that_runs_out_of_memory_is_kept_and_then_runs_in_halves(kind):
    harness = Harness(kind)
    harness.submit(1, 2)
    harness.part.error = torch.OutOfMemoryError()
    with pytest.raises(StepOutOfMemoryError):
        harness.step()
    assert harness.runner.shrink()
    harness.part.error = None
    harness.finish()
    assert harness.succeeded(1)
    assert harness.succeeded(2)
    assert harness.runner.stats.steps == 2


def test_a_vocoders_pass_is_never_tried_again():
    harness = Harness("vocoder")
    harness.submit(1)
    harness.part.error = torch.OutOfMemoryError()
    assert harness.step()
    assert [failure.code for failure in harness.outcomes(1)] == ["out_of_memory"]


def test_only_a_generator_has_short_steps_and_only_an_encoder_takes_commands_on_the_listener():
    runners = {kind: Harness(kind).runner for kind in KINDS}
    assert [kind for kind, runner in runners.items() if runner.has_short_steps] == ["generator"]
    assert [kind for kind, runner in runners.items() if runner.takes_commands_on_listener] == ["encoder"]
