"""The stages that a model and a request need."""

import pytest

from quartet_server.contract.roles import Role
from quartet_server.gateway.routing.stages import model_stages, request_stages
from quartet_server.wire.messages import Card, ScoringCard, SpeechCard, TalkerCard, TranscriptionCard

TALKER = TalkerCard(voice_token=0, placeholders=[], frame_rate=12.5, tail=1, short_tail=1, short_words=1)


@pytest.mark.parametrize(
    ("task", "fields", "stages"),
    [
        ("chat", {}, [Role.DECODE]),
        ("chat", {"image_token": "<image>", "audio_token": "<audio>"}, [Role.DECODE, Role.VISUAL, Role.AUDIO]),
        ("transcribe", {"transcription": TranscriptionCard(0, None, {})}, [Role.DECODE, Role.AUDIO]),
        ("speak", {"speech": SpeechCard(24000, {})}, [Role.AUDIO]),
        ("speak", {"speech": SpeechCard(24000, {}, TALKER)}, [Role.DECODE, Role.AUDIO]),
        ("embed", {"scoring": ScoringCard()}, [Role.PREFILL]),
    ],
)
def test_a_models_stages_follow_from_its_card(task, fields, stages):
    assert model_stages(Card("f", task, 100, "", **fields)) == stages


def test_a_request_needs_only_the_encoders_of_its_own_media():
    assert request_stages("chat") == [Role.DECODE]
    assert request_stages("chat", ["image", "image"]) == [Role.VISUAL, Role.DECODE]
