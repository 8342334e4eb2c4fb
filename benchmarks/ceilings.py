"""Works out the most that this machine could do on each workload, from its two limits and the models' shapes."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# SmolLM2-135M, which is also the shape of SmolVLM's language model, has 30 layers of width 576, and 3 KV heads of 64.
LAYER_WEIGHTS = 30 * 576 * (960 + 576 + 3 * 1536)
HEAD_WEIGHTS = 49_152 * 576
KV_BYTES_A_TOKEN = 30 * 2 * 3 * 64 * 2
ATTENTION_OPERATIONS_A_PAIR = 30 * 4 * 576  # a pair is one token attending to one other
# SmolVLM's vision tower has 12 layers of width 768, over a tile's 1,024 patches.
TILE_OPERATIONS = 12 * (2 * 1024 * 12 * 768**2 + 4 * 1024**2 * 768)
# whisper-tiny has 4 layers of width 384 on each side. Two convolutions make 1,500 positions of a 30 s window.
WHISPER_WINDOW_OPERATIONS = 4 * (2 * 1500 * 14 * 384**2 + 4 * 1500**2 * 384) + 2 * 3 * 384 * (3000 * 80 + 1500 * 384)
WHISPER_STEP_BYTES = 2 * 384 * (51_865 + 4 * (14 * 384 + 2 * 1500))
WHISPER_STEPS = 27

# These restate the workloads' sizes. A mean length is that of a sequence halfway through its answer.
STREAMS = 16
PROMPT_TOKENS = 130
ANSWER_TOKENS = 128
MEAN_LENGTH = PROMPT_TOKENS + ANSWER_TOKENS // 2
LONG_PROMPT_TOKENS = 2000
IMAGE_TILES = 2
IMAGE_PROMPT_TOKENS = 145
MIXED_STREAMS = 4
MIXED_MEAN_LENGTH = PROMPT_TOKENS + 384 // 2


class Machine(NamedTuple):
    """A machine's two limits: its memory's bandwidth, and its float32 arithmetic."""

    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def measured(cls) -> "Machine":
        """Compiles and runs limits.cpp."""
        source = Path(__file__).with_name("limits.cpp")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "limits")
            subprocess.run(["c++", *flags, source, "-o", program], check=True)
            return cls(*map(float, subprocess.check_output(program).split()))

    def step_seconds(self, rows: int, sequences: int, length: int, int8: bool = False) -> float:
        """Returns the least time for a step of `rows` new tokens, shared by sequences of this length."""
        operations = 2.0 * (rows * LAYER_WEIGHTS + sequences * HEAD_WEIGHTS)
        bytes_a_weight = 2.0
        if int8:
            operations /= 2  # an instruction multiplies twice as many numbers
            bytes_a_weight = 33 / 32  # with the scales
        # A stream's token attends to its whole sequence, and a prompt's to half of it on average.
        attended = length if rows == sequences else length / 2
        operations += rows * attended * ATTENTION_OPERATIONS_A_PAIR
        bytes_read = (LAYER_WEIGHTS + HEAD_WEIGHTS) * bytes_a_weight + sequences * length * KV_BYTES_A_TOKEN
        return max(operations / self.operations_a_second, bytes_read / self.bytes_a_second)

    def ceiling(self, workload: str, int8: bool) -> float:
        """Returns the best possible figure, in the workload's own unit. For mixed, that is the time of one step."""
        batch_prefill = self.step_seconds(STREAMS * PROMPT_TOKENS, STREAMS, PROMPT_TOKENS, int8)
        batch_decode = (ANSWER_TOKENS - 1) * self.step_seconds(STREAMS, STREAMS, MEAN_LENGTH, int8)
        image_encode = IMAGE_TILES * TILE_OPERATIONS / self.operations_a_second
        whisper_encode = WHISPER_WINDOW_OPERATIONS / self.operations_a_second
        whisper_decode = WHISPER_STEPS * WHISPER_STEP_BYTES / self.bytes_a_second
        return {
            "single": 1 / self.step_seconds(1, 1, MEAN_LENGTH, int8),
            "batch": STREAMS * ANSWER_TOKENS / (batch_prefill + batch_decode),
            "prompt": LONG_PROMPT_TOKENS / self.step_seconds(LONG_PROMPT_TOKENS, 1, LONG_PROMPT_TOKENS),
            "image": image_encode + self.step_seconds(IMAGE_PROMPT_TOKENS, 1, IMAGE_PROMPT_TOKENS),
            "mixed": self.step_seconds(MIXED_STREAMS, MIXED_STREAMS, MIXED_MEAN_LENGTH),
            "transcribe": whisper_encode + whisper_decode,
        }[workload]
