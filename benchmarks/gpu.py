"""Measures the engine beside transformers' `generate`, on one GPU, with random weights of Llama 3 8B's shape."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.decoder import Decoder
from quartet_server.engine.generation.generator import Generator, ModelHistory
from quartet_server.engine.generation.sampler import TokenSampler
from quartet_server.engine.generation.scheduler import SchedulerConfig
from quartet_server.engine.model_runner import ModelRunner
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int8 import Int8
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.llama import LlamaDecoder
from quartet_server.models.weights import Weights
from quartet_server.wire.engine_events import Event, Handoff
from quartet_server.wire.messages import Failure, Generation, Sampling, Tokens


@dataclass(frozen=True)
class Shape:
    """The sizes of a Llama, under the names that `LlamaConfig` gives them."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SHAPES = {
    "8b": Shape(4096, 14336, 32, 32, 8, 128_256),
    "1b": Shape(2048, 8192, 16, 32, 8, 128_256),
    "tiny": Shape(64, 128, 2, 4, 2, 512),
}
PROMPT_TOKENS = 130
LONG_PROMPT_TOKENS = 2000
BATCH_SIZES = (16, 64)
KV_TOKENS = 32_768  # holds the largest batch whole, so that nothing is preempted

Generate = Callable[[int, int, int], object]
"""Runs a number of streams to their end, given that number and the tokens of each prompt and of each answer."""


class InMemory(Checkpoint):
    """A checkpoint that reads a model's own tensors, so that no file is written."""

    def __init__(self, model: Any) -> None:
        self._tensors: dict[str, Tensor] = model.state_dict()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def weight(self, name: str, index: int | None = None) -> Tensor:
        return self._tensors[name]


@dataclass(frozen=True)
class Meter:
    """Takes the benchmark's measurements on one device."""

    device: torch.device
    rounds: int
    answer_tokens: int

    def median_seconds(self, work: Callable[[], object]) -> float:
        """Times `work`. The first run compiles kernels and records graphs, so it does not count."""
        times = []
        for _ in range(self.rounds + 1):
            start = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def bandwidth(self) -> float:
        """Returns the bytes a second that a large copy moves, counting both reads and writes."""
        elements = 1 << (28 if self.device.type == "cuda" else 24)
        source, target = torch.ones(2, elements, device=self.device)
        return 2 * int(source.nbytes) / self.median_seconds(lambda: target.copy_(source))

    def row(self, label: str, generate: Generate, step_bytes: float, bandwidth: float) -> str:
        """Measures one engine. `step_bytes` are the weights that it reads for each token of a single stream."""

        def seconds(streams: int, prompt_tokens: int, answer_tokens: int) -> float:
            return self.median_seconds(lambda: generate(streams, prompt_tokens, answer_tokens))

        tokens = self.answer_tokens
        single = (tokens - 1) / (seconds(1, PROMPT_TOKENS, tokens) - seconds(1, PROMPT_TOKENS, 1))
        batches = [streams * tokens / seconds(streams, PROMPT_TOKENS, tokens) for streams in BATCH_SIZES]
        prompt = LONG_PROMPT_TOKENS / seconds(1, LONG_PROMPT_TOKENS, 1)
        rates = " | ".join(f"{rate:.0f}" for rate in (single, *batches, prompt))
        return f"| {label} | {rates} | {single * step_bytes / bandwidth:.0%} |"


def through_quartet(decoder: Decoder) -> Generate:
    backend = decoder.backend
    finished = []

    def emit(_: int, event: Event) -> None:
        if isinstance(event, Failure):
            raise event.error()
        if isinstance(event, Tokens) and event.finish:
            finished.append(event)

    runner = ModelRunner(TensorParallelGroup(), "model", decoder, backend.kv_dtype, KV_TOKENS // backend.page_size)
    config = SchedulerConfig(max_running=max(BATCH_SIZES), cached_pages=0)
    generator = Generator(runner, config, TokenSampler(decoder, set()), emit, ModelHistory())

    def generate(streams: int, prompt_tokens: int, answer_tokens: int) -> None:
        finished.clear()
        prompts = torch.randint(decoder.vocabulary, (streams, prompt_tokens)).tolist()
        for request_id, prompt in enumerate(prompts):
            generation = Generation("model", "", prompt, answer_tokens, Sampling(temperature=0))
            generator.start(request_id, generation, Handoff.NONE)
        while len(finished) < streams:
            generator.admit()
            generator.step()

    return generate


def through_transformers(model: Any) -> Generate:
    def generate(streams: int, prompt_tokens: int, answer_tokens: int) -> None:
        prompts = torch.randint(model.config.vocab_size, (streams, prompt_tokens), device=model.device)
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, max_new_tokens=answer_tokens, do_sample=False, pad_token_id=0)

    return generate


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="8b needs 48 GB, and 1b 10 GB")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answer-tokens", type=int, default=128)
    arguments = parser.parse_args()
    device = arguments.device
    meter = Meter(device, arguments.rounds, arguments.answer_tokens)

    shape = asdict(SHAPES[arguments.shape])
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # A step reads all of the weights but the embedding table.
    share_read = 1 - model.get_input_embeddings().weight.nbytes / model_bytes
    bandwidth = meter.bandwidth()

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    print(f"{device_name} copies {bandwidth / 1e9:.0f} GB/s. The model's shape is {arguments.shape}.\n")
    print("| Tokens a second | 1 stream | 16 | 64 | Prompt | 1 stream, of the bandwidth |\n" + "|---" * 6 + "|")
    for label, int8 in (("Quartet", None), ("Quartet, int8", Int8())):
        weights = Weights(InMemory(model), select_backend(device, None, torch.bfloat16, int8), TensorParallelGroup())
        decoder = LlamaDecoder(weights, config, "model.", "lm_head", 0)
        print(meter.row(label, through_quartet(decoder), share_read * decoder.weight_bytes, bandwidth), flush=True)
        del decoder, weights  # the next copy needs their memory
    print(meter.row("transformers", through_transformers(model), share_read * model_bytes, bandwidth))


if __name__ == "__main__":
    main()
