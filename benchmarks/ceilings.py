"""Works out the most that this machine could do on a workload, from its limits and the model's shape."""

import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from quartet_operator.bench.workloads import Workload

# SmolVLM's vision tower has 12 layers of width 768, over a tile's 1,024 patches.
TILE_OPERATIONS = 12 * (2 * 1024 * 12 * 768**2 + 4 * 1024**2 * 768)
IMAGE_PROMPT_TOKENS = 145
# whisper-tiny has 4 layers of width 384 on each side. Two convolutions make 1,500 positions of a 30 s window.
WHISPER_WINDOW_OPERATIONS = 4 * (2 * 1500 * 14 * 384**2 + 4 * 1500**2 * 384) + 2 * 3 * 384 * (3000 * 80 + 1500 * 384)
WHISPER_STEP_BYTES = 2 * 384 * (51_865 + 4 * (14 * 384 + 2 * 1500))
WHISPER_STEPS = 27


class Shape(NamedTuple):
    """What a language model reads and computes. Recurrent states are left out."""

    dense_weights: int
    expert_weights: int
    chosen_share: float
    """The share of the experts that one token uses."""
    head_weights: int
    kv_bytes_a_token: int
    attention_operations_a_pair: int
    """A pair is one token attending to one other."""
    bits: float
    """For each weight, with its share of the scales."""

    @classmethod
    def of(cls, model: str, bits: float) -> "Shape":
        config = transformers.AutoConfig.from_pretrained(model).get_text_config()
        with torch.device("meta"):
            weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
        sizes = {name: weight.numel() for name, weight in weights.items() if ".layers." in name}
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        chosen_share = config.num_experts_per_tok / config.num_local_experts if experts else 0
        kv_widths = [len(weight) for name, weight in weights.items() if name.endswith("k_proj.weight")]
        query_width = sum(kv_widths) * config.num_attention_heads // config.num_key_value_heads
        head = config.vocab_size * config.hidden_size
        return cls(
            sum(sizes.values()) - experts, experts, chosen_share, head, 4 * sum(kv_widths), 4 * query_width, bits
        )


class Machine(NamedTuple):
    """A machine's limits: its memory's bandwidth, its float32 arithmetic, and its arithmetic on bytes."""

    bytes_a_second: float
    operations_a_second: float
    byte_operations_a_second: float

    @classmethod
    def measured(cls) -> "Machine":
        """Compiles and runs limits.cpp."""
        source = Path(__file__).with_name("limits.cpp")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "limits")
            subprocess.run(["c++", *flags, source, "-o", program], check=True)
            return cls(*map(float, subprocess.check_output(program).split()))

    def step_seconds(self, shape: Shape, rows: int, sequences: int, length: int) -> float:
        """Returns the least time for a step of `rows` new tokens, shared by sequences of this length."""
        used_weights = shape.dense_weights + shape.chosen_share * shape.expert_weights
        rate = self.operations_a_second if shape.bits == 16 else self.byte_operations_a_second
        seconds = 2 * (rows * used_weights + sequences * shape.head_weights) / rate
        # A stream's token attends to its whole sequence, and a prompt's to half of it on average.
        attended = length if rows == sequences else length / 2
        seconds += rows * attended * shape.attention_operations_a_pair / self.operations_a_second
        # The rows are taken to choose their experts independently.
        read_experts = (1 - math.pow(1 - shape.chosen_share, rows)) * shape.expert_weights
        bytes_read = (shape.dense_weights + read_experts + shape.head_weights) * shape.bits / 8
        bytes_read += sequences * length * shape.kv_bytes_a_token
        return max(seconds, bytes_read / self.bytes_a_second)

    def transcription_seconds(self) -> float:
        encoding = WHISPER_WINDOW_OPERATIONS / self.operations_a_second
        return encoding + WHISPER_STEPS * WHISPER_STEP_BYTES / self.bytes_a_second

    def ceiling(self, shape: Shape, workload: Workload) -> float:
        """Returns the best possible figure, in the workload's own unit. The shortest gap is the time of one step."""
        streams = workload.concurrency
        prompt_tokens = workload.prompt_tokens or IMAGE_PROMPT_TOKENS
        prefill = self.step_seconds(shape, streams * prompt_tokens, streams, prompt_tokens)
        step = self.step_seconds(shape, streams, streams, prompt_tokens + workload.output_tokens // 2)
        whole = prefill + (workload.output_tokens - 1) * step
        return {
            "stream_tokens_per_second": 1 / step,
            "output_tokens_per_second": streams * workload.output_tokens / whole,
            "prompt_tokens_per_second": streams * prompt_tokens / whole,
            "first_p50": workload.images * TILE_OPERATIONS / self.operations_a_second + prefill,
            "gap_max": step,
        }[workload.headline.measure]
