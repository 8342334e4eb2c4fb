"""Measures the engine beside transformers' `generate`, on one GPU, with random weights of Llama 3 8B's shape."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from gpu_cases import PROMPT_TOKENS, Cases
from gpu_engine import SHAPES, Engine, llama_decoder

from quartet_server.kernels.backend import Backend
from quartet_server.kernels.choice import select_backend
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.narrowing import Narrowing

LONG_PROMPT_TOKENS = 2000
BATCH_SIZES = (16, 64)
KV_TOKENS = 32_768  # holds the largest batch whole, so that nothing is preempted

Generate = Callable[[int, int, int], object]
"""Runs a number of streams to their end, given that number and the tokens of each prompt and of each answer."""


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


def through_transformers(model: Any) -> Generate:
    def generate(streams: int, prompt_tokens: int, answer_tokens: int) -> None:
        prompts = torch.randint(model.config.vocab_size, (streams, prompt_tokens), device=model.device)
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, max_new_tokens=answer_tokens, do_sample=False, pad_token_id=0)

    return generate


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="8b needs 60 GB, and 1b 12 GB")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answer-tokens", type=int, default=128)
    parser.add_argument("--longest-prompt", type=int, default=32_000)
    arguments = parser.parse_args()
    device = arguments.device
    meter = Meter(device, arguments.rounds, arguments.answer_tokens)

    shape = asdict(SHAPES[arguments.shape])
    config = transformers.LlamaConfig(**shape, max_position_embeddings=32_768, eos_token_id=None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # A step reads all of the weights but the embedding table.
    share_read = 1 - model.get_input_embeddings().weight.nbytes / model_bytes
    bandwidth = meter.bandwidth()

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    print(f"{device_name} copies {bandwidth / 1e9:.0f} GB/s. The model's shape is {arguments.shape}.\n")
    print("| Tokens a second | 1 stream | 16 | 64 | Prompt | 1 stream, of the bandwidth |\n" + "|---" * 6 + "|")

    def new_backend(rounding: Int8 | None = None) -> Backend:
        gc.collect()  # the next copy of the weights needs the last one's memory
        return select_backend(device, None, torch.bfloat16, rounding, Narrowing.INT8)

    for label, rounding, in_fp8 in (
        ("Quartet", None, False),
        ("Quartet, int8", Int8(), False),
        ("Quartet, FP8", None, True),
    ):
        decoder = llama_decoder(model, new_backend(rounding), in_fp8)
        step_bytes = share_read * decoder.weight_bytes
        print(meter.row(label, Engine(decoder, KV_TOKENS).generate, step_bytes, bandwidth), flush=True)
        del decoder
    print(meter.row("transformers", through_transformers(model), share_read * model_bytes, bandwidth))

    print("\n| Case | Figure |\n|---|---|")
    cases = Cases(model, new_backend, meter.median_seconds, arguments.answer_tokens, arguments.longest_prompt)
    for case in (cases.streams, cases.long_prompt, cases.adapters, cases.handoff, cases.swap, cases.experts):
        for label, figure in case():
            print(f"| {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
