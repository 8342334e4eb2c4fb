"""A talker and its codec, stepped by hand so that requests join and leave at known steps."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn.modules.module import register_module_forward_hook

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.generation.talker import FrameSampler
from quartet_server.engine.vocoder_runner import VocoderRunner
from quartet_server.gateway.pipelines.speech import talker_generation
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.kernels.choice import select_backend
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import Tokens
from quartet_server.wire.rank_messages import StartVoicing
from tests.support.engine import Engine
from tests.support.talkers import SENTENCES

FRAME_SAMPLES = 1920


def only_tokens(events):
    return [event for event in events if isinstance(event, Tokens)]


def samples_of(replies):
    return np.frombuffer(b"".join(reply.sound for reply in replies), "<f4")


class SpeechPipeline:
    """A talker's generator that feeds a vocoder runner, as a decode pod feeds an audio pod."""

    @torch.inference_mode()
    def __init__(self, folder):
        checkpoint = Checkpoint(folder)
        family = family_of(checkpoint)
        backend = select_backend(torch.device("cpu"), None, torch.float32)
        self.model = ServedModel.of("talker", family.card("f", 1000))
        self.talker = family.decoder.load(Weights(checkpoint, backend, TensorParallelGroup()))
        self.codec = family.vocoder.load(Weights(family.vocoder.checkpoint, backend, TensorParallelGroup()))
        self.replies = []
        """What the vocoder gave each request in the last run."""
        self.most_at_once = 0
        """The most requests that got a frame in one step of the last run."""

    def request(self, number, voice="anna"):
        return talker_generation(self.model, voice, SENTENCES[number], seed=number)[0]

    @torch.inference_mode()
    def run(self, requests, gap=0, cancelled=None, cancel_at_step=None):
        """Returns the samples of each request. Each joins `gap` steps after the one before."""
        engine = Engine(self.talker, sampler=FrameSampler(self.talker))
        vocoder_events = defaultdict(list)
        vocoder = VocoderRunner(self.codec, lambda number, event: vocoder_events[number].append(event))
        events_seen = defaultdict(int)
        self.most_at_once = 0
        for step in range(1000):
            for number, request in enumerate(requests):
                if step == number * gap:
                    engine.start(number, request)
                    vocoder.submit(StartVoicing(number, "talker", request.latents))
            if step == cancel_at_step:
                engine.generator.cancel(cancelled)
                vocoder.cancel(cancelled)
            engine.step()
            speaking = 0
            for number, events in engine.events.items():
                frames = only_tokens(events[events_seen[number] :])
                events_seen[number] = len(events)
                speaking += bool(frames)
                for frame in frames:
                    vocoder.feed(number, frame)
            self.most_at_once = max(self.most_at_once, speaking)
            vocoder.step()
        assert engine.generator.stats.kv_pages_used == 0
        self.replies = [only_tokens(vocoder_events[number]) for number in range(len(requests))]
        return [samples_of(replies) for replies in self.replies]


@pytest.fixture(scope="module", params=["pocket", "phonon"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pipeline(zoo, name):
    assert zoo[name]
    return SpeechPipeline(zoo.root / name)


@pytest.fixture(scope="module")
def alone(pipeline):
    """The samples of each sentence, when it is the only request."""
    return [pipeline.run([pipeline.request(number)])[0] for number in range(len(SENTENCES))]


def test_alone_each_request_gives_transformers_samples(zoo, name, alone):
    assert len({len(samples) for samples in alone}) >= 5
    for number, samples in enumerate(alone):
        assert samples.std() > 0.01
        np.testing.assert_allclose(samples, zoo[name].say(SENTENCES[number], number), atol=1e-4)


@pytest.mark.parametrize("gap", [0, 1, 3])
def test_requests_that_join_and_finish_at_different_steps_sound_as_they_do_alone(pipeline, alone, gap):
    together = pipeline.run([pipeline.request(number) for number in range(8)], gap)
    for samples, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(samples, expected, atol=1e-5)
    assert pipeline.most_at_once >= (4 if gap else 8)


def test_cancelling_one_changes_no_other(pipeline, alone):
    together = pipeline.run([pipeline.request(number) for number in range(8)], gap=1, cancelled=2, cancel_at_step=8)
    assert 0 < len(together[2]) < len(alone[2])
    for number in set(range(8)) - {2}:
        np.testing.assert_allclose(together[number], alone[number], atol=1e-5)


@torch.inference_mode()
def test_frames_that_arrive_during_a_pass_are_kept(pipeline, alone):
    """A rank takes commands between the modules of a slow pass."""
    engine = Engine(pipeline.talker, sampler=FrameSampler(pipeline.talker))
    engine.start(0, pipeline.request(4))
    engine.run()
    first_frame, *later_frames = only_tokens(engine.events[0])
    events = []
    vocoder = VocoderRunner(pipeline.codec, lambda _, event: events.append(event))
    vocoder.submit(StartVoicing(0, "talker", []))
    vocoder.feed(0, first_frame)

    def feed_a_frame(*_):
        if later_frames:
            vocoder.feed(0, later_frames.pop(0))

    with register_module_forward_hook(feed_a_frame):
        while vocoder.step():
            pass
    np.testing.assert_allclose(samples_of(events[1:]), alone[4], atol=1e-5)


def test_sound_starts_with_the_first_frame(pipeline):
    pipeline.run([pipeline.request(4)])
    lengths = [len(samples_of([reply])) for reply in pipeline.replies[0][:4]]
    assert lengths == [FRAME_SAMPLES, FRAME_SAMPLES, 2 * FRAME_SAMPLES, 4 * FRAME_SAMPLES]


def test_another_pod_goes_on_from_the_latents(pipeline):
    request = pipeline.request(4)
    (whole,) = pipeline.run([request])
    heard = pipeline.replies[0][:4]
    ids = [frame_id for reply in heard for frame_id in reply.ids]
    latents = [latent for reply in heard for latent in reply.latents]
    (rest,) = pipeline.run([replace(request, generated=ids, latents=latents)])
    np.testing.assert_allclose(rest, whole[8 * FRAME_SAMPLES :], atol=1e-4)


def test_voices_differ_and_one_stored_as_kv_sounds_like_its_latents(zoo, name, pipeline):
    voices = ["anna", "bert"]
    if name == "pocket":
        voices.append("computed")  # the same voice as "bert", stored as KV
    _, *as_bert = pipeline.run([pipeline.request(1, voice) for voice in voices])
    as_anna = zoo[name].say(SENTENCES[1], 1)
    assert not np.allclose(as_bert[0][:FRAME_SAMPLES], as_anna[:FRAME_SAMPLES], atol=1e-4)
    for samples in as_bert:
        np.testing.assert_allclose(samples, zoo[name].say(SENTENCES[1], 1, "bert"), atol=1e-4)
