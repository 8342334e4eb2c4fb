"""The most that this machine could do on each workload, from its bandwidth and arithmetic, and the models' shapes."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# SmolLM2-135M, which is also the shape of SmolVLM's language model
LAYER_WEIGHTS, HEAD_WEIGHTS = 30 * 576 * (960 + 576 + 3 * 1536), 49_152 * 576
KV_BYTES = 30 * 2 * 3 * 64 * 2  # for a token
ATTENTION = 30 * 4 * 576  # operations, for a pair of tokens
TILE = 12 * (2 * 1024 * 12 * 768**2 + 4 * 1024**2 * 768)
WHISPER_WINDOW = 4 * (2 * 1500 * 14 * 384**2 + 4 * 1500**2 * 384) + 2 * 3 * 384 * (3000 * 80 + 1500 * 384)
WHISPER_STEP_BYTES, WHISPER_STEPS = 2 * 384 * (51_865 + 4 * (14 * 384 + 2 * 1500)), 27


class Machine(NamedTuple):
    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def measured(cls) -> "Machine":
        with tempfile.TemporaryDirectory() as folder:
            flags, source = (
                ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"],
                Path(__file__).with_name("limits.cpp"),
            )
            subprocess.run(["c++", *flags, source, "-o", program := Path(folder, "limits")], check=True)
            return cls(*map(float, subprocess.check_output(program).split()))

    def step(self, rows: int, kept: int, length: int, int8: bool = False) -> float:
        """Seconds for `kept` sequences of this length. With int8, an instruction multiplies twice as many numbers."""
        products = 2 * (rows * LAYER_WEIGHTS + kept * HEAD_WEIGHTS) / (2 if int8 else 1)
        seen = length if rows == kept else length / 2
        read = (LAYER_WEIGHTS + HEAD_WEIGHTS) * (33 / 32 if int8 else 2) + kept * length * KV_BYTES
        return max((products + rows * seen * ATTENTION) / self.operations_a_second, read / self.bytes_a_second)

    def ceiling(self, workload: str, int8: bool) -> float:
        """In the unit of the workload's figure. That of mixed is one step."""
        batch = self.step(16 * 130, 16, 130, int8) + 127 * self.step(16, 16, 194, int8)
        return {
            "single": 1 / self.step(1, 1, 194, int8),
            "batch": 16 * 128 / batch,
            "prompt": 2000 / self.step(2000, 1, 2000),
            "image": 2 * TILE / self.operations_a_second + self.step(145, 1, 145),
            "mixed": self.step(4, 4, 322),
            "transcribe": WHISPER_WINDOW / self.operations_a_second
            + WHISPER_STEPS * WHISPER_STEP_BYTES / self.bytes_a_second,
        }[workload]
