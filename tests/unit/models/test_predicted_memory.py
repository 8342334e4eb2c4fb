"""What a pod predicts for the weights of each of the zoo's checkpoints is what they take."""

import pytest

from quartet_server.rank import plan
from tests.support.held_memory import mispredictions, predicted_and_held
from tests.support.zoo import OTHERS, ZOO

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", [*ZOO, "whisper", "pocket", "phonon"])
def test_predicted_weights_are_within_a_tenth_of_those_held(tmp_path, name):
    (ZOO | OTHERS)[name](tmp_path)
    assert mispredictions(predicted_and_held(tmp_path, ("visual", "audio", "decode"))) == {}


def test_a_prediction_that_leaves_out_the_matrices_is_noticed(tmp_path, monkeypatch):
    ZOO["gemma3"](tmp_path)
    monkeypatch.setattr(plan, "_held_bytes", lambda _, tensor: 0 if tensor.is_matrix else 4 * tensor.size)
    assert list(mispredictions(predicted_and_held(tmp_path))) == ["prefill"]
