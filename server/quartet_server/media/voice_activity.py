"""Silero's voice activity detector, which says for each 32 ms of sound how likely it is to be speech.

onnxruntime is imported at the first use, since it is memory that many processes never need.
"""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 16_000
FRAME_SAMPLES = 512
FRAME_SECONDS = FRAME_SAMPLES / RATE

_CONTEXT_SAMPLES = 64  # the model sees each frame behind the end of the one before
_STATE_SHAPE = (1, 1, 128)
_FRAMES_AT_ONCE = 512
_MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"


@functools.cache
def _model() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    path = str(distribution("silero-vad").locate_file(_MODEL_FILE))
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    """Follows one stream of mono samples at `RATE`. Its results are the same however that is cut into pieces."""

    def __init__(self) -> None:
        self._model = _model()
        self._held: NDArray[np.float32] = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._hidden = np.zeros(_STATE_SHAPE, np.float32)
        self._cell = np.zeros(_STATE_SHAPE, np.float32)

    def push(self, samples: NDArray[np.float32]) -> list[float]:
        """Returns the probability of speech in each frame that these samples complete."""
        samples = np.concatenate([self._held, samples], dtype=np.float32)
        count = (len(samples) - _CONTEXT_SAMPLES) // FRAME_SAMPLES
        self._held = samples[count * FRAME_SAMPLES :].copy()
        if not count:
            return []
        frames = np.lib.stride_tricks.sliding_window_view(samples, _CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        probabilities: list[float] = []
        for first in range(0, count, _FRAMES_AT_ONCE):
            inputs = {"input": frames[first : first + _FRAMES_AT_ONCE].copy(), "h": self._hidden, "c": self._cell}
            block, self._hidden, self._cell = self._model.run(["speech_probs", "hn", "cn"], inputs)
            probabilities += block.ravel().tolist()
        return probabilities
