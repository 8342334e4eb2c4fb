"""The order in which a synthesizer reads texts. `test_speech` has the talkers' vocoders."""

import torch

from quartet_server.engine.vocoder_runner import VocoderRunner
from quartet_server.wire.engine_events import Admitted
from quartet_server.wire.messages import Read, Tokens
from quartet_server.wire.rank_messages import StartVoicing


class SilentSynthesizer:
    weight_bytes = 0

    def read(self, request):
        return torch.zeros(1)


class Harness:
    def __init__(self):
        self.events = []
        self.runner = VocoderRunner(
            SilentSynthesizer(), lambda number, event: self.events.append((number, type(event)))
        )

    def submit(self, request_id, claimant, text="A sentence."):
        self.runner.submit(StartVoicing(request_id, "m", Read("m", "f", text, "voice"), claimant))

    def step(self):
        self.runner.admit()
        return self.runner.step()


def test_claimants_take_turns_and_a_text_is_admitted_only_when_it_is_read():
    harness = Harness()
    for request_id in range(3):
        harness.submit(request_id, "long speech")
    harness.step()
    harness.submit(3, "another")
    harness.submit(4, "another")
    while harness.step():
        pass
    assert harness.events == [(request_id, kind) for request_id in (0, 3, 1, 4, 2) for kind in (Admitted, Tokens)]


def test_short_texts_pass_a_long_one_until_they_add_up_to_its_length():
    harness = Harness()
    harness.submit(0, "long", "x" * 30)
    for request_id in range(1, 7):
        harness.submit(request_id, f"short {request_id}", "x" * 10)
        harness.step()
    assert [request_id for request_id, kind in harness.events if kind is Tokens] == [1, 2, 3, 0, 4, 5]
