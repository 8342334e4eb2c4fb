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
from tests.support.engine import Engine
from tests.support.talkers import SENTENCES

FRAME = 1920


class Studio:
    @torch.inference_mode()
    def __init__(self, folder):
        family = family_of(checkpoint := Checkpoint(folder))
        backend = select_backend(torch.device("cpu"), None, torch.float32)
        self.model = ServedModel.of("talker", family.card("f", 1000))
        self.talker = family.decoder.load(Weights(checkpoint, backend, TensorParallelGroup()))
        self.codec = family.vocoder.load(Weights(family.vocoder.checkpoint, backend, TensorParallelGroup()))

    def request(self, number, voice="anna"):
        return talker_generation(self.model, voice, SENTENCES[number], seed=number)[0]

    @torch.inference_mode()
    def run(self, requests, gap=0, cancel=None):
        """Each request joins `gap` steps after the one before. Gives the samples and the latents of each."""
        engine, heard, fed = Engine(self.talker, chooser=FrameSampler(self.talker)), defaultdict(list), defaultdict(int)
        voices = VocoderRunner(self.codec, lambda number, event: heard[number].append(event))
        self.most_at_once = 0
        for step in range(1000):
            for number, request in enumerate(requests):
                if step == number * gap:
                    engine.start(number, request)
                    voices.start(number, request.latents)
            if cancel and step == cancel[1]:
                engine.generator.cancel(cancel[0])
                voices.cancel(cancel[0])
            engine.step()
            new = {n: [it for it in events[fed[n] :] if isinstance(it, Tokens)] for n, events in engine.events.items()}
            self.most_at_once = max(self.most_at_once, sum(map(bool, new.values())))
            for number, frames in new.items():
                fed[number] = len(engine.events[number])
                for frame in frames:
                    voices.feed(number, frame)
            voices.step()
        assert engine.generator.stats.kv_pages_used == 0
        self.replies = [[it for it in heard[number] if isinstance(it, Tokens)] for number in range(len(requests))]
        return [np.frombuffer(b"".join(it.sound for it in replies), "<f4") for replies in self.replies]


@pytest.fixture(scope="module", params=["pocket", "phonon"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def studio(zoo, name):
    assert zoo[name]
    return Studio(zoo.root / name)


@pytest.fixture(scope="module")
def alone(studio):
    return [studio.run([studio.request(number)])[0] for number in range(len(SENTENCES))]


def test_alone_each_request_gives_transformers_samples(zoo, name, alone):
    assert len({len(samples) for samples in alone}) >= 5
    for number, samples in enumerate(alone):
        assert samples.std() > 0.01
        np.testing.assert_allclose(samples, zoo[name].say(SENTENCES[number], number), atol=1e-4)


@pytest.mark.parametrize("gap", [0, 1, 3])
def test_requests_that_join_and_finish_at_different_steps_sound_as_they_do_alone(studio, alone, gap):
    for samples, expected in zip(studio.run([studio.request(n) for n in range(8)], gap), alone, strict=True):
        np.testing.assert_allclose(samples, expected, atol=1e-5)
    assert studio.most_at_once >= (4 if gap else 8)


def test_cancelling_one_changes_no_other(studio, alone):
    together = studio.run([studio.request(number) for number in range(8)], gap=1, cancel=(2, 8))
    assert 0 < len(together[2]) < len(alone[2])
    for number in set(range(8)) - {2}:
        np.testing.assert_allclose(together[number], alone[number], atol=1e-5)


@torch.inference_mode()
def test_frames_that_arrive_during_a_pass_are_kept(studio, alone):
    """A pod takes commands between the modules of a slow pass."""
    engine, replies = Engine(studio.talker, chooser=FrameSampler(studio.talker)), []
    engine.start(0, studio.request(4))
    engine.run()
    first, *later = (it for it in engine.events[0] if isinstance(it, Tokens))
    voices = VocoderRunner(studio.codec, lambda _, event: replies.append(event))
    voices.start(0, [])
    voices.feed(0, first)
    with register_module_forward_hook(lambda *_: voices.feed(0, later.pop(0)) if later else None):
        while voices.step():
            pass
    np.testing.assert_allclose(np.frombuffer(b"".join(it.sound for it in replies[1:]), "<f4"), alone[4], atol=1e-5)


def test_sound_starts_with_the_first_frame(studio):
    studio.run([studio.request(4)])
    assert [len(it.sound) // 4 for it in studio.replies[0][:4]] == [FRAME, FRAME, 2 * FRAME, 4 * FRAME]


def test_another_pod_goes_on_from_the_latents(studio):
    (whole,) = studio.run([request := studio.request(4)])
    said = studio.replies[0][:4]
    ids, latents = [token for it in said for token in it.ids], [latent for it in said for latent in it.latents]
    (rest,) = studio.run([replace(request, generated=ids, latents=latents)])
    np.testing.assert_allclose(rest, whole[8 * FRAME :], atol=1e-4)


def test_voices_differ_and_one_stored_as_kv_sounds_like_its_latents(zoo, name, studio):
    voices = ["anna", "bert", *(["computed"] if name == "pocket" else [])]
    _, *others = studio.run([studio.request(1, voice) for voice in voices])
    assert not np.allclose(others[0][:FRAME], zoo[name].say(SENTENCES[1], 1)[:FRAME], atol=1e-4)
    for samples in others:
        np.testing.assert_allclose(samples, zoo[name].say(SENTENCES[1], 1, "bert"), atol=1e-4)
