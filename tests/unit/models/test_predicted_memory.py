"""What a pod predicts for the weights of each of the zoo's checkpoints is what they take."""

import pytest

from quartet_server.rank import plan
from tests.support.held_memory import mispredictions, predicted_and_held
from tests.support.zoo import OTHERS, ZOO

pytestmark = pytest.mark.long

# The plan leaves out two things that matter only in so tiny a tower. Each entry is a role, and the most bytes that it
# may hold beyond its plan.
_PADDING = ("visual", 32 << 10)  # the native kernels round a matrix's 40 or 57 outputs up to whole panels
LEFT_OUT = {
    **dict.fromkeys(("idefics3", "llava", "llava with siglip"), _PADDING),
    "qwen2.5-omni": ("audio", 200 << 10),  # a table of 1,500 positions is computed, and so is in no file
}


@pytest.mark.parametrize("name", [*ZOO, "whisper", "pocket", "phonon"])
def test_predicted_weights_are_within_a_tenth_of_those_held(tmp_path, name):
    (ZOO | OTHERS)[name](tmp_path)
    mispredicted = mispredictions(predicted_and_held(tmp_path, ("visual", "audio", "decode")))
    if name in LEFT_OUT:
        role, most_bytes = LEFT_OUT[name]
        predicted, held = mispredicted.pop(role, (0, 0))
        assert 0 <= held - predicted <= most_bytes
    assert mispredicted == {}


def test_a_prediction_that_leaves_out_the_matrices_is_noticed(tmp_path, monkeypatch):
    ZOO["gemma3"](tmp_path)
    monkeypatch.setattr(plan, "_held_bytes", lambda _, tensor: 0 if tensor.is_matrix else 4 * tensor.size)
    assert list(mispredictions(predicted_and_held(tmp_path))) == ["prefill"]
