import pytest

from quartet_server.gateway.pipelines import spoken_answers
from quartet_server.gateway.realtime import connection, input_buffer
from tests.unit.gateway.realtime.calls import LoudnessDetector


@pytest.fixture(autouse=True)
def _tones_are_speech(monkeypatch):
    monkeypatch.setattr(input_buffer, "VoiceDetector", LoudnessDetector)
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(spoken_answers, "LEAD_SECONDS", 1e6)
